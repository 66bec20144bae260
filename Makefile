PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint pytest test-memory test-serving test-gpu format

demo: .venv/installed
	$(BIN)/rankfold run configs/quickstart.yaml
	$(BIN)/rankfold generate out/quickstart --prompt "What is the capital of France?"

# Side by side, as a cold mypy would leave a core idle.
test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Three processes keep two cores busy, as the tests of failures spend much of their time waiting.
pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-memory: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 tests/memory

test-serving: .venv-serving/installed
	.venv-serving/bin/python -m pytest tests/serving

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

# vLLM's wheel asks for its own torch and for its kernels' packages, so it goes in without them, over `.venv`.
.venv-serving/installed: tests/serving/requirements.txt .venv/installed-dev
	$(BIN)/python -m venv --clear --without-pip .venv-serving
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo .venv-serving/lib/python*/site-packages)/shared.pth"
	.venv-serving/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed --requirement $<
	touch $@
