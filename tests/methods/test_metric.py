"""The panelled Cholesky factor against dense formulas, and float32 against float64."""

import pytest
import torch
from support.whole_model import correlated, damped, distance, random_matrix

from benchmarks.float32 import compare
from rankfold.methods import products
from rankfold.methods.metric import Damping, Gram, Metric


def product_of(metric, width):
    return metric.multiply(torch.eye(width, dtype=torch.float64))


@pytest.mark.parametrize("weakest_first", [False, True])
@pytest.mark.parametrize("width", [1, 128, 300])
def test_every_operation_is_that_of_the_dense_factor(width, weakest_first):
    x, A = correlated(400, width).float(), random_matrix(7, width, 1)
    packed = torch.zeros(products.packed_size(width))
    products.add_gram(packed, x)
    R = damped(products.unpack_gram(packed, width) / 400, 0.01)
    metric = Metric.of(Gram.packed(packed, width, 400, A.dtype), Damping(0.01), weakest_first=weakest_first)
    order = R.diagonal().argsort() if weakest_first else torch.arange(width)
    L = torch.linalg.cholesky(R[order][:, order])[order.argsort()]
    operations = {"whiten": L, "colour": L.T, "unwhiten": L.inverse(), "whiten_gradient": L.inverse().T}
    for name, matrix in (operations | {"multiply": R, "solve": R.inverse()}).items():
        assert distance(getattr(metric, name)(A), A @ matrix) < 1e-5, name


def test_float32_fits_as_float64_does_with_outlying_channels_and_few_tokens():
    result = compare(width=1200, rows=96, tokens=600)
    assert result["damping"] == 0.01
    assert result["fit"] < 1e-3
    assert abs(result["loss"]) < 1e-4


def test_channel_damping_is_not_set_by_one_large_channel():
    diagonal = torch.tensor([0.0, 1, 2, 3, 1e6])
    ridge = Damping(0.01, per_channel=True).ridge(diagonal)
    assert ridge.tolist() == pytest.approx([0.02, 0.02, 0.02, 0.03, 1e4])


def test_damping_rises_until_cholesky_succeeds():
    gram = torch.tensor([[1.0, 1.005], [1.005, 1.0]], dtype=torch.float64)
    before = gram.clone()
    metric = Metric.of(Gram.dense(gram), Damping(1e-4))
    assert metric.damping == pytest.approx(1e-2)
    assert distance(product_of(metric, 2), damped(before, 1e-2)) < 1e-12
    assert torch.equal(gram, before)


def test_an_absolute_ridge_survives_the_rounding_of_large_moments():
    gram = 1e9 * torch.tensor([[1.0, 1 + 2e-5], [1 + 2e-5, 1.0]], dtype=torch.float64)
    metric = Metric.of(Gram.dense(gram), Damping(1e-6, per_channel=True, least=1.0))
    assert distance(product_of(metric, 2), gram) < 1e-3
