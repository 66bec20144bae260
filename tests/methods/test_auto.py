"""`auto`: the corrected target, the token weights, the pivot form and refinement."""

import pytest
import torch
from support.tiny import logits_of, save_model
from support.whole_model import (
    PaperSvd,
    Trace,
    damped_by_channel,
    distance,
    finish,
    matrix_of,
    moment,
    random_matrix,
)

import rankfold
from rankfold.config.recipe import METHODS
from rankfold.coordinator.allocate import allocate
from rankfold.methods import costs, factors
from rankfold.methods.refinement import rate_at

RIDGE = METHODS["auto"]["ridge_per_width"]
OPT = {"ffn_dim": 160, "word_embed_proj_dim": 64, "init_std": 0.1}
# The family, its settings, and the projections that add to the residual stream, in the order they do.
BLOCKS = {
    "sequential": ("llama", {"attention_bias": True}, ["self_attn.o_proj", "mlp.down_proj"]),
    "parallel": ("gpt_neox", {}, ["attention.dense", "mlp.dense_4h_to_h"]),
    "transposed": ("gpt2", {}, ["attn.c_proj", "mlp.c_proj"]),
    "flat": ("opt", OPT, ["self_attn.out_proj", "fc2"]),
    "post-norm": ("opt", OPT | {"do_layer_norm_before": False}, []),
    "normed branches": ("gemma3_text", {}, []),
    "scaled residual": ("granite", {"residual_multiplier": 0.3}, []),
}


def kl(run):
    dense, compressed = (logits_of(model, run.tokens).log_softmax(-1) for model in run.models())
    return float((dense.exp() * (dense - compressed)).sum(-1).mean())


def in_the_dense_basis(T, target, R, dense, rank):
    """`dense` is the truncation of W under the dense model's inputs. `T` is None for a wide matrix."""
    right = dense.projection(rank) @ target if T is None else dense.right(rank) @ T
    return target @ R @ right.T @ (right @ R @ right.T).inverse() @ right


@pytest.mark.parametrize(("block", "exact"), [*((block, False) for block in BLOCKS), ("sequential", True)])
def test_every_matrix_is_fitted_to_the_corrected_target(job, tmp_path, block, exact):
    """A matrix's inputs depend only on those fitted before it, so the finished model is its student."""
    family, config, adding = BLOCKS[block]
    options = {"allocation": "uniform"} if exact else {"channel_price": 0.15, "gated_markup": 1}
    run = finish(job(model=save_model(tmp_path / "model", family, **config), keep=0.7, options=options))
    dense, compressed = run.models()
    choices = allocate(run.context, run.context.plan.budgets[0]).choices
    assert any(choice.columns is not None for choice in choices.values()) != exact
    names, prefix = list(run.report.matrices), run.context.plan.checkpoint.prefix
    g = Trace(dense, run.tokens, names).probe()
    layers = [prefix(index).rstrip(".") for index in range(2)]
    teacher, student = (Trace(model, run.tokens, names + layers) for model in (dense, compressed))

    for name, index, group, member in run.members():
        W, x = matrix_of(dense, name), student.x(name)
        weights = sum(g[prefix(index) + other.name].square().sum(1) for other in group.members).sqrt()
        stored = run.statistics(index, group).read("token_weights")
        assert distance(stored.flatten(), weights) < 1e-4, name

        rows, kept = (
            slice(None) if own is None else own for own in (choices[name].rows, choices[name].columns)
        )
        difference = 2 * teacher.x(name)  # what a dropped channel gave is made up for in full
        difference[:, kept] = teacher.x(name)[:, kept] - x
        e = difference @ W.T
        assert member.residual == (member.name in adding), name
        if member.residual:
            e += teacher.x(layers[index]) - student.x(layers[index])
            for earlier in adding[: adding.index(member.name)]:
                e += teacher.y(prefix(index) + earlier) - student.y(prefix(index) + earlier)
        R = damped_by_channel(moment(x, weights=weights), min(1, RIDGE * x.shape[1] / len(x)))
        target = W[:, kept] + 0.5 * moment(e, x, weights) @ R.inverse()
        C, rank = damped_by_channel(moment(g[name]), 0.1), run.report.matrices[name].rank
        if exact or rank is None:
            expected = PaperSvd(target, R, C).truncated(rank)
        else:
            T = torch.eye(member.n)[:, kept] + 0.5 * moment(difference, x, weights) @ R.inverse()
            first = PaperSvd(W, damped_by_channel(moment(teacher.x(name), weights=weights), 0.01), C)
            expected = in_the_dense_basis(
                None if member.m < member.n or member.residual else T, target, R, first, rank
            )
        assert distance(matrix_of(compressed, name), expected[rows]) < 2e-3, name


