PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu format

demo: .venv/installed
	$(BIN)/rankfold run configs/quickstart.yaml
	$(BIN)/rankfold generate out/quickstart --prompt "What is the capital of France?"

test: .venv/installed-dev .venv/triton
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-gpu: .venv/installed-dev
	RANKFOLD_TEST_GPU=1 $(BIN)/pytest tests/gpu/test_on_gpus.py

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ .venv/installed

# For the tests of the rounding kernel. It stands apart, as torch would import it into every process.
.venv/triton: constraints.txt | $(BIN)/python
	$(PIP) --upgrade --no-deps --target $@ "triton; sys_platform == 'linux'"
	mkdir -p $@ && touch $@
