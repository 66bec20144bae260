"""Peaks measured on real processes, against the cap and against the plan."""

import shutil
import sys

import pytest
import torch
from support.processes import peak_usage
from support.tiny import save_model, write_corpus, write_job

import rankfold
from rankfold.planning.memory import LIBRARIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measure(job, folder, samples, length, shape, **fields):
    """Returns the plan, each process's peak resident bytes, and the bytes of scratch and store."""
    (folder / "scratch").mkdir(parents=True)
    text = write_corpus(folder / "text.txt", count=(samples + 2) * length)
    fields = job(
        model=save_model(folder / "model", max_position_embeddings=length, **shape),
        output=folder / "out",
        calibration={"data": str(text), "samples": samples, "length": length},
        evaluation={"samples": 1},
        **fields,
    )
    fields["cluster"] = fields.get("cluster", {}) | {"scratch": str(folder / "scratch"), "device": "cpu"}
    plan = rankfold.plan(fields)
    resident, spilled = peak_usage(
        folder / "log", "run", write_job(folder / "job.yaml", fields), scratch=folder / "scratch"
    )
    stored = sum(path.stat().st_size for path in (folder / "out.store").rglob("*") if path.is_file())
    print(
        f"memory {plan.host_memory}/{resident}, scratch {plan.scratch}/{spilled}, store {plan.store}/{stored}"
    )
    return plan, resident, spilled, stored


@pytest.mark.parametrize(("workers", "method"), [(1, "io-svd"), (2, "obd-llm")])
def test_the_cap_holds_below_the_checkpoints_size_and_depth_does_not_matter(job, tmp_path, workers, method):
    cap, peaks = int(LIBRARIES) + 310_000_000, []
    for depth in (4, cap // 25_000_000 + 1):
        shape = {"num_hidden_layers": depth, "hidden_size": 128, "intermediate_size": 16384}
        cluster = {"memory": cap, "workers": workers}
        plan, resident, _, _ = measure(
            job, tmp_path / str(depth), 2, 32, shape, method=method, cluster=cluster
        )
        assert max(resident.values()) <= cap
        peaks.append(resident)
        shutil.rmtree(tmp_path / str(depth))
    assert plan.model_bytes > cap
    assert len(peaks[1]) == (1 if workers == 1 else 3)
    for name, peak in peaks[1].items():
        assert peak <= 1.15 * peaks[0][name]


@pytest.mark.parametrize(
    ("samples", "length", "shape", "fields"),
    [
        (
            4,
            256,
            {"hidden_size": 256, "intermediate_size": 3072, "dtype": torch.bfloat16},
            {"method": "auto"},
        ),
        (2, 64, {"intermediate_size": 3072, "num_hidden_layers": 1}, {"precision": "int4", "keep": 0.1}),
        (2, 256, {"hidden_size": 192, "intermediate_size": 512, "vocab_size": 100_000}, {"method": "io-svd"}),
        (
            256,
            128,
            {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4},
            {"method": "obd-llm", "cluster": {"memory": int(LIBRARIES) + 230_000_000}},
        ),
    ],
    ids=["wide", "int4", "large vocabulary", "spilling"],
)
def test_the_plan_is_at_least_the_peak_and_at_most_half_again(job, tmp_path, samples, length, shape, fields):
    plan, resident, spilled, stored = measure(job, tmp_path, samples, length, shape, **fields)
    assert resident["coordinator"] <= plan.host_memory <= 1.5 * resident["coordinator"]
    assert stored <= plan.store <= 1.5 * stored
    assert spilled <= plan.scratch <= 1.5 * spilled
    assert bool(spilled) == ("cluster" in fields)
