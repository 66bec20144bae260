"""Jobs that cannot work end at once, in words, and leave the user's files alone."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import edit_weights, shard_bytes, tensors_of, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refused(job, tmp_path):
    """Runs the command, checks that it refuses and changes no file, and returns its words."""

    def run(**fields):
        path = write_job(tmp_path / "job.yaml", job(**fields))
        before = contents(tmp_path)
        result = CliRunner().invoke(app, ["run", path], catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "Traceback" not in result.stderr
        assert contents(tmp_path) == before
        return result.stderr

    return run


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_bad_key(refused):
    assert "write `keep`" in refused(ratio=0.2)


@pytest.mark.parametrize(
    "fields",
    [{}, {"method": "ftc", "options": {"prune_rate": 1}}, {"method": "io-svd", "precision": "remap"}],
    ids=["auto", "ftc", "remap"],
)
def test_a_budget_out_of_reach_names_the_smallest_that_works(refused, job, fields):
    least = float(re.search(r"smallest within reach, ([\d.]+)", refused(keep=1e-4, **fields))[1])
    (report,) = rankfold.run(job(keep=least, **fields))
    assert report.bytes.targets_after <= report.bytes.targets_budget
    assert ("tucker" in {matrix.form for matrix in report.matrices.values()}) == ("ftc" in fields.values())


@pytest.mark.parametrize("field", ["targets", "exclude"])
def test_a_glob_that_matches_nothing(refused, field):
    words = refused(**{field: ["o_proj", "*.w_proj"]})
    assert f"{field}: `*.w_proj` matches no projection" in words
    assert "model.layers.0.self_attn.q_proj" in words


def test_excluding_everything(refused):
    assert "nothing is left" in refused(targets="qkv", exclude="attention")


def test_excluded_layers_stay_bit_identical_and_the_budget_is_met(job, llama):
    (report,) = rankfold.run(job(exclude=["layers.0", "*.k_proj"]))
    assert len(report.matrices) == 6
    output, prefixes = tensors_of(report.output), tuple(report.matrices)
    for name, tensor in tensors_of(llama).items():
        assert torch.equal(output[name], tensor) or name.startswith(prefixes), name
    assert 0.99 < report.bytes.targets_after / (0.6 * report.bytes.targets_before) <= 1


def test_an_output_that_is_the_source_or_inside_it(refused, model):
    assert "output" in refused(model=model, output=model)
    assert "output" in refused(model=model, output=model / "small")


@pytest.mark.parametrize("field", ["output", "store"])
def test_a_folder_that_holds_other_files(refused, tmp_path, field):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("{}")
    assert re.search(f"{field}: .* holds other files", refused(**{field: tmp_path / "mine"}))


def test_a_source_that_is_compressed_already_and_an_earlier_result(refused, job, tmp_path):
    (report,) = rankfold.run(job(method="svd"))
    before = shard_bytes(report.output)
    assert "compressed already" in refused(model=report.output, output=tmp_path / "again")
    assert "smallest" in refused(keep=1e-4)
    assert shard_bytes(report.output) == before


def test_a_source_that_is_quantised(refused, model):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(model, lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    assert f"{name} is quantised" in refused(model=model)
    edit_config(model, quantization_config={"quant_method": "gptq", "bits": 4})
    assert "quantised with `gptq`" in refused(model=model)


def test_pickled_weights(refused, model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert "save_pretrained" in refused(model=model)
    with pytest.raises(rankfold.InputError, match="pickled"):
        rankfold.load(model)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "llama9"}, "does not know `llama9`"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"intermediate_size": 96}, "config.json gives"),
    ],
)
def test_a_config_that_does_not_describe_the_model(refused, model, fields, words):
    edit_config(model, **fields)
    assert words in refused(model=model)


@pytest.mark.parametrize("text", ["", "[]"])
def test_a_config_that_is_none(refused, model, text):
    (model / "config.json").write_text(text)
    assert "cannot read" in refused(model=model)
