"""Compressed banks in every family: loaded, saved, streamed and exported."""

import json

import pytest
import torch
from support.tiny import forms_of, logits_of, random_tokens, tensors_of
from support.tiny_experts import FAMILIES, make_mixture, save_mixture
from support.whole_model import distance
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.methods.sizes import Encoding
from rankfold.models.blueprint import Blueprint
from rankfold.models.runtime.rankfold_forms import install_forms
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix
from rankfold.models.structure import find_structure
from rankfold.workers.encoding import Encoder


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, (result.output, result.exception)
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_full_rank_banks_reproduce_the_logits(tmp_path, family):
    layouts = find_structure(Blueprint.read(save_mixture(tmp_path, family), False)).layouts
    assert [(own.experts, own.active) for own in layouts[-1].mixtures] == [(4, 2)]
    assert layouts[-1].mlps[-1].last.experts
    for pivot in (False, True):
        model = make_mixture(family)
        expected = logits_of(model)
        for layer, layout in zip(model.model.layers, layouts, strict=True):
            for group in (group for group in layout.groups if group.experts):
                U, sigma, Vt = torch.linalg.svd(
                    group.members[0].weight(layer.state_dict()), full_matrices=False
                )
                encoder = Encoder(group, torch.float32, Encoding(4, pivot=pivot), torch.device("cpu"))
                weights = encoder.factored(group.members[0], U * sigma[:, None], Vt).weights
                install_forms(layer, weights.forms)
                assert not layer.load_state_dict(weights.tensors, strict=False).unexpected_keys
        assert distance(logits_of(model), expected) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rounded_and_narrowed_model_is_the_same_however_it_is_run(job, tmp_path, corpus, family):
    source, out = save_mixture(tmp_path / "model", family), tmp_path / "out"
    (report,) = rankfold.run(job(model=source, precision="int4", keep=0.115))
    assert any(matrix.experts and matrix.channels for matrix in report.matrices.values())
    assert json.loads((out / "config.json").read_text())["rankfold"]["format_version"] == 3
    assert report.bytes.model_after == sum(tensor.nbytes for tensor in tensors_of(out).values())
    model = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert distance(logits_of(model), logits_of(rankfold.load(source))) < 0.7

    command("export", out, tmp_path / "dense", "--dense")
    assert tensors_of(tmp_path / "dense").keys() == tensors_of(source).keys()
    assert (
        distance(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), logits_of(model)) < 1e-4
    )
    scoring = "--data", corpus, "--length", 24, "--samples", 2, "--reference", tmp_path / "dense", "--json"
    assert json.loads(command("eval", out, *scoring).stdout)["kl"][str(corpus)] < 1e-6
    texts = (
        command("generate", own, "--prompt", "w1 w2", "--max-new-tokens", 4).stdout
        for own in (out, tmp_path / "dense")
    )
    assert len(set(texts)) == 1


def test_banks_stay_packed_touch_only_chosen_experts_and_save_their_bytes(job, tmp_path, monkeypatch):
    source = save_mixture(tmp_path / "model", "mixtral", torch.bfloat16, num_local_experts=8)
    (report,) = rankfold.run(job(model=source, precision="auto", keep=0.33, targets="experts"))
    model, tokens = rankfold.load(report.output), random_tokens(1, 1)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held == pytest.approx(report.bytes.resident, rel=0.01)
    assert (
        distance(
            logits_of(model, tokens), logits_of(rankfold.load(report.output, dtype=torch.float32), tokens)
        )
        < 0.05
    )
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tensors_of(tmp_path / "saved"), tensors_of(report.output), rtol=0, atol=0)

    calls, forward = [], IntegerMatrix.forward
    monkeypatch.setattr(IntegerMatrix, "forward", lambda *args: calls.append(1) or forward(*args))
    monkeypatch.setattr(IntegerMatrix, "decode", None)
    logits_of(model, tokens)
    assert len(calls) == 2 * len(forms_of(report.output)) == 8


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mixtral", {"precision": "int4", "keep": 0.3}),
        ("deepseek_v3", {"format": "compressed-tensors", "precision": "auto", "keep": 0.13}),
    ],
)
def test_compressed_tensors_holds_experts(job, tmp_path, corpus, family, fields):
    (report,) = rankfold.run(job(model=save_mixture(tmp_path / "model", family), **fields))
    packed = tmp_path / ("out" if "format" in fields else "packed")
    if "format" in fields:
        assert len({matrix.bits for matrix in report.matrices.values() if matrix.experts}) == 1
        assert distance(logits_of(rankfold.load(packed)), logits_of(rankfold.load(tmp_path / "model"))) < 0.5
    else:
        assert "in place of zero points" in command("export", report.output, packed).stderr
        assert distance(logits_of(rankfold.load(packed)), logits_of(rankfold.load(report.output))) < 1e-4
    assert sum(".experts.3." in name for name in tensors_of(packed) if ".layers.1." in name) == 9
    scoring = "--data", corpus, "--length", 24, "--samples", 2, "--reference", tmp_path / "model", "--json"
    assert json.loads(command("eval", packed, *scoring).stdout)["kl"][str(corpus)] < 0.2
