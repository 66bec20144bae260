"""8-bit rows: for every row, and for those that remapping chooses."""

import pytest
import torch
from support.tiny import save_model
from support.whole_model import Trace, distance, finish, matrix_of, random_matrix

import rankfold
from rankfold.cluster.engine import Engine
from rankfold.methods.int8 import Candidates, choose_rows, quantize_rows, rounding_error


def q8(rows):
    step = rows.abs().amax(1, keepdim=True) / 127
    return (rows / step).round() * step


def test_q8_is_symmetric_and_scaled_by_the_largest_magnitude():
    rows = (random_matrix(6, 50) * torch.logspace(-3, 3, 6)[:, None]).float()
    codes, scales = quantize_rows(rows, torch.float32)
    assert (codes.abs().amax(1) == 127).all()
    assert torch.equal(quantize_rows(-rows, torch.float32)[0], -codes)
    assert torch.allclose(codes * scales[:, None], q8(rows))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_q8_with_a_rounded_scale_stays_within_half_a_step(dtype):
    rows = (random_matrix(8, 50) * torch.tensor([0, 1e-6, 1e-5, 1e-4, 1e-3, 1, 10, 1e4])[:, None]).float()
    steps = quantize_rows(rows, dtype)[1].float()
    assert (rounding_error(rows, dtype).abs().amax(1) <= 0.501 * steps).all()


def test_the_cheapest_rows_of_the_whole_pool_are_rounded_until_the_budget_is_met():
    pool = [Candidates(100, torch.tensor([5.0, 1, 3])), Candidates(50, torch.tensor([2.0, 4]))]

    def chosen(budget):
        return [mask.tolist() for mask in choose_rows(pool, 2, budget)]

    assert chosen(800) == [[False] * 3, [False] * 2]
    assert chosen(800 - 98 + 12) == [[False, True, False], [False, False]]
    assert chosen(800 - 98 + 11) == [[False, True, False], [True, False]]
    assert chosen(410) == [[True] * 3, [True] * 2]


def test_no_row_is_rounded_where_the_budget_is_met():
    """The first few rows save less than their index costs."""
    (mask,) = choose_rows([Candidates(8, torch.arange(100.0))], 2, 1600)
    assert not mask.any()


def test_int8_buys_rank(job, tmp_path):
    plain = finish(job(method="svd-llm", keep=0.2, output=tmp_path / "plain"))
    rounded = finish(job(method="svd-llm", keep=0.2, precision="int8"))
    for name, matrix in rounded.report.matrices.items():
        assert matrix.rank >= 3 * plain.report.matrices[name].rank


def test_int8_rounds_matrices_that_stay_dense(job):
    dense, compressed = finish(job(method="svd", precision="int8")).models()
    name = "model.layers.1.mlp.down_proj"
    assert distance(matrix_of(compressed, name), q8(matrix_of(dense, name).float())) < 1e-6


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def remapped(request, tmp_path_factory, corpus):
    """A remapping job, and the same truncation without the rounding."""
    folder = tmp_path_factory.mktemp("remap")
    fields = {
        "model": str(save_model(folder / "model", request.param)),
        "store": str(folder / "store"),
        "method": "io-svd",
        "calibration": {"data": str(corpus), "samples": 7, "length": 48},
        "evaluation": None,
    }
    truncated = finish(fields | {"output": str(folder / "truncated"), "keep": 0.75})
    fields |= {"output": str(folder / "remapped"), "keep": 0.5, "precision": "remap"}
    return fields, finish(fields), truncated


def first_order_losses(truncated):
    """⟨γ, Q8(r) − r⟩ and the width of every row, by autograd through the whole truncated model."""
    model = truncated.models()[1].requires_grad_()
    Trace(model, truncated.tokens, []).loss().backward()
    found = {}
    for name, _, _, member in truncated.members():
        factored = truncated.report.matrices[name].rank
        for part, turned in (
            [("left.values", 0), ("right.values", 1)] if factored else [("weight", member.transposed)]
        ):
            parameter = model.get_parameter(f"{name}.{part}")
            rows, gamma = (tensor.T if turned else tensor for tensor in (parameter.detach(), parameter.grad))
            found[name, part] = (gamma * (q8(rows) - rows)).sum(1), rows.shape[1]
    return found


def rounded_rows(model, name, part, count):
    module = model.get_submodule(name)
    matrix = getattr(module, "matrix" if part == "weight" else part.removesuffix(".values"), None)
    if hasattr(matrix, "order"):
        return matrix.order < matrix.count
    return torch.full((count,), hasattr(matrix, "codes"))


def test_row_scores_equal_autograd_through_the_truncated_model(remapped):
    _, run, truncated = remapped
    plan, losses = run.context.plan, first_order_losses(truncated)
    assert {part for _, part in losses} == {"left.values", "right.values", "weight"}
    stored = {
        plan.checkpoint.prefix(index) + name: scores
        for index, key in run.context.keys.row_scores(plan.budgets[0]).items()
        for name, scores in run.context.store.read(key).tensors.items()
    }
    for (name, part), (expected, _) in losses.items():
        assert distance(stored[f"{name}.{part}"], expected) < 1e-3, name


def test_float16_rows_are_scored_as_stored_when_layers_compute_in_bfloat16(job, tmp_path, monkeypatch):
    model, scores = save_model(tmp_path / "model", dtype=torch.float16), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(Engine, "compute_dtype", lambda *args, dtype=dtype, **kwargs: dtype)
        fields = {"method": "svd", "precision": "remap", "targets": "layers.1.mlp.up_proj"}
        context = finish(job(model=model, output=tmp_path / str(dtype), **fields)).context
        stored = context.store.read(context.keys.row_scores(context.plan.budgets[0])[1])
        scores.append(torch.cat(list(stored.tensors.values())))
    assert distance(scores[1], scores[0]) < 0.1


def test_the_rows_with_the_least_loss_per_saved_byte_are_rounded(remapped):
    _, run, truncated = remapped
    model, exact, prices, chosen = run.models()[1], truncated.models()[1], [], []
    for (name, part), (loss, width) in first_order_losses(truncated).items():
        prices.append(loss.abs() / (3 * width - 4))
        chosen.append(rounded_rows(model, name, part, len(loss)))
        assert distance(matrix_of(model, name), matrix_of(exact, name)) < 0.02
    prices, chosen = torch.cat(prices), torch.cat(chosen)
    assert prices[chosen].max() <= 1.001 * prices[~chosen].min()


def test_standard_remapping_goes_by_position_and_risks_more_loss(remapped, tmp_path):
    fields, aware, truncated = remapped
    (report,) = rankfold.run(
        fields | {"output": str(tmp_path / "out"), "options": {"remap_rows": "standard"}}
    )
    assert report.bytes.targets_after == pytest.approx(aware.report.bytes.targets_after, rel=0.01)
    models, risks = (aware.models()[1], rankfold.load(report.output)), torch.zeros(2)
    for (name, part), (loss, _) in first_order_losses(truncated).items():
        masks = torch.stack([rounded_rows(model, name, part, len(loss)) for model in models])
        assert masks[1, : masks[1].sum()].all()
        risks += (masks * loss.abs()).sum(1)
    assert risks[0] < risks[1] / 2
