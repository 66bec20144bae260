"""Ranks and bit widths for all matrices under one byte budget.

Each matrix offers a ladder of sizes, from its largest form down to its smallest, and a priority for every
step down. All allocators take steps in order of priority until the budget is met, then spend what is left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.sizes import Encoding


@dataclass(frozen=True)
class Ladder:
    """A matrix's forms, by falling size. A dense one has the full rank, and `bits` are as in `Encoding`."""

    ranks: Tensor
    sizes: Tensor
    bits: Tensor

    @classmethod
    def of(
        cls, m: int, n: int, encoding: Encoding, floor: float = 0, multiple: int = 1, full: int = 0
    ) -> "Ladder":
        """`floor` is η, the lowest rank as a share of the break-even rank (IO-SVD, equation 13). `full` is
        the source's rank, where m × n is what remains of it."""
        lowest, full = max(1, math.ceil(floor * (m * n // (m + n)))), full or min(m, n)
        ranks = torch.arange(min(m, n) - 1, 0, -1)
        ranks = ranks[(ranks >= lowest) & (ranks % multiple == 0) & (not encoding.stock)]
        rungs = [torch.tensor([[full], [encoding.dense(m, n)], [0]])] * (encoding.rounding == "auto")
        for bits in encoding.widths or (0,):
            dense, sizes = encoding.dense(m, n, bits), encoding.factored(m, n, ranks, bits)
            factored = torch.stack([ranks, sizes, torch.full_like(ranks, bits)])
            rungs += [torch.tensor([[full], [dense], [bits]]), factored[:, sizes < dense]]
        ladder = cls(*torch.cat(rungs, 1))
        return ladder[ladder.sizes.argsort(descending=True, stable=True)]

    def times(self, count: int) -> "Ladder":
        """Of so many matrices that take one rung between them."""
        return Ladder(self.ranks, self.sizes * count, self.bits)

    def __getitem__(self, rungs: Tensor | slice) -> "Ladder":
        return Ladder(self.ranks[rungs], self.sizes[rungs], self.bits[rungs])


@dataclass(frozen=True)
class Offer:
    ladder: Ladder
    costs: Tensor  # the harm of standing on each rung
    priorities: Tensor  # of each step down, never falling; the lowest goes first

    def __getitem__(self, rungs: slice) -> "Offer":
        return Offer(
            self.ladder[rungs], self.costs[rungs], self.priorities[rungs][: len(self.costs[rungs]) - 1]
        )

    def up_to(self, rank: int | None) -> "Offer":
        """For a ladder of one width."""
        return self if rank is None else self[int((self.ladder.ranks > rank).sum()) :]


def matmul_multiple(m: int, n: int) -> int:
    """The rank step that suits GPU matmuls and still leaves two dozen ranks to choose from."""
    return next((step for step in (64, 32, 16, 8) if min(m, n) >= 24 * step), 1)


def tail_sums(values: Tensor, ranks: Tensor) -> Tensor:
    return torch.cat([values.flip(0).cumsum(0).flip(0), values.new_zeros(1)])[ranks]


def uniform_offer(ladder: Ladder) -> Offer:
    """Every matrix keeps the same share of its bytes."""
    removed = 1 - ladder.sizes.double() / ladder.sizes[0]
    return Offer(ladder, ladder.sizes[0] * removed**2, removed[:-1])


def first_order_offer(ladder: Ladder, scores: Tensor) -> Offer:
    """IO-SVD's Algorithm 2. Its heap reaches a component once all later ones have gone, that is, when the
    lowest score on offer has risen to the largest of theirs: so sorting by that maximum is the same walk."""
    scores = torch.atleast_2d(scores)  # a stack's step takes one component from each matrix
    reached_at = scores.mean(0).flip(0).cummax(0).values.flip(0)
    return Offer(ladder, tail_sums(scores.sum(0), ladder.ranks), reached_at[ladder.ranks[1:]])


def hull_offer(ladder: Ladder, costs: Tensor) -> Offer:
    """Steps follow the convex hull of (bytes saved, cost). Rungs that a smaller one beats are left out."""
    useful = (costs <= costs.flip(0).cummin(0).values.flip(0)) & costs.isfinite()
    ladder, costs = ladder[useful], costs[useful]
    distinct = ladder.sizes.diff(prepend=ladder.sizes[:1] + 1) < 0
    ladder, costs = ladder[distinct], costs[distinct]
    size, cost = ladder.sizes.tolist(), costs.tolist()

    def slope(upper: int, lower: int) -> float:
        return (cost[lower] - cost[upper]) / (size[upper] - size[lower])

    hull = [0]
    for rung in range(1, len(size)):
        while len(hull) > 1 and slope(hull[-2], hull[-1]) > slope(hull[-1], rung):
            hull.pop()
        hull.append(rung)
    corners = torch.tensor(hull)
    slopes = costs[corners].diff() / -ladder.sizes[corners].diff()
    return Offer(ladder, costs, slopes.repeat_interleave(corners.diff()))


def descend(offers: Sequence[Offer], budget: int) -> list[int]:
    """Each matrix's rung after the fewest steps that meet the budget."""
    excess = sum(int(offer.ladder.sizes[0]) for offer in offers) - budget
    if excess <= 0:
        return [0] * len(offers)
    order = torch.cat([offer.priorities for offer in offers]).argsort(stable=True)
    owners = torch.cat([torch.full_like(offer.ladder.ranks[1:], i) for i, offer in enumerate(offers)])
    saved = torch.cat([-offer.ladder.sizes.diff() for offer in offers])[order].cumsum(0)
    steps = int(torch.searchsorted(saved, excess)) + 1
    return owners[order[:steps]].bincount(minlength=len(offers)).tolist()


def spend_remainder(offers: Sequence[Offer], rungs: Sequence[int], budget: int) -> list[int]:
    """Climbs back, best gain per byte first, while any higher rung still fits."""
    rungs = list(rungs)
    spare = budget - sum(int(offer.ladder.sizes[rung]) for offer, rung in zip(offers, rungs, strict=True))
    while True:
        climbs = []
        for index, (offer, rung) in enumerate(zip(offers, rungs, strict=True)):
            extra = offer.ladder.sizes[:rung] - offer.ladder.sizes[rung]
            if rung and extra[-1] <= spare:
                gains = ((offer.costs[rung] - offer.costs[:rung]) / extra).where(extra <= spare, -1)
                best = int(gains.argmax())
                climbs.append((float(gains[best]), index, best, int(extra[best])))
        if not climbs:
            return rungs
        _, index, rungs[index], spent = max(climbs)
        spare -= spent


def allocate(offers: Sequence[Offer], budget: int) -> list[int]:
    return spend_remainder(offers, descend(offers, budget), budget)


def allocate_coarse(offers: Sequence[Offer], budget: int) -> list[int]:
    """For steps as large as a bit of the embedding. The step that meets the budget may overshoot it by far,
    so its matrix is also tried where it stood before, with the others making up for that."""
    rungs = descend(offers, budget)
    candidates = [spend_remainder(offers, rungs, budget)]
    if stepped := [index for index, rung in enumerate(rungs) if rung]:
        last = max(stepped, key=lambda index: float(offers[index].priorities[rungs[index] - 1]))
        priorities = offers[last].priorities
        before = int((priorities < priorities[rungs[last] - 1]).sum())
        held = [*offers[:last], offers[last][: before + 1], *offers[last + 1 :]]
        if sum(int(offer.ladder.sizes[-1]) for offer in held) <= budget:
            candidates.append(allocate(held, budget))
    return min(candidates, key=lambda own: total_cost(offers, own))


def total_cost(offers: Sequence[Offer], rungs: Sequence[int]) -> float:
    return sum(float(offer.costs[rung]) for offer, rung in zip(offers, rungs, strict=True))
