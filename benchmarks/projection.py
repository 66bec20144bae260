"""Seconds a layer on H100s, from the time model of `rankfold plan`. None of it is measured."""

from benchmarks.jobs import variant_fields
from benchmarks.synthetic import SHAPES, write_config
from rankfold.config.job_file import load_job
from rankfold.planning.checks import expected_resources
from rankfold.planning.memory import compute_dtype, footprint
from rankfold.planning.plan import Plan
from rankfold.planning.timing import rates_for, seconds_by_cause
from rankfold.planning.work import Work

# shape, job, GPUs: the most seconds a layer may take
GOALS = {
    ("llama-7b", "svd-llm", 1): 3.2,
    ("llama-7b", "io-svd", 1): 4.9,
    ("llama-7b", "auto", 1): 6,
    ("llama-7b", "auto+int4@0.22", 1): 7,
    ("llama-7b", "ftc", 1): 16,
    ("qwen3-32b", "auto", 1): 9.5,
    ("qwen3-32b", "auto", 8): 1.9,
    ("qwen3-32b", "auto@18GB", 8): None,
    ("qwen3-32b", "auto", 64): None,
}


def planned(folder, shape, variant, gpus, **cluster):
    """The plan of the whole model at 256 × 2048 tokens, its workload, and one worker's resources."""
    write_config(folder / shape, SHAPES[shape], SHAPES[shape].depth)
    job = {"model": str(folder / shape), "output": "unused", "calibration": {"data": "unused.txt"}}
    cluster |= {"device": "cuda", "workers": gpus, "address": "assumed"}
    plan = Plan(load_job(job | variant_fields(variant) | {"cluster": cluster}), fetch=False)
    return plan, plan.workload(compute_dtype("cuda", plan.dtype, True)), expected_resources(plan)[0]


def layer_seconds(folder, shape, variant, gpus):
    """By stage and cause."""
    terms = Work(*planned(folder, shape, variant, gpus), gpus).terms()
    stages = seconds_by_cause(terms, rates_for("cuda", gpus, here=False), gpus)
    return {
        f"{stage}: {cause}": seconds / SHAPES[shape].depth
        for stage, causes in stages.items()
        for cause, seconds in causes.items()
    }


def show(bench):
    folder = bench.folder / "configs"
    found = {case: layer_seconds(folder, *case) for case in GOALS}
    rows = [
        dict(zip(("Widths", "Job", "GPUs"), case, strict=True))
        | {"Seconds a layer": sum(found[case].values()), "At most": most}
        for case, most in GOALS.items()
    ]
    bench.table("PROJECTION to H100s at 256 × 2048 tokens, not a measurement", rows)
    large = {
        f"{case[2]} × H100": causes for case, causes in found.items() if case[:2] == ("qwen3-32b", "auto")
    }
    causes = dict.fromkeys(
        cause for own in large.values() for cause, seconds in own.items() if seconds >= 0.005
    )
    bench.table(
        "PROJECTION for Qwen3-32B, in seconds a layer",
        [
            {"Cause": cause} | {name: own.get(cause, 0.0) for name, own in large.items()}
            for cause in sorted(causes)
        ],
    )
    needs = {
        variant: footprint(*planned(folder, "qwen3-32b", variant, 1, device_memory="22GB")[1:]).least_device
        / 1e9
        for variant in (
            "auto",
            "auto+int8@0.4",
            "auto+int4@0.22",
            "auto+int4",
            "auto@18GB",
            "io-svd+remap",
            "ftc",
        )
    }
    bench.table("GB that `plan` says Qwen3-32B needs on a device of 22 GB", [needs])