def test_a_matrix_left_dense_takes_the_correction_unless_it_was_not_targeted(job):
    run = finish(job(keep=0.9, exclude="layers.1.mlp.up_proj"))
    dense, compressed = run.models()
    left_dense = [name for name, matrix in run.report.matrices.items() if ".1." in name and not matrix.rank]
    assert left_dense
    for name in [*left_dense, "model.layers.1.mlp.up_proj"]:
        assert torch.equal(matrix_of(compressed, name), matrix_of(dense, name)) == (name not in left_dense)


def test_the_predicted_kl_is_near_the_measured_one(job):
    """On the calibration text and without weights, the formula needs no allowance."""
    run = finish(job(keep=0.9, options={"correction": "none", "token_weights": False, "probes": 4}))
    assert 0.5 < run.report.predicted_kl / costs.TRUNCATION / kl(run) < 2


def test_auto_stays_closer_to_the_model_than_io_svd_and_that_closer_than_svd(job, tmp_path):
    auto, io_svd, svd = (kl(finish(job(method=m, output=tmp_path / m))) for m in ("auto", "io-svd", "svd"))
    assert auto < io_svd < svd


@pytest.mark.parametrize("flaw", ["none", "dead rows", "repeated rows", "a huge row", "a dead component"])
def test_the_pivot_form_is_the_same_product_and_bears_rounding(flaw):
    left, right = random_matrix(48, 20), random_matrix(20, 32, 1)
    match flaw:
        case "dead rows":
            left[:30] = 0
        case "repeated rows":
            left[:10] = left[10]
        case "a huge row":
            left[47] *= 1e4
        case "a dead component":
            left[:, 3] = 0
    rows, mix, order = factors.pivot(left, right)
    assert (rows.shape, mix.shape) == ((20, 32), (28, 20))
    assert distance(torch.cat([rows, mix @ rows])[order], left @ right) < 1e-10
    rows, mix = rows.half().double(), mix.half().double()
    assert distance(torch.cat([rows, mix @ rows])[order][:47], (left @ right)[:47]) < 5e-3


def test_the_rate_warms_up_and_decays_to_zero():
    rates = [rate_at(step, 128, 0.015) for step in range(129)]
    assert rates[:4] == pytest.approx([0.00375, 0.0075, 0.01125, 0.015])
    assert rates[3:] == sorted(rates[3:], reverse=True)
    assert rates[-1] == 0


@pytest.fixture
def refinable(job, corpus):
    return lambda **fields: job(calibration={"data": str(corpus), "samples": 32, "length": 48}, **fields)


@pytest.mark.parametrize(
    "fields", [{}, {"method": "svd-llm", "precision": "int8", "keep": 0.15}], ids=["auto", "svd-llm in int8"]
)
def test_refinement_brings_the_model_closer_at_the_same_size(refinable, fields):
    fields = fields | {"options": {"refine_steps": 16, "sequential": True}}
    plain = finish(refinable(**fields))
    before = kl(plain)
    refined = finish(refinable(refine=True, **fields))
    assert any(matrix.refined for matrix in refined.report.matrices.values())
    assert kl(refined) < before
    assert refined.report.bytes == plain.report.bytes


@pytest.mark.parametrize("rate", [5, 1e30])
def test_a_refinement_that_diverges_is_dropped(job, rate):
    (plain,) = rankfold.run(job())
    before = logits_of(rankfold.load(plain.output))
    (report,) = rankfold.run(job(refine=True, options={"refine_steps": 5, "refine_rate": rate}))
    assert {matrix.refined for matrix in report.matrices.values() if matrix.rank} == {False}
    torch.testing.assert_close(logits_of(rankfold.load(report.output)), before, atol=1e-3, rtol=1e-3)


def test_refinement_works_around_a_tucker_tensor(job):
    (report,) = rankfold.run(job(method="io-ftc", refine=True, options={"refine_steps": 4, "prune_rate": 1}))
    verdicts = {
        (matrix.form, matrix.refined is not None) for matrix in report.matrices.values() if matrix.rank
    }
    assert verdicts == {("tucker", False), ("pivot", True)}
