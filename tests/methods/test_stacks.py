"""A stack of matrices gives what each of them gives alone."""

import pytest
import torch
from support.whole_model import correlated, distance, random_matrix

from rankfold.methods import costs, factors, whitening
from rankfold.methods.least_squares import fit_left
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.rounding import round_groups
from rankfold.methods.team import ALONE

WIDTH = 150  # two panels


def metric_of(R):
    return Metric.of(Gram.dense(R), Damping(0.01, per_channel=True), weakest_first=True)


def truncated(W, R):
    sigma, V = whitening.spectrum(metric_of(R), W.mT @ W)
    return torch.matmul(*whitening.truncate(W, False, metric_of(R), sigma, V, 20))


FUNCTIONS = {
    "solve": lambda W, R: metric_of(R).solve(W),
    "pivots": lambda W, R: costs.pivots_of(metric_of(R)),
    "truncate": truncated,
    "least squares": lambda W, R: fit_left(W, W[..., :20, :], metric_of(R), ALONE)[0],
    "round": lambda W, R: round_groups(W, 3, metric_of(R), torch.bfloat16).dense(),
    "pivot": lambda W, R: torch.cat(factors.pivot(W[..., :20], R[..., :20, :20])[:2], -2),
    "balance": lambda W, R: factors.balance(W, R, torch.float16)[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stack_is_its_matrices_one_by_one(name):
    W = torch.stack([random_matrix(40, WIDTH, seed) for seed in range(3)])
    x = torch.stack([10**seed * correlated(400, WIDTH, seed) for seed in range(3)])
    function, R = FUNCTIONS[name], x.mT @ x
    for found, *own in zip(function(W, R), W, R, strict=True):
        assert distance(found, function(*own)) < 1e-6
