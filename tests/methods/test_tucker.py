"""FTC's identities for the shared Tucker form."""

from itertools import pairwise

import pytest
import torch
from support.whole_model import correlated, distance

from rankfold.methods import tucker
from rankfold.methods.tucker import Shape, Tucker, TuckerBudget

TENSOR = correlated(8 * 16, 64).float().view(8, 16, 64)
FULL = tucker.hosvd(TENSOR)


def error(fit):
    return float((TENSOR - fit.dense()).double().square().sum())


@pytest.mark.parametrize("pattern", ["sparse", "2:4"])
@pytest.mark.parametrize("shape", [Shape(24, 12, 8 * 24 * 6), Shape(40, 16, 8 * 40 * 8)])
def test_the_error_splits_exactly_as_in_equation_4(shape, pattern):
    subspace, sparsity = map(float, tucker.errors(FULL, shape, pattern))
    corner = tucker.corner(FULL, shape)
    assert error(corner) == pytest.approx(subspace, rel=1e-3)
    assert error(tucker.prune(corner, shape.K, pattern)) == pytest.approx(subspace + sparsity, rel=1e-3)


@pytest.mark.parametrize("value_bytes", [2, 4])
@pytest.mark.parametrize("size", [1500, 4001, 12_000])
def test_the_core_takes_every_value_that_the_bit_budget_allows(size, value_bytes):
    shapes = TuckerBudget(size, value_bytes, "sparse").candidates(TENSOR.shape)
    assert shapes
    for shape in shapes:
        entries = 8 * shape.R1 * shape.R2
        bits = 8 * value_bytes * (64 * shape.R1 + 16 * shape.R2 + shape.K) + entries
        assert bits <= 8 * size
        assert entries == shape.K or bits + 8 * value_bytes > 8 * size


@pytest.mark.parametrize(("core", "density"), [("2:4", 0.5), ("dense", 1)])
def test_a_core_of_fixed_density_stays_within_the_budget(core, density):
    shapes = TuckerBudget(8000, 2, core).candidates(TENSOR.shape)
    assert len(shapes) == 4
    for shape in shapes:
        entries = 8 * shape.R1 * shape.R2
        assert density * entries == shape.K
        assert 16 * (64 * shape.R1 + 16 * shape.R2 + shape.K) + entries * (core == "2:4") <= 8 * 8000


@pytest.mark.parametrize("beta", [0.1, 0.5, 1])
def test_the_chosen_ranks_minimise_the_measured_surrogate(beta):
    def surrogate(shape):
        corner = tucker.corner(FULL, shape)
        return (1 - beta) * error(corner) + beta * error(tucker.prune(corner, shape.K, "sparse"))

    shapes = TuckerBudget(6000, 2, "sparse").candidates(TENSOR.shape)
    assert tucker.choose_shape(FULL, shapes, "sparse", beta) == min(shapes, key=surrogate)


@pytest.mark.parametrize(("pattern", "K"), [("sparse", 300), ("2:4", 1152)])
def test_supports_are_nested_and_follow_the_schedule(pattern, K):
    start = tucker.corner(FULL, Shape(24, 12, K))
    fits = [start, *tucker.stages(TENSOR, start, K, pattern, 0.125, 2)]
    for before, after in pairwise(fits):
        count = int(before.support.sum())
        assert after.support.sum() == max(count - -(-count // 8), K)
        assert not (after.support & ~before.support).any()
        assert not after.core[~after.support].any()
    assert fits[-1].support.sum() == K
    assert error(fits[-1]) < error(tucker.prune(start, K, pattern))
    if pattern == "2:4":
        assert (fits[-1].support.unflatten(-1, (-1, 4)).sum(-1) == 2).all()


@pytest.mark.parametrize("K", [1500, 300, 10], ids=["mild", "sparse", "empty-columns"])
def test_a_refit_never_raises_the_error(K):
    fit = tucker.prune(tucker.corner(FULL, Shape(24, 12, K)), K, "sparse")
    errors = [error(fit)]
    for _ in range(8):
        fit = tucker.refit(TENSOR, fit)
        errors.append(error(fit))
    assert all(after <= before * (1 + 1e-6) for before, after in pairwise(errors))
    assert errors[-1] < errors[0]


def test_the_rotation_keeps_the_tensor_and_suits_two_of_four_better():
    fit = tucker.corner(FULL, Shape(24, 12, 1152))
    turned = tucker.align_to_two_of_four(fit, 0.001)
    assert distance(turned.dense(), fit.dense()) < 1e-5
    assert distance(turned.U1.T @ turned.U1, torch.eye(24)) < 1e-5
    assert error(tucker.prune(turned, 1152, "2:4")) < error(tucker.prune(fit, 1152, "2:4"))


def test_a_rotation_that_gains_too_little_is_dropped():
    fit = tucker.corner(FULL, Shape(24, 12, 1152))
    assert tucker.align_to_two_of_four(fit, 0.5) is fit
    aligned = Tucker(fit.U1, fit.U2, tucker.prune(fit, 1152, "2:4").core, fit.support)
    assert tucker.align_to_two_of_four(aligned, 0.001) is aligned
