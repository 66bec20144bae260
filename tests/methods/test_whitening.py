"""The narrow-side algebra against IO-SVD's dense formulas, in float64."""

import pytest
import torch
from support.whole_model import PaperSvd, correlated, damped, distance, moment, power, random_matrix

from rankfold.methods import whitening
from rankfold.methods.correction import ridged
from rankfold.methods.whitening import Damping, Metric

SHAPES = [(40, 24), (24, 40), (24, 24)]


def narrow_side(m, n):
    W, x, g = random_matrix(m, n), correlated(200, n, 1), correlated(200, m, 2)
    R, C, G = moment(x), moment(g), moment(random_matrix(200, m, 3), x)
    sides = [(R, Damping(1e-4)), (C, Damping(0.1))]
    (near, near_damping), (far, far_damping) = reversed(sides) if m < n else sides
    A, gradient = (W.T, G.T) if m < n else (W, G)
    metric = Metric.of(near.clone, near_damping)
    seen = whitening.far_moment(A, A.T @ far @ A, far_damping.ridge(far.diagonal()))
    sigma, V = whitening.spectrum(metric, seen)
    scores = whitening.component_scores(metric, V, A.T @ gradient)
    left, right = whitening.truncate(W, m < n, metric, sigma, V, 9)
    return (W, damped(R, 1e-4), damped(C, 0.1), G), sigma, scores, left @ right


@pytest.mark.parametrize("shape", SHAPES)
def test_spectrum_truncation_and_scores_equal_the_dense_formulas(shape):
    (W, R, C, G), sigma, scores, truncated = narrow_side(*shape)
    paper = PaperSvd(W, R, C)
    assert distance(sigma, paper.sigma) < 1e-10
    assert distance(scores, paper.scores(G)) < 1e-8
    assert distance(truncated, paper.truncated(9)) < 1e-10


@pytest.mark.parametrize("shape", SHAPES)
def test_the_tail_of_the_spectrum_is_the_measured_error(shape):
    (W, R, C, _), sigma, _, truncated = narrow_side(*shape)
    measured = (power(C, 0.5) @ (W - truncated) @ power(R, 0.5)).square().sum()
    assert float(sigma[9:].square().sum()) == pytest.approx(float(measured), rel=1e-9)


def test_channel_damping_is_not_set_by_one_large_channel():
    diagonal = torch.tensor([0.0, 1, 2, 3, 1e6])
    ridge = Damping(0.01, per_channel=True).ridge(diagonal)
    assert ridge.tolist() == pytest.approx([0.02, 0.02, 0.02, 0.03, 1e4])


def test_damping_rises_until_cholesky_succeeds():
    gram = torch.tensor([[1.0, 1.005], [1.005, 1.0]], dtype=torch.float64)
    before = gram.clone()
    metric = Metric.of(gram.clone, Damping(1e-4))
    assert metric.damping == pytest.approx(1e-2)
    assert distance(metric.L @ metric.L.T, damped(before, 1e-2)) < 1e-12
    assert torch.equal(gram, before)


def test_an_absolute_ridge_survives_the_rounding_of_large_moments():
    gram = 1e9 * torch.tensor([[1.0, 1 + 2e-5], [1 + 2e-5, 1.0]], dtype=torch.float64)
    L = ridged(gram, 1.0).L
    assert distance(L @ L.T, gram) < 1e-3
