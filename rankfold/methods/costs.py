"""What each way of shrinking a matrix is predicted to cost, in nats of KL a token.

An error Δ of a matrix costs ½ tr(C Δ R Δᵀ). docs/methods.md holds these predictions against measured KL.
"""

import torch
from torch import Tensor

from rankfold.methods.allocation import Ladder, tail_sums
from rankfold.methods.metric import Metric
from rankfold.methods.rounding import ends, in_groups
from rankfold.methods.stacks import diagonal_of, pick

# Where only R's diagonal is stored, a share of it stands in for the pivots. These are SmolLM2-135M's medians.
ATTENTION_PIVOTS, MLP_PIVOTS = 0.3, 0.45
# Measured KL over the formulas', for truncation and dropped channels, and for rounding by bit width.
TRUNCATION = 3.0
_ROUNDING = torch.tensor([0, 0, 2.7, 1.5, 1.5, 1.5, 1.5, 1.5, 1.5], dtype=torch.float64)
# int8 has one scale for a whole row and no error feedback, so it is priced as groups of fewer bits.
INT8_AS_BITS = 6
# Rounding both factors of rank r has a price of about this times (Σσ)² / r.
_FACTORS = 2.0


def squared_ranges(W: Tensor) -> Tensor:
    """[m, groups]."""
    low, high = ends(in_groups(W))
    return (high.float() - low.float()).square_()[..., 0]


def pivots_of(metric: Metric) -> Tensor:
    """D of R = LDLᵀ, by channel: what error feedback leaves of each one's weight in the loss."""
    assert metric.order is not None
    pivots = torch.cat([diagonal_of(square) for _, square, _ in metric.blocks()], -1).square()
    return pick(pivots, -1, metric.order.argsort())


def rounding_price(ranges: Tensor, pivots: Tensor) -> Tensor:
    """Σ_ij C_ii D_j step_ij² / 24 if a group's whole range were one step. `ranges` is Σ_i C_ii range_ig²."""
    return (ranges.double() * in_groups(pivots.double()).sum(-1)).sum(-1) / 24


def channel_costs(input_diagonal: Tensor, through_columns: Tensor) -> Tensor:
    """Of dropping each input channel with nothing in its place. `through_columns` is w_jᵀ C w_j."""
    return input_diagonal * through_columns / 2


def ladder_costs(ladder: Ladder, sigma: Tensor, price: Tensor | float = 0) -> Tensor:
    """Of each rung. Dropping a component costs σ²/2, and rounding the price over the square of its steps."""
    sigma = torch.atleast_2d(sigma)  # a stack's costs add up
    leading = sigma.cumsum(1).square().sum(0)[ladder.ranks - 1]
    prices = torch.where(ladder.ranks < ladder.ranks.max(), _FACTORS * leading / ladder.ranks, price)
    return tail_sums((TRUNCATION * sigma**2 / 2).sum(0), ladder.ranks) + rounding_costs(prices, ladder.bits)


def rounding_costs(price: Tensor | float, bits: Tensor) -> Tensor:
    return price * _ROUNDING[bits] / (2**bits - 1).clamp_min(1) ** 2
