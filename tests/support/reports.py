"""Reports made by hand, of any depth and with every field filled."""

import random

from rankfold.config.job import Job
from rankfold.reporting.public import Origin
from rankfold.reporting.report import Matrix, Quality, Report, Sample, Sizes

ORIGIN = Origin("Qwen/Qwen3-32B", "Qwen/Qwen3-32B", {"license": "apache-2.0"})
ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
LINEAR_ATTENTION = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def quality(ratio=1.1, layers=2, **fields):
    drift = [ratio * 0.2 * ((layer + 1) / layers) ** 0.5 for layer in range(layers)]
    measured = {"kl": 0.09 * ratio, "top1_agreement": 0.81, "drift": drift, "calibration_overlap": 0}
    return Quality(dense=10, compressed=10 * ratio, windows=32, length=2048, **measured | fields)


def make_report(layers=2, keep=0.6, hybrid=False, job=None, **fields):
    settings = {"model": ORIGIN.name, "output": "out", "keep": keep, "calibration": {"data": "corpus.jsonl"}}
    job, draw, matrices = Job.model_validate(settings | (job or {})), random.Random(0), {}
    for layer in range(layers):
        for name in (LINEAR_ATTENTION if hybrid and layer % 4 < 3 else ATTENTION) + MLP:
            share = min(1, keep * draw.uniform(0.4, 1.7))
            matrices[f"model.layers.{layer}.{name}"] = Matrix(
                shape=(4096, 4096),
                form="pivot" if share < 1 else "dense",
                rank=int(2048 * share) if share < 1 else None,
                bytes_before=2**25,
                bytes_after=int(2**25 * share),
                damping=job.recipe.input_damping,
            )
    before, after, rest = 2**25 * len(matrices), sum(m.bytes_after for m in matrices.values()), 10**9
    sizes = Sizes(
        targets_before=before,
        targets_budget=after,
        targets_after=after,
        model_before=before + rest,
        model_after=after + rest,
        resident=after + rest,
    )
    filled = {
        "output": job.output,
        "job": job.model_dump(mode="json"),
        "recipe": job.recipe.model_dump(),
        "untouched": {"embeddings": rest // 10, "routed experts": rest - rest // 10},
        "perplexity": {"wiki.txt": quality(1.1, layers)},
        "samples": [Sample(prompt="Why is the sky blue?", dense="Scattering.", compressed="It scatters.")],
        "predicted_kl": 0.2 * (1 - keep),
        "guards_fired": 0,
        "seconds": {"plan": 3.1, "calibrate": 412, "fit": 955, "export": 40, "evaluate": 71},
    }
    return Report(keep=keep, bytes=sizes, matrices=matrices, **filled | fields)
