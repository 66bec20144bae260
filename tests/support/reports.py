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
    measured |= {"dense_stderr": 0.4, "compressed_stderr": 0.45 * ratio, "ratio_stderr": 0.012 * ratio}
    measured |= {"kl_stderr": 0.004 * ratio}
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
        "size": job.size,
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


def mixed_report(layers=2, size=10**9, keep=0.25, **fields):
    """One of a list of sizes, with widths of 2 to 8 bits, narrowed MLPs in odd layers and a tied table."""
    job = {"keep": None, "size": size, "precision": "int4"}
    report, draw = make_report(layers, keep, job=job, size=size, **fields), random.Random(1)
    report.job["size"] = [size, 2 * size]
    for name, matrix in report.matrices.items():
        layer = int(name.split(".")[2])
        matrix.bits = draw.choice([2, 3, 4, 4, 5, 6, 8])
        if draw.random() < 0.7:
            matrix.form, matrix.rank = "dense", None
        if ".mlp." in name and layer % 2:
            kept = 4096 - 64 * layer
            matrix.channels, matrix.kept_shape = (
                (kept, 4096),
                (4096, kept) if "down" in name else (kept, 4096),
            )
        m, n = matrix.kept_shape or matrix.shape
        matrix.bytes_after = (matrix.rank * (m + n) if matrix.rank else m * n) * matrix.bits // 8
    table = {"form": "dense", "rank": None, "bytes_before": 2**28, "bytes_after": 5 * 2**24}
    report.matrices["model.embed_tokens"] = Matrix(
        shape=(2**15, 4096), bits=5, role="embedding and head", **table
    )
    return report
