"""Standard errors come from the spread between windows, whatever the size of a batch."""

import json
from dataclasses import replace

import pytest
import torch
from support.tiny import random_tokens, save_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from rankfold.cli import app
from rankfold.cluster import engine as engine_module
from rankfold.cluster.engine import Engine
from rankfold.config.job import Cluster
from rankfold.data.sequences import Sequences
from rankfold.inference.model_handle import ModelHandle
from rankfold.inference.scoring import score, standard_error
from rankfold.reporting.progress import Progress

WINDOWS = random_tokens(5, 24, 3).long()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of the same shape as `llama`, and with another embedding."""
    return save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("batch_tokens", [24, 1000])
@torch.no_grad()
def test_errors_equal_a_direct_computation(llama, other, monkeypatch, batch_tokens):
    choose = engine_module.choose_limits
    monkeypatch.setattr(
        engine_module,
        "choose_limits",
        lambda *args: replace(choose(*args), micro_batch_tokens=batch_tokens, logit_rows=batch_tokens // 3),
    )
    own, reference = (ModelHandle(str(folder)) for folder in (other, llama))
    corpora = {"five": Sequences(WINDOWS.int()), "one": Sequences(WINDOWS[:1].int())}
    with Engine(Cluster(device="cpu"), None, Progress()) as engine:
        source = reference.checkpoint, reference.structure
        five, one = score(engine, own.checkpoint, own.structure, corpora, source, with_drift=True).values()

    outputs = [
        AutoModelForCausalLM.from_pretrained(folder)(WINDOWS, output_hidden_states=True)
        for folder in (other, llama)
    ]
    log_q, log_p = (output.logits[:, :-1].log_softmax(-1) for output in outputs)
    loss, dense = (-logs.gather(2, WINDOWS[:, 1:, None]).mean((1, 2)) for logs in (log_q, log_p))
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean(1)
    expected = [float(x.mean().exp() * x.std()) / 5**0.5 for x in (loss, dense, loss - dense)]
    found = [five.perplexity_stderr, five.reference_perplexity_stderr, five.ratio_stderr, five.kl_stderr]
    assert min(found) > 0 and found == pytest.approx([*expected, float(kl.std()) / 5**0.5], rel=1e-3)
    assert [value for key, value in vars(one).items() if key.endswith("_stderr")] == [None] * 4

    # A model whose embedding is rounded shares nothing with its source, and still has a drift.
    after, before = (output.hidden_states[1] for output in outputs)
    drift = ((after - before).norm(dim=-1) / before.norm(dim=-1)).mean()
    assert five.drift[0] == pytest.approx(float(drift), rel=1e-4)


def test_windows_count_by_their_tokens():
    # The mean is 2, which leaves residuals of 3, -3 and, for the row that predicts nothing, 0.
    assert standard_error(torch.tensor([5.0, 15, 0]), torch.tensor([1.0, 9, 0])) == pytest.approx(0.6)
    assert standard_error(torch.tensor([5.0, 0]), torch.tensor([1.0, 0])) is None


def test_eval_prints_errors_unless_there_is_one_window(llama, other, corpus):
    def run(*args):
        command = ["eval", str(other), "--reference", str(llama), "--data", str(corpus), "--length", "16"]
        return CliRunner().invoke(app, [*command, *args], catch_exceptions=False).stdout

    result = json.loads(run("--samples", "3", "--json"))
    keys = ("perplexity", "reference_perplexity", "ratio", "kl")
    table = run("--samples", "3")
    for value, error in ([result[name][str(corpus)] for name in (key, f"{key}_stderr")] for key in keys):
        assert f"{value:.4f} ± {error:.4f}" in table
    assert "±" not in run("--samples", "1")
