"""Wall time of every command, from starting Python to its exit, on a small and a larger random model.

Every job runs in process on both models. On two Ray workers the larger model runs one job of each kind of
pass, and the commands that use workers; --everything runs all of them there, on both models.
"""

import json
import shutil
from functools import partial

from benchmarks.jobs import EVERY_VARIANT, variant_fields
from benchmarks.synthetic import SHAPES, Synthetic, words

TOKENS = {"small": (8, 64), "larger": (16, 128)}
ON_RAY = ["auto", "io-svd+remap", "ftc", "auto+refine", "eval", "tasks", "generate"]
LOAD = "import sys, rankfold; rankfold.load(sys.argv[1])"
LOAD_STOCK = (
    "import sys; from transformers import AutoModelForCausalLM as Model; "
    "Model.from_pretrained(sys.argv[1], trust_remote_code=True)"
)


def add_options(parser):
    parser.add_argument("--everything", action="store_true")


def _cli(*arguments):
    return ["-m", "rankfold", *map(str, arguments)]


def _write_job(subject, variant, workers, path):
    """Its output and store are beside it, and start empty."""
    subject.make()
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(parents=True)
    place = {"output": str(path.with_name("output")), "cluster": {"workers": workers}}
    path.write_text(json.dumps(subject.job | variant_fields(variant) | place))


def _write_questions(folder, vocabulary):
    fields = ("goal", "sol1", "sol2")
    rows = [
        {name: words(12, vocabulary, (row, place)) for place, name in enumerate(fields)} | {"label": row % 2}
        for row in range(50)
    ]
    (folder / "piqa_valid.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _features(bench, subject, workers):
    """Yields each one's name, command and preparation. Those after the jobs use the output of `auto`."""
    files = {v: bench.folder / f"{subject.shape}-{workers}" / v / "job.yaml" for v in EVERY_VARIANT}
    for variant, path in files.items():
        yield variant, _cli("run", path), partial(_write_job, subject, variant, workers, path)
    job, spread = files["auto"], ("--workers", workers)
    output, vocabulary = job.with_name("output"), SHAPES[subject.shape].vocabulary
    scoring = (
        "eval",
        output,
        "--data",
        subject.text,
        "--samples",
        subject.samples,
        "--length",
        subject.length,
    )
    yield "resume a finished job", _cli("run", job), None
    yield "eval", _cli(*scoring, *spread), None
    yield "eval --reference", _cli(*scoring, "--reference", subject.model, *spread), None
    tasks = _cli("eval", output, "--tasks", "piqa", "--task-data", bench.scratch, *spread)
    yield "tasks", tasks, partial(_write_questions, bench.scratch, vocabulary)
    prompt = ("--prompt", words(16, vocabulary), "--max-new-tokens", 64)
    yield "generate", _cli("generate", output, *prompt, *spread), None
    if workers == 1:
        yield "plan", _cli("plan", job), None
        yield "status", _cli("status", job), None
        yield "export --dense", _cli("export", output, bench.scratch / "dense", "--dense"), None
        yield "rankfold.load", ["-c", LOAD, str(output)], None
        yield "from_pretrained", ["-c", LOAD_STOCK, str(output)], None


def run(bench, options):
    rows = {}
    for shape, sizes in TOKENS.items():
        subject = Synthetic(bench.work, shape, SHAPES[shape].depth, *sizes)
        for workers, place in ((1, "in process"), (2, "on Ray")):
            for name, command, prepare in _features(bench, subject, workers):
                if workers == 1 or options.everything or (shape == "larger" and name in ON_RAY):
                    result = bench.python(f"{shape}, {place}, {name}", command, prepare)
                    row = rows.setdefault(name, {"Feature": name})
                    row[f"{shape}, {place}"] = result and result["process_seconds"]
    sizes = "; ".join(
        f"{name}: {SHAPES[name].depth} layers of width {SHAPES[name].width}, {samples} × {length} tokens"
        for name, (samples, length) in TOKENS.items()
    )
    bench.table(f"Seconds. {sizes}", [row for row in rows.values() if sum(map(bool, row.values())) > 1])
    fixed = {
        "--help": _cli("--help"),
        "schema": _cli("schema"),
        "importing torch and transformers alone": ["-c", "from transformers import LlamaForCausalLM"],
    }
    results = {name: bench.python(name, command) for name, command in fixed.items()}
    bench.table(
        "Without a model",
        [
            {"Command": name, "Seconds": result["process_seconds"]}
            for name, result in results.items()
            if result
        ],
    )
