"""The narrow-side algebra against IO-SVD's dense formulas, in float64."""

import pytest
from support.whole_model import PaperSvd, correlated, damped, distance, moment, power, random_matrix

from rankfold.methods import whitening
from rankfold.methods.least_squares import fit_left
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.team import ALONE

SHAPES = [(40, 24), (24, 40), (24, 24)]


def narrow_side(m, n):
    W, x, g = random_matrix(m, n), correlated(200, n, 1), correlated(200, m, 2)
    R, C, G = moment(x), moment(g), moment(random_matrix(200, m, 3), x)
    sides = [(R, Damping(1e-4)), (C, Damping(0.1))]
    (near, near_damping), (far, far_damping) = reversed(sides) if m < n else sides
    A, gradient = (W.T, G.T) if m < n else (W, G)
    metric = Metric.of(Gram.dense(near), near_damping)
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


@pytest.mark.parametrize(("m", "n"), SHAPES)
def test_under_the_dense_models_inputs_least_squares_in_the_basis_is_the_truncation(m, n):
    W, R, C = random_matrix(m, n), moment(correlated(200, n, 1)), moment(correlated(200, m, 2))
    inputs, outputs = (Metric.of(Gram.dense(gram), Damping(0.01)) for gram in (R, C))
    near, far = (outputs, W @ damped(R, 0.01) @ W.T) if m < n else (inputs, W.T @ damped(C, 0.01) @ W)
    basis = whitening.right_basis(m < n, near, *whitening.spectrum(near, far))[:9]
    right = basis @ W if m < n else basis
    left, _ = fit_left(W, right, inputs, ALONE)
    assert distance(left @ right, PaperSvd(W, damped(R, 0.01), damped(C, 0.01)).truncated(9)) < 1e-6
