"""Perplexity of exported checkpoints under the short protocol of docs/benchmarks.md.

    python benchmarks/quality.py --calibration valid.txt --evaluation test.txt web.txt [--rows GLOB ...]

Finished rows are kept in the work folder, so the command resumes. It ends by printing all of them.
"""

import argparse
import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import rankfold

SMOL = "HuggingFaceTB/SmolLM2-135M"
# name: (the job's fields, the values of keep)
SERIES = {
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


def measure(name, keep, args):
    """Runs one row, and keeps its report but not its checkpoint."""
    label = f"{name} {keep} seed {args.seed}".replace(",", "").replace(":", "-").replace(" ", "_")
    result, output = args.work / f"{label}.json", args.work / label
    if result.exists():
        return
    job = {
        "model": SMOL,
        "output": str(output),
        "store": str(args.store or args.work / "store"),
        "keep": keep,
        "calibration": {"data": args.calibration, "samples": 32, "length": 512, "seed": args.seed},
        "evaluation": {"data": args.evaluation, "samples": 32, "length": 512},
    }
    (report,) = rankfold.run(job | SERIES[name][0])
    result.write_text(json.dumps({"series": name, "seed": args.seed, "report": report.model_dump()}))
    shutil.rmtree(output)


def load_rows(work):
    rows = [json.loads(path.read_text()) for path in work.glob("*.json")]
    return sorted(
        rows, key=lambda row: (list(SERIES).index(row["series"]), -row["report"]["keep"], row["seed"])
    )


def print_table(rows):
    print("| Job | keep | Seed | Of the budget | Model, MB | Perplexity | Dense |\n" + "|---" * 7 + "|")
    for row in rows:
        report, sizes = row["report"], row["report"]["bytes"]
        scores = [
            " / ".join(f"{quality[side]:.2f}" for quality in report["perplexity"].values())
            for side in ("compressed", "dense")
        ]
        used = f"{sizes['targets_after'] / sizes['targets_budget']:.1%}"
        cells = [
            row["series"],
            report["keep"],
            row["seed"],
            used,
            f"{sizes['model_after'] / 1e6:.1f}",
            *scores,
        ]
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--evaluation", nargs="+", required=True)
    parser.add_argument("--rows", nargs="*", default=["*"], help='globs such as "auto 0.6" or "ftc*"')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("out/quality"))
    parser.add_argument("--store", type=Path, help="default: inside the work folder")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for pattern in args.rows:
        for name, (_, keeps) in SERIES.items():
            for keep in keeps:
                if fnmatch(f"{name} {keep}", pattern):
                    measure(name, keep, args)
    print_table(load_rows(args.work))


if __name__ == "__main__":
    main()
