"""`ftc` through the whole pipeline."""

import json
from pathlib import Path

import pytest
import torch
from support.tiny import forms_of, logits_of, random_tokens, save_model
from support.whole_model import PaperSvd, Trace, damped, distance, finish, matrix_of, moment, power

import rankfold
from rankfold.methods.metric import Metric

QUICK = {"prune_rate": 0.5}
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def full(tmp_path_factory, llama, corpus):
    return finish(
        {
            "model": str(llama),
            "output": str(tmp_path_factory.mktemp("ftc") / "out"),
            "keep": 0.6,
            "method": "ftc",
            "options": QUICK,
            "calibration": {"data": str(corpus), "samples": 7, "length": 48},
            "evaluation": None,
        }
    )


def test_the_output_projection_is_equation_6_truncated_under_the_anchored_gram(full):
    dense, compressed = full.models()
    names = [name for name in full.report.matrices if name.endswith("o_proj")]
    teacher, student = (Trace(model, full.tokens, names) for model in (dense, compressed))
    assert len(names) == 2
    for name in names:
        Z_s, Z_t, identity = student.x(name), teacher.x(name), torch.eye(64)
        W = matrix_of(dense, name)
        calibrated = torch.linalg.solve(moment(Z_s) + identity, (moment(Z_s, Z_t) + identity) @ W.T).T
        anchored = damped((moment(Z_s) + moment(Z_t)) / 2, 1e-4)
        expected = PaperSvd(calibrated, anchored).truncated(full.report.matrices[name].rank)
        assert distance(calibrated, W) > 0.01
        assert distance(matrix_of(compressed, name), expected) < 1e-3


def test_the_stored_tensor_is_a_projection_under_the_students_metric(full):
    """On orthonormal factors, each head's error is orthogonal to its fit, in whitened coordinates alone."""
    dense, compressed = full.models()
    names = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
    root = power(damped(moment(Trace(compressed, full.tokens, names).x(names[0])), 1e-4), 0.5)
    W, fit = (
        (torch.cat([matrix_of(model, name) for name in names]) @ root).view(8, -1)
        for model in (dense, compressed)
    )
    assert ((W - fit) * fit).sum(1).div(fit.square().sum(1)).abs().max() < 1e-3
    assert distance(fit, W) < 0.5


def test_the_report_counts_the_pruned_core_as_resident(full):
    assert full.report.bytes.resident > full.report.bytes.model_after
    assert full.report.guards_fired == 0


def test_the_shared_projection_is_computed_once_for_q_k_and_v(full):
    _, model = full.models()
    calls = []
    model.get_submodule(f"{ATTENTION}.q_proj.right").register_forward_hook(lambda *args: calls.append(1))
    first = logits_of(model)
    logits_of(model, random_tokens(3, 24, seed=1))
    assert torch.equal(logits_of(model), first)
    assert len(calls) == 3


ABLATIONS = {
    "no whitening": {"qkv_whitening": False},
    "no slice norm": {"balance": "none"},
    "no sequential calibration": {"student_inputs": False},
    "no anchoring": {"anchor": 0},
    "repeated K and V": {"repeat_kv": True},
    "dense core": {"core": "dense"},
    "no joint tensor": {"qkv": "separate"},
    "no output target": {"correction": "none"},
}


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_each_ablation_of_table_3_changes_the_result_within_the_budget(job, full, ablation):
    (report,) = rankfold.run(job(method="ftc", options=QUICK | ABLATIONS[ablation]))
    assert 1e-3 < distance(logits_of(rankfold.load(report.output)), logits_of(full.models()[1])) < 1
    assert report.bytes.targets_after <= full.report.bytes.targets_budget


def test_a_two_of_four_core_keeps_its_pattern_along_the_summed_axis(job):
    (report,) = rankfold.run(job(method="ftc", options=QUICK | {"core": "2:4"}))
    model = rankfold.load(report.output)
    for part in "qkv":
        core = model.get_submodule(f"{ATTENTION}.{part}_proj.core").dense()
        assert core.shape[1] == report.matrices[f"{ATTENTION}.{part}_proj"].rank
        assert (core.unflatten(1, (-1, 4)).count_nonzero(-1) == 2).all()
    assert report.bytes.targets_after <= report.bytes.targets_budget


@pytest.mark.parametrize(
    ("family", "config", "slices"),
    [
        ("llama", {"num_key_value_heads": 4}, 12),
        ("llama", {"num_key_value_heads": 1}, 6),
        ("phi3", {}, 8),
        ("gpt2", {}, 12),
    ],
    ids=["MHA", "MQA", "fused GQA", "fused MHA"],
)
def test_heads_enter_the_tensor_as_the_model_has_them(job, tmp_path, family, config, slices):
    model = save_model(tmp_path / "model", family, **config)
    run = finish(job(model=model, method="ftc", targets="qkv", keep=0.8, options=QUICK))
    (dense, compressed), forms = run.models(), forms_of(run.report.output)
    assert {spec["form"] for spec in forms.values()} == {"tucker"}
    assert sum(spec["holds_factors"] for spec in forms.values()) == 2
    assert sum(run.report.matrices[name].shape[0] // 16 for name in forms) == 2 * slices
    assert all(distance(matrix_of(compressed, name), matrix_of(dense, name)) < 0.7 for name in forms)


def test_the_tensor_can_leave_out_an_excluded_projection(job):
    run = finish(job(method="ftc", exclude="q_proj", options=QUICK))
    dense, compressed = run.models()
    assert run.report.matrices[f"{ATTENTION}.k_proj"].form == "tucker"
    assert torch.equal(*(matrix_of(model, f"{ATTENTION}.q_proj") for model in (dense, compressed)))


@pytest.mark.parametrize(
    ("stable_from", "factor", "retries", "damping"),
    [(5e-3, 100, 2, pytest.approx(1e-2)), (2, torch.nan, 5, None)],
    ids=["more damping", "the identity"],
)
def test_the_guard_raises_the_damping_and_is_counted(
    job, full, monkeypatch, stable_from, factor, retries, damping
):
    unwhiten = Metric.unwhiten

    def unstable(metric, A):
        return unwhiten(metric, A) * (factor if metric.damping and metric.damping < stable_from else 1)

    monkeypatch.setattr(Metric, "unwhiten", unstable)
    (report,) = rankfold.run(job(method="ftc", options=QUICK | {"correction": "none"}))
    assert json.loads((Path(report.output) / "report.json").read_text())["guards_fired"] == 4
    for part in "qo":
        name = f"model.layers.0.self_attn.{part}_proj"
        assert (report.matrices[name].guard_retries, report.matrices[name].damping) == (retries, damping)
        assert report.matrices[name].rank == full.report.matrices[name].rank
    assert logits_of(rankfold.load(report.output)).isfinite().all()
