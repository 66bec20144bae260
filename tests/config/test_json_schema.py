"""`rankfold schema` accepts what a job accepts, and refuses the mistakes that an editor can see."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from rankfold import InputError
from rankfold.cli import app
from rankfold.config.job_file import load_job

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
LEAST = {"model": "a/b", "output": "out", "keep": 0.6, "calibration": {"data": "self"}}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_config_is_valid(validator, path):
    validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "keep: 60%",
        "keep: [0.8, 62.5%, 1]",
        "{keep: null, size: 18GB}",
        "{keep: null, size: 1.5 GiB, cluster: {memory: 2000000000}}",
        "{targets: mlp, exclude: [layers.0], kv_keep: 25%}",
        "{method: io-svd, options: {probes: exact, input_damping: 1e-4, correction_ridge: null}}",
        "{method: ftc, options: {core: '2:4'}}",
        "evaluation: null",
        "evaluation: {data: wiki.txt}",
        "evaluation: {data: {path: allenai/c4, label: 2024}}",
        "calibration: {data: [self, {path: a.csv, weight: 2}], seed: 0}",
    ],
)
def test_what_a_job_accepts_is_valid(validator, text):
    fields = LEAST | yaml.safe_load(text)
    validator.validate(fields)
    validator.validate(load_job(fields).model_dump(mode="json"))


@pytest.mark.parametrize(
    "text",
    [
        "keeep: 0.6",
        "keep: 60",
        "keep: 160%",
        "keep: []",
        "keep: null",
        "size: 18GB",
        "{keep: null, size: 18 bags}",
        "method: magic",
        "options: {dampng: mean}",
        "options: {anchor: 2}",
        "options: {top_k: 1}",
        "calibration: {samples: 8}",
        "calibration: {data: self, samples: 0}",
        "evaluation: {data: {path: a.txt, weight: 2}}",
        "cluster: {timeout: soon}",
    ],
)
def test_what_a_job_refuses_is_invalid(validator, text):
    fields = LEAST | yaml.safe_load(text)
    assert not validator.is_valid(fields)
    with pytest.raises(InputError):
        load_job(fields)


def test_every_key_is_described(validator):
    for section in (validator.schema, *validator.schema["$defs"].values()):
        assert [
            key for key, field in section.get("properties", {}).items() if not field.get("description")
        ] == []
