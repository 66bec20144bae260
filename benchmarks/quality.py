"""Perplexity of exported checkpoints under the short protocol of docs/benchmarks.md.

A case is named like "auto, int4 0.22", so `--only "auto 0.6" "ftc*"` picks some. All jobs share one store.
"""

from pathlib import Path

import rankfold

SMOL = "HuggingFaceTB/SmolLM2-135M"
GRANITE, GRANITE_WINDOWS = "ibm-granite/granite-3.1-1b-a400m-instruct", 8
# name: (the job's fields, the values of keep or size)
SERIES = {
    "auto, size": ({}, ("114MB", "107MB", "93.5MB", "70MB")),
    "auto, compressed-tensors": ({"format": "compressed-tensors"}, ("107MB",)),
    "granite": ({"model": GRANITE, "cluster": {"memory": "4GB"}}, ("830MB", "620MB", 0.8)),
    "auto": ({}, (0.8, 0.6, 0.4)),
    "auto, refine": ({"refine": True}, (0.6,)),
    "auto, attention": ({"targets": "attention"}, (0.6, 0.2)),
    "auto, int8": ({"precision": "int8"}, (0.4,)),
    "auto, int4": ({"precision": "int4"}, (0.285, 0.22, 0.157)),
    "io-ftc": ({"method": "io-ftc"}, (0.6,)),
    "io-svd": ({"method": "io-svd"}, (0.8, 0.6)),
    "io-svd, remap": ({"method": "io-svd", "precision": "remap"}, (0.8, 0.6)),
    "io-svd, standard remap": (
        {"method": "io-svd", "precision": "remap", "options": {"remap_rows": "standard"}},
        (0.8, 0.6),
    ),
    "io-svd, int8": ({"method": "io-svd", "precision": "int8"}, (0.4,)),
    "ftc": ({"method": "ftc"}, (0.6, 0.2)),
    "ftc, 2:4 core": ({"method": "ftc", "options": {"core": "2:4"}}, (0.6,)),
    "seq-svd": ({"method": "seq-svd"}, (0.2,)),
    "obd-llm": ({"method": "obd-llm"}, (0.8,)),
    "svd-llm": ({"method": "svd-llm"}, (0.8,)),
    "svd": ({"method": "svd"}, (0.8,)),
} | {
    f"{model.split('/')[1]}, {method}": ({"model": model, "method": method}, (0.8, 0.6))
    for model in ("openai-community/gpt2", "EleutherAI/pythia-160m")
    for method in ("auto", "io-svd")
}


def add_options(parser):
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--evaluation", nargs="+", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", type=Path, help="default: inside the work folder")


def measure(series, job):
    (report,) = rankfold.run(job)
    return {"series": series, "report": report.model_dump()}


def _row(series, budget, report):
    sizes, corpora = report["bytes"], report["perplexity"].values()
    return {
        "Job": series,
        "Budget": str(budget),
        "Of the budget": f"{sizes['targets_after'] / sizes['targets_budget']:.1%}",
        "Model, MB": f"{sizes['model_after'] / 1e6:.1f}",
        "Perplexity": " / ".join(f"{quality['compressed']:.2f}" for quality in corpora),
        "KL": " / ".join(f"{quality['kl']:.3f}" for quality in corpora),
        "Dense": " / ".join(f"{quality['dense']:.2f}" for quality in corpora),
    }


def run(bench, options):
    common = {
        "model": SMOL,
        "output": str(bench.scratch / "output"),
        "store": str(options.store or bench.folder / "store"),
        "calibration": {"data": options.calibration, "samples": 32, "length": 512, "seed": options.seed},
        "evaluation": {"data": options.evaluation, "samples": 32, "length": 512},
    }
    rows = []
    for series, (fields, budgets) in SERIES.items():
        for budget in budgets:
            job = common | fields | {"size" if isinstance(budget, str) else "keep": budget}
            if job["model"] == GRANITE:
                job["evaluation"] = job["evaluation"] | {"samples": GRANITE_WINDOWS}
            if result := bench.call(f"{series} {budget}", measure, series=series, job=job):
                rows.append(_row(series, budget, result["report"]))
    bench.table(f"Perplexity, with seed {options.seed}", rows)
