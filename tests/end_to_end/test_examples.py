"""The README's and the manual's examples run, in a folder where their names stand for tiny things."""

import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from jsonschema import validate
from markdown_it import MarkdownIt
from support.tiny import save_model, write_corpus, write_job
from typer.main import get_command
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.config.job_file import load_job
from rankfold.config.json_schema import job_schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = "Qwen/Qwen3-32B"
JOB = {
    "model": SOURCE,
    "output": "out/qwen3-32b",
    "keep": 0.6,
    "calibration": {"data": "wiki.txt", "samples": 4, "length": 32},
    "evaluation": {"samples": 2},
}
# An example that matches one of these is parsed, and not run.
NOT_RUN = {
    r"^(submit|status|logs|cancel|resume)\b(?! job\.yaml)|--address|cluster\.address": "needs a cluster",
    r"\bconfigs/": "needs a real model",
    r"--tasks": "needs the tasks' items",
    r"(?i)image|vlm": "needs a model that sees images",
    r"from peft": "needs the packages of `make test-serving`",
    r"compile_config": "compiles only on a GPU",
}


def blocks(language):
    for page in PAGES:
        for token in MarkdownIt().parse(page.read_text()):
            if token.type == "fence" and token.info == language:
                yield f"{page.name}:{token.map[0] + 1}", token.content


def examples(language):
    return [pytest.param(text, id=place) for place, text in blocks(language)]


def commands():
    for place, text in blocks("sh"):
        for line in re.findall(r"(?m)(?:^|\$\()rankfold ([^)>|\n]*)", text.replace("\\\n", " ")):
            yield pytest.param(shlex.split(line, comments=True), id=place)


def skip_unless_it_runs_here(example):
    for pattern, reason in NOT_RUN.items():
        if re.search(pattern, example):
            pytest.skip(f"parsed only: it {reason}")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with chdir(folder):
        save_model(SOURCE, intermediate_size=192)
        write_corpus("wiki.txt")
        Path("web.jsonl").write_text(f'{{"text": "{Path("wiki.txt").read_text()}"}}\n')
        Path("prompts.jsonl").write_text('{"prompt": "w1 w2"}\n')
        rankfold.run(write_job("job.yaml", JOB))
        shutil.copytree(JOB["output"], "out/model")
    return folder


@pytest.fixture
def workplace(prepared, monkeypatch):
    monkeypatch.chdir(prepared)


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_job_is_valid(text):
    fields = yaml.safe_load(text)
    if not fields.keys() & rankfold.Job.model_fields.keys():
        pytest.skip("another tool's file")
    fields = JOB | {"keep": None if "size" in fields else 0.6} | fields
    load_job(fields)
    validate(fields, job_schema())


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_runs(words, workplace):
    name, *arguments = words
    # In the examples, the environment gives the address.
    parsing = get_command(app).commands[name].make_context(name, arguments, default_map={"address": "unused"})
    if job_file := parsing.params.get("job_file"):
        load_job(ROOT / job_file if (ROOT / job_file).exists() else JOB, parsing.params["overrides"] or ())
    line = shlex.join(words)
    skip_unless_it_runs_here(line)

    if "--compressed-tensors" in line:
        rankfold.run(JOB | {"output": "out/int4", "precision": "int4", "evaluation": None})
        line = line.replace("out/model ", "out/int4 ")
    result = CliRunner().invoke(app, re.sub(r"--length \d+", "--length 32", line))
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("text", examples("python"))
def test_a_snippet_runs(text, workplace):
    code, names = compile(text, "example", "exec"), {}
    skip_unless_it_runs_here(text)
    exec(code, names)
    if "model" in names:
        assert type(names["model"]).__name__ == "RankfoldLlamaForCausalLM"
