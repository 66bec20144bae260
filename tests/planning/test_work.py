"""The time model's operations are those that a real job is counted to use, on the simulated GPU."""

from collections import Counter

import pytest
import torch
from support.simulated_device import SimulatedDevice
from support.tiny import save_model
from support.tiny_experts import save_mixture

import rankfold
from benchmarks.projection import layer_seconds
from rankfold.config.job_file import load_job
from rankfold.planning.checks import expected_resources
from rankfold.planning.plan import Plan
from rankfold.planning.work import Work

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 1280,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 48,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "qwen3", torch.bfloat16, num_hidden_layers=3, **SHAPE)


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "auto"},
        {"method": "io-svd"},
        {"method": "svd-llm"},
        {"precision": "int4", "keep": 0.2},
        {"model": "qwen3_moe"},
    ],
    ids=str,
)
def test_the_counted_operations_are_within_a_quarter_of_the_model(job, corpus, model, tmp_path, fields):
    if family := fields.get("model"):
        routed = {"num_local_experts": 8, "moe_intermediate_size": 192}
        model = save_mixture(tmp_path / "model", family, torch.bfloat16, **SHAPE | routed)
    fields = job(**fields | {"model": model}, calibration={"data": str(corpus), "samples": 2, "length": 32})
    with SimulatedDevice() as gpu:
        plan, expected = Plan(load_job(fields)), Counter()
        for term in Work(plan, plan.workload(torch.bfloat16), expected_resources(plan)[0], 1).terms():
            expected[term.kind] += term.amount
        rankfold.run(fields)
    products = gpu.total("bfloat16 flops") + gpu.total("sums flops")
    solves = gpu.total("float32 flops") + gpu.total("float64 flops")
    # The checksums read files that never reach the device, and a fit leaves it once to be written twice.
    assert 0.6 < gpu.total("bytes up") / expected["read bytes"] < 1.25
    assert 0.6 < gpu.total("bytes down") / expected["written bytes"] < 1.25
    assert products == pytest.approx(expected["layer flops"] + expected["token flops"], rel=0.25)
    assert solves == pytest.approx(expected["float32 flops"] + expected["float64 flops"], rel=0.25)
    assert gpu.total("eigh") == expected["eigh"]
    assert bool(gpu.total("float64 flops")) == bool(expected["float64 flops"])


def test_more_gpus_divide_the_passes_and_add_collectives(tmp_path):
    one, eight = (layer_seconds(tmp_path, "qwen3-32b", "auto", gpus) for gpus in (1, 8))
    assert one["fit: token flops"] == pytest.approx(8 * eight["fit: token flops"])
    assert "fit: collective bytes" in eight.keys() - one.keys()
