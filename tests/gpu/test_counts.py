"""What a job moves, launches and holds on the simulated GPU, for a model of Qwen3-32B's proportions."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from support.forked import forked
from support.simulated_device import SimulatedDevice
from support.tiny import save_model, shard_bytes
from support.tiny_experts import save_mixture
from torch.utils._python_dispatch import TorchDispatchMode

import rankfold
from benchmarks.projection import planned
from rankfold.cluster import engine
from rankfold.methods import rounding
from rankfold.methods.metric import Metric
from rankfold.planning.memory import choose_limits, choose_stride
from rankfold.workers.activations import Activations
from rankfold.workers.worker import Worker

# An eighth of its widths.
SHAPE = {
    "hidden_size": 640,
    "intermediate_size": 3200,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
}


def qwen(folder, layers, **changes):
    return save_model(folder, "qwen3", torch.bfloat16, num_hidden_layers=layers, **SHAPE | changes)


def test_eight_workers_upload_each_weight_once_a_pass(job, corpus, tmp_path):
    totals = Counter()

    def count(pool):
        for own in pool.run(
            lambda worker: {w: worker.simulated_gpu.total(w) for w in ("bytes up", "bytes down")}
        ):
            totals.update(own)

    fields = job(
        model=qwen(tmp_path / "model", 1), calibration={"data": str(corpus), "samples": 8, "length": 8}
    )
    with SimulatedDevice(gpus=8), forked(8, device="cuda", before_closing=count):
        (report,) = rankfold.run(fields)
    ratios = {what: size / report.bytes.targets_before for what, size in totals.items()}
    assert 4 < ratios["bytes up"] <= 7
    assert 1 < ratios["bytes down"] <= 2


def test_calibrating_64_layers_on_80_gb_moves_few_states(job, corpus, tmp_path, monkeypatch):
    """A thin model gets the cache, counted in states, and the stride that the real one would."""
    _, workload, resources = planned(tmp_path / "real", "qwen3-32b", "auto", 1)
    real, batches = choose_limits(workload, resources.host, None, 1), 2
    state = batches * 16 * 16 * 2
    scale = state / workload.boundary(256)
    limits = replace(
        real,
        micro_batch_tokens=16,
        device_cache=int(real.device_cache * scale),
        host_cache=int(real.host_cache * scale),
    )
    monkeypatch.setattr(engine, "choose_limits", lambda *args: limits)
    monkeypatch.setattr(engine, "choose_stride", lambda *args: choose_stride(workload, resources, real))
    thin = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "head_dim": 16}
    calibration = {"data": str(corpus), "samples": batches, "length": 16}
    fields = job(
        model=qwen(tmp_path / "model", 64, **thin),
        calibration=calibration,
        targets="layers.0.*.o_proj",
        method="obd-llm",
    )
    moved, to_host, prefetch = [], Activations._to_host, Activations.get

    def get(cache, key):
        moved.extend([1] * cache._held[key].is_cpu)
        return prefetch(cache, key)

    monkeypatch.setattr(Activations, "_to_host", lambda *args: moved.append(1) or to_host(*args))
    monkeypatch.setattr(Activations, "get", get)
    with SimulatedDevice():
        rankfold.run(fields)
    assert 10 < len(moved) / batches <= 40


def test_states_on_the_host_or_the_disk_change_no_byte(job, tmp_path, monkeypatch):
    outputs, choose = [], engine.choose_limits
    for device, host in [(10**9, 0), (30_000, 10**9), (30_000, 30_000)]:
        changes = {"micro_batch_tokens": 96, "device_cache": device, "host_cache": host}
        monkeypatch.setattr(engine, "choose_limits", lambda *args, own=changes: replace(choose(*args), **own))
        with SimulatedDevice():
            outputs.append(shard_bytes(rankfold.run(job(output=tmp_path / f"{device}-{host}"))[0].output))
    assert outputs[0] == outputs[1] == outputs[2]


def test_rounding_a_32b_layer_takes_few_launches(monkeypatch):
    """At its real shapes, on the meta device. One call of `round_block` is one kernel on a GPU."""
    launches = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            launches.extend([func] * (not func.is_view))
            return None if "round_block" in func.__name__ else func(*args, **(kwargs or {}))

    for table in (rounding._BLOCK, rounding._GRID_VALUES):
        monkeypatch.setitem(table, "meta", table["cuda"])
    monkeypatch.setattr(rounding, "round_block", lambda *args: launches.append("kernel"))
    stacked = [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)]
    left_factors = [
        (8192, 2560),
        (1024, 704),
        (1024, 704),
        (5120, 2560),
        (25600, 3456),
        (25600, 3456),
        (5120, 3456),
    ]
    for m, n in stacked + left_factors:
        with torch.device("meta"):
            panels = tuple(torch.empty(n - start, min(512, n - start)) for start in range(0, n, 512))
            metric, W = Metric(panels, 0.01, torch.empty(n), torch.arange(n)), torch.empty(m, n)
        with Counting():
            rounding.round_groups(W, 4, metric, torch.bfloat16)
    assert launches.count("kernel") == sum(-(-n // 128) for _, n in stacked + left_factors)
    assert len(launches) <= 20_000


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"precision": "int4"},
        {"precision": "int4", "keep": 0.22},
        {"refine": True, "keep": 0.8, "options": {"refine_steps": 2}},
    ],
    ids=str,
)
def test_the_device_holds_no_more_than_the_plan_says(job, corpus, tmp_path, fields):
    wider = {"hidden_size": 320, "intermediate_size": 1600, "head_dim": 64}
    fields = job(
        model=qwen(tmp_path / "model", 2, **wider),
        calibration={"data": str(corpus), "samples": 2, "length": 128},
        **fields,
    )
    with SimulatedDevice() as gpu:
        plan = rankfold.plan(fields)
        rankfold.run(fields)
    assert gpu.peak <= plan.device_memory <= 2 * gpu.peak


def test_the_plan_bounds_the_device_memory_of_experts(job, tmp_path, monkeypatch):
    # For tiny experts, transformers would copy an expert's weights for each of its tokens.
    monkeypatch.setattr(
        "transformers.integrations.moe.get_best_experts_implementation", lambda *_: "grouped_mm"
    )
    shape = {"hidden_size": 256, "num_local_experts": 32, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    fields = job(model=save_mixture(tmp_path / "model", "qwen3_moe", torch.bfloat16, **shape))
    with SimulatedDevice() as gpu:
        plan = rankfold.plan(fields)
        rankfold.run(fields)
    assert gpu.peak <= plan.device_memory <= 3 * gpu.peak


def test_device_memory_caps_the_allocator_until_the_job_ends(job, monkeypatch):
    with SimulatedDevice(memory=80 * 10**9) as gpu:
        rankfold.run(job(cluster={"device_memory": "3GB"}))
        assert gpu.fractions == [1, 2 / 80, 1]
        with pytest.raises(rankfold.InputError, match=r"device memory: each worker needs .* and has 100 kB"):
            rankfold.run(job(keep=0.5, output=job()["output"] + "2", cluster={"device_memory": "1.0001GB"}))


def test_a_callers_tf32_is_off_during_a_step_and_back_afterwards():
    torch.set_float32_matmul_precision("high")
    try:
        assert Worker("cpu", None, None)(lambda worker: torch.get_float32_matmul_precision()) == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_device_that_is_too_small_after_all_ends_the_job_in_words(job):
    with (
        SimulatedDevice(limit=1 << 18),
        pytest.raises(rankfold.RankfoldError, match=r"out of memory.*6 tries in a row"),
    ):
        rankfold.run(job())
