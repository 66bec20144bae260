import json
import shutil
from pathlib import Path

import pytest
import torch
from support.tiny import forms_of, save_model, tensors_of, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.config.job_file import load_job

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "torch_dtype": "float16",
}


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_every_shipped_job_loads(path):
    assert load_job(path).output.startswith("out/")


def test_a_70b_config_is_planned_without_weights(job, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA_70B))
    fields = job(model=tmp_path / "model", keep=None, size="40GB", cluster={"device": "cuda", "workers": 64})
    fields["calibration"] |= {"samples": 256, "length": 2048}
    result = CliRunner().invoke(app, ["plan", write_job(tmp_path / "job.yaml", fields), "--json"])
    plan = json.loads(result.stdout)
    assert plan["model_bytes"] == 2 * 68_976_648_192
    (output,) = plan["outputs"]
    assert 39.9e9 < output["tensors"] < output["folder"] <= 40e9
    shares = output["rank_by_precision"]
    assert shares["source"] < shares["int8"] < shares["int4"] == 1
    assert 0 < plan["least_device_memory"] <= plan["device_memory"] < 80 << 30
    assert not (tmp_path / "out.store").exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"keep": 0.6},
        {"keep": 0.6, "method": "io-svd", "precision": "remap"},
        {"keep": 0.4, "precision": "int8"},
        {"keep": 0.2, "precision": "int4"},
        {"keep": 0.5, "precision": "int4"},
    ],
    ids=str,
)
def test_file_size_and_resident_bytes_are_within_one_percent_of_the_plan(job, tmp_path, fields):
    fields = job(model=save_model(tmp_path / "model", dtype=torch.bfloat16, intermediate_size=192), **fields)
    (planned,) = rankfold.plan(fields).outputs
    (report,) = rankfold.run(fields)
    assert (
        0.99 * planned.tensors
        <= sum(t.nbytes for t in tensors_of(tmp_path / "out").values())
        <= planned.tensors
    )
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) <= planned.folder
    model = rankfold.load(tmp_path / "out")
    held = [*model.parameters(), *(buffer for name, buffer in model.named_buffers() if "rotary" not in name)]
    resident = sum(tensor.nbytes for tensor in held)
    assert (planned.resident is None) == (report.job["precision"] == "int4")  # it is padded by its ranks
    assert resident == pytest.approx(planned.resident or report.bytes.resident, rel=0.01)


def test_too_little_memory_is_refused_with_the_amounts(job, tmp_path):
    for command in (rankfold.plan, rankfold.run):
        with pytest.raises(
            rankfold.InputError, match=r"cluster.memory: a worker needs [\d.]+ [MG]B .* the cap is 100 MB"
        ):
            command(job(cluster={"memory": "100MB"}))
    assert not list(tmp_path.iterdir())


def test_too_little_disk_is_refused_with_the_amounts(job, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(
        rankfold.InputError, match=r"store and output: [\d.]+ [kM]B of disk .* 100 kB are free"
    ):
        rankfold.run(job())
    assert "100 kB are free" in rankfold.plan(job()).problems[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["auto", "io-svd", "svd-llm"])
def test_a_cache_budget_bounds_the_ranks_of_k_and_v(job, tmp_path, method):
    (report,) = rankfold.run(job(method=method, keep=0.8, kv_keep=0.25))
    ranks = [
        spec["rank"]
        for name, spec in forms_of(tmp_path / "out").items()
        if name.endswith(("k_proj", "v_proj"))
    ]
    assert len(ranks) == 4  # and each of the two keys carries its position in three values
    assert 0.2 * 4 * 32 <= sum(ranks) + 2 * 3 <= 0.25 * 4 * 32
    assert 0.98 * report.bytes.targets_budget <= report.bytes.targets_after <= report.bytes.targets_budget


def test_a_cache_budget_that_cannot_apply_is_refused(job, tmp_path):
    for fields, cause in [
        ({"targets": "mlp"}, "among the targets"),
        ({"method": "ftc"}, "in one tensor"),
        ({"model": save_model(tmp_path / "fused", "gpt2")}, "not fused"),
        ({"kv_keep": 0.001}, "smallest cache"),
    ]:
        with pytest.raises(rankfold.InputError, match=cause):
            rankfold.run(job(**{"kv_keep": 0.5} | fields))
