"""Takes each of transformers' causal language model types, shrunken, through a job.

    python tests/sweep.py --results sweep.jsonl [TYPE ...]

Each must end in a refusal in words, or in an output that loads as a user loads it and has the report's
perplexity. Its `--dense` export, and the `--compressed-tensors` export of an int4 job, must each agree or be
refused. Types that the results file holds already are skipped, unless they are named.
"""

import argparse
import io
import json
import logging
import math
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

_MODULES = tempfile.TemporaryDirectory()
os.environ.update(HF_MODULES_CACHE=_MODULES.name, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")

import torch  # noqa: E402
import transformers  # noqa: E402
from support.any_model import save_any, stock_builder  # noqa: E402
from support.tiny import tensors_of, write_corpus  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402
from typer.testing import CliRunner  # noqa: E402

import rankfold  # noqa: E402
from rankfold.cli import app  # noqa: E402

LENGTH, SECONDS = 16, 240


def load(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    builder = AutoModelForCausalLM if hasattr(config, "rankfold") else stock_builder(config)
    return builder.from_pretrained(folder, trust_remote_code=True, **options)


@torch.no_grad()
def logits(model, tokens):
    return model(input_ids=tokens, use_cache=False).logits.float()


def perplexity(logits, tokens):
    return math.exp(torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()))


def compress(folder, name, **fields):
    job = {
        "model": str(folder / "model"),
        "output": str(folder / name),
        "store": str(folder / "store"),
        "calibration": {"data": str(write_corpus(folder / "fit.txt", 400)), "samples": 4, "length": LENGTH},
        "evaluation": None,
    } | fields
    return rankfold.run(job)[0]


def check_export(folder, name, layout, tokens):
    result = CliRunner().invoke(
        app, ["export", str(folder / name), str(folder / layout), f"--{layout}"], catch_exceptions=False
    )
    if result.exit_code:
        return f"refused: {result.stderr.strip()}"
    exported, info = load(folder / layout, output_loading_info=True)
    assert not info["missing_keys"], f"--{layout} lacks {sorted(info['missing_keys'])[:3]}"
    found, expected = logits(exported, tokens), logits(load(folder / name), tokens)
    assert torch.dist(found, expected) <= 1e-3 * expected.norm(), f"--{layout} gives other logits"
    return "agrees"


def check(family, folder):
    try:
        save_any(folder / "model", family)
        source = load(folder / "model")
        logits(source, torch.arange(4, 4 + LENGTH)[None])
    except Exception as error:
        return {"outcome": "no source", "cause": f"{type(error).__name__}: {error}"[:400]}
    text = write_corpus(folder / "held-out.txt", 3 * LENGTH, seed=1)
    try:
        report = compress(folder, "out", keep=0.7, evaluation={"data": str(text), "length": LENGTH})
    except rankfold.InputError as error:
        return {"outcome": "refused", "cause": str(error)}
    (measured,) = report.perplexity.values()
    ids = [
        AutoTokenizer.from_pretrained(folder / name, trust_remote_code=True)(text.read_text()).input_ids
        for name in ("model", "out")
    ]
    assert ids[0] == ids[1], "the output's tokenizer gives other ids"
    tokens = torch.tensor(ids[0])[: measured.windows * LENGTH].view(-1, LENGTH)
    for model, reported in ((source, measured.dense), (load(folder / "out"), measured.compressed)):
        found = perplexity(logits(model, tokens), tokens)
        assert math.isclose(found, reported, rel_tol=1e-4), f"perplexity {found}, reported as {reported}"
    assert measured.kl > 0, "compression changed nothing"
    result = {"outcome": "agrees", "dense": check_export(folder, "out", "dense", tokens)}
    if result["dense"] == "agrees":
        before, after = (
            sum(map(torch.numel, tensors_of(folder / name).values())) for name in ("model", "dense")
        )
        assert before == after, f"{before} values became {after}"
    compress(folder, "int4", keep=0.3, precision="int4")
    result["compressed-tensors"] = check_export(folder, "int4", "compressed-tensors", tokens)
    return result


def attempt(family, folder):
    try:
        with redirect_stderr(io.StringIO()):  # compressed-tensors draws progress bars
            result = check(family, folder)
    except Exception:
        result = {"outcome": "FAILED", "cause": traceback.format_exc()}
    (folder / "result.json").write_text(json.dumps(result))


def in_fork(family):
    """A crash, a hang or a change to transformers' global state then touches one type alone."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch), time.monotonic()
        process = multiprocessing.get_context("fork").Process(target=attempt, args=(family, folder))
        process.start()
        process.join(SECONDS)
        process.kill()
        process.join()
        result = {"outcome": "FAILED", "cause": f"exit code {process.exitcode}"}
        if (folder / "result.json").exists():
            result = json.loads((folder / "result.json").read_text())
    return {"type": family, "seconds": round(time.monotonic() - start, 1)} | result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--results", type=Path, required=True)
    args = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.disable()
    warnings.simplefilter("ignore")
    args.results.touch()
    results = {row["type"]: row for row in map(json.loads, args.results.read_text().splitlines())}
    with tempfile.TemporaryDirectory() as scratch:
        check("llama", Path(scratch))  # so that the forks find everything imported
    for family in args.types or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]:
        results[family] = row = in_fork(family)
        with args.results.open("a") as file:
            print(json.dumps(row), file=file)
        print(family, row["outcome"], *row.get("cause", "").strip().splitlines()[-1:], flush=True)
    for column in ("outcome", "dense", "compressed-tensors"):
        print(column, dict(Counter(row[column].split(":")[0] for row in results.values() if column in row)))
    raise SystemExit(any(row["outcome"] == "FAILED" for row in results.values()))


if __name__ == "__main__":
    main()
