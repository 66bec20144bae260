"""Every method, precision and command in half precision on one GPU and on several, against the CPU."""

import json
import os
from functools import cache

import pytest
import torch
from support.tiny import logits_of, random_tokens, save_model, words
from support.tiny_experts import save_mixture
from support.tiny_vision import save_vision_model, write_questions
from support.whole_model import distance
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.config.recipe import METHODS
from rankfold.coordinator import fit

QUICK = {"prune_rate": 0.5, "refine_steps": 4}
JOBS = {method: {"method": method} for method in METHODS} | {
    "2:4": {"method": "ftc", "options": QUICK | {"core": "2:4"}},
    "remap": {"method": "io-svd", "precision": "remap"},
    "int8": {"precision": "int8", "keep": 0.4},
    "int4": {"precision": "int4", "keep": 0.22},
    "widths": {"precision": "auto", "keep": 0.22, "targets": ["all", "embedding", "head"]},
    "stock": {"format": "compressed-tensors", "keep": 0.3, "targets": ["all", "embedding", "head"]},
    "refine": {"refine": True},
    "experts": {"model": "gpt_oss", "options": {"drop_channels": False}},
    "expert widths": {"model": "qwen3_moe", "precision": "auto", "keep": 0.24},
}


@pytest.fixture(scope="module")
def on_cpu(corpus, tmp_path_factory):
    """A job of JOBS, and its report on the CPU."""
    folder, done = tmp_path_factory.mktemp("cpu"), {}
    model = save_model(folder / "model", dtype=torch.bfloat16, intermediate_size=192)
    calibration = {"data": str(corpus), "samples": 12, "length": 64}
    common = {
        "model": str(model),
        "keep": 0.6,
        "options": QUICK,
        "calibration": calibration,
        "evaluation": None,
    }

    def get(name):
        if name not in done:
            job = common | JOBS[name]
            if family := JOBS[name].get("model"):
                shape = {"num_local_experts": 12, "moe_intermediate_size": 64}
                job["model"] = str(save_mixture(folder / family, family, torch.bfloat16, **shape))
            places = {"output": str(folder / name), "store": str(folder / "store")}
            done[name] = job, rankfold.run(job | places | {"cluster": {"device": "cpu"}})[0]
        return done[name]

    return get


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Jobs on the same number of GPUs share a store, so each kind of calibration runs once."""
    return tmp_path_factory.mktemp("stores")


def float32_logits(path):
    return logits_of(rankfold.load(path, dtype=torch.float32), random_tokens(16, 64))


@cache
def dense_logits(model):
    return float32_logits(model)


def error_of(job, report):
    return distance(float32_logits(report.output), dense_logits(job["model"]))


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"])
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_fits_as_well_as_on_the_cpu(gpus, on_cpu, stores, tmp_path, name, count):
    job, expected = on_cpu(name)
    places = {"output": str(tmp_path / "out"), "store": str(stores / str(count))}
    with gpus(count) as cluster:
        (report,) = rankfold.run(job | places | {"cluster": cluster})
    assert report.bytes.targets_after <= report.bytes.targets_budget
    assert error_of(job, report) == pytest.approx(error_of(job, expected), rel=0.05)


def test_a_new_group_goes_on_after_a_worker_dies(gpus, on_cpu, tmp_path, monkeypatch):
    job, expected = on_cpu("auto")
    marker, fit_layer = tmp_path / "died", fit.fit_layer

    def dying(worker, task, *others):
        if (worker.group.id, task.index) == (1, 1) and not marker.exists():
            marker.touch()
            os._exit(1)
        fit_layer(worker, task, *others)

    monkeypatch.setattr(fit, "fit_layer", dying)
    with gpus(2) as cluster:
        (report,) = rankfold.run(job | {"output": str(tmp_path / "out"), "cluster": cluster})
    assert marker.exists()
    assert error_of(job, report) == pytest.approx(error_of(job, expected), rel=0.05)


@pytest.mark.parametrize("count", [1, 3])
def test_float16_images_self_written_text_and_the_evaluation(gpus, job, tmp_path, count):
    sources = [str(write_questions(tmp_path)), "self"]
    model = save_vision_model(tmp_path / "model", "llava", torch.float16)
    fields = job(model=model, calibration={"data": sources, "samples": 2, "length": 64}, keep=0.9)
    fields["evaluation"] = {"data": sources[0], "samples": 4, "length": 128}
    with gpus(count) as cluster:
        (report,) = rankfold.run(fields | {"cluster": cluster})
    expected = command(
        "eval", report.output, "--data", sources[0], "--samples", 4, "--length", 128, "--device", "cpu"
    )
    assert report.perplexity[sources[0]].compressed == pytest.approx(
        expected["perplexity"][sources[0]], rel=0.02
    )
    assert len(report.samples) == 3


@pytest.mark.parametrize(
    ("name", "count"), [("auto", 1), ("auto", 2), ("int4", 2), ("ftc", 1), ("remap", 1), ("expert widths", 1)]
)
def test_eval_and_generate_agree_with_the_cpu(gpus, on_cpu, corpus, name, count):
    job, report = on_cpu(name)
    scoring = [
        "eval",
        report.output,
        "--data",
        corpus,
        "--length",
        48,
        "--samples",
        5,
        "--reference",
        job["model"],
    ]
    prompts = [words(count, seed=count) for count in range(1, 9)]
    writing = ["generate", report.output, "--max-new-tokens", 3, *(f"--prompt={text}" for text in prompts)]
    with gpus(count):
        scores, texts = (
            command(*words, "--device", "cuda", "--workers", count) for words in (scoring, writing)
        )
    for measure, expected in command(*scoring, "--device", "cpu").items():
        share = 0.1 if measure.endswith("stderr") else 0.03  # the spread of five windows is less steady
        assert scores[measure] == pytest.approx(expected, rel=share, abs=0.03), measure
    # A tiny random model has near ties, which rounding decides.
    same = [ours == theirs for ours, theirs in zip(texts, command(*writing, "--device", "cpu"), strict=True)]
    assert sum(same) >= 6


@pytest.mark.parametrize(
    ("name", "latent"),
    [
        ("auto", None),
        ("auto", "kv"),
        ("svd", "v"),
        ("ftc", None),
        ("remap", None),
        ("int8", None),
        ("int4", None),
        ("experts", None),
        ("expert widths", None),
    ],
)
def test_a_loaded_model_runs_on_the_gpu(gpus, on_cpu, name, latent):
    output, tokens = on_cpu(name)[1].output, random_tokens(2, 12)
    expected = logits_of(rankfold.load(output, dtype=torch.float32), tokens)
    model = rankfold.load(output, latent_cache=latent)
    with gpus(1):
        model.to("cuda")
        found = logits_of(model, tokens.to("cuda")).cpu()
        written = model.generate(tokens.to("cuda"), min_new_tokens=3, max_new_tokens=3, do_sample=False).cpu()
    assert distance(found, expected) < 0.05
    assert written.shape == (2, 15)
