"""Least-squares fits under a metric: a corrected target, and the left factor for a given right one."""

import torch
from torch import Tensor

from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.products import linear
from rankfold.methods.team import Team, by_rows


def correct_by_output(W: Tensor, Y: Tensor, diagonal: Tensor, metric: Metric, strength: float) -> Tensor:
    """W + strength · E[(y − Wx) xᵀ] (R + ridge)⁻¹ from Y = E[yxᵀ], without the product WR: that is
    (1 − strength) W + strength (Y + W ridge)(R + ridge)⁻¹. `diagonal` is R's, before its ridge."""
    assert metric.diagonal is not None
    return W.lerp(metric.solve(Y.addcmul(W, metric.diagonal - diagonal)), strength)


def fit_left(target: Tensor, right: Tensor, metric: Metric, team: Team) -> tuple[Tensor, Gram]:
    """With D = `right` [r, n] and the metric R, the left factor [m, r] that minimises ‖(target − left D)
    R^½‖: target R Dᵀ (D R Dᵀ)⁻¹. Also returns D R Dᵀ, the second moment of the latent Dx."""
    moment = by_rows(team, metric.multiply, right)
    gram = Gram.dense(by_rows(team, lambda rows: linear(rows, right), moment))
    latent = Metric.of(gram, Damping(max(1e-8, 10 * torch.finfo(right.dtype).eps), per_channel=True), team)
    return by_rows(team, lambda rows: latent.solve(linear(rows, moment)), target), gram
