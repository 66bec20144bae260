"""How many channels each MLP keeps, under the multiplier that the whole budget sets.

A channel is one input of the MLP's last matrix, with the rows of its first ones that make that input. At a
multiplier λ every choice minimises cost + λ · bytes, and an MLP's count of channels is chosen together with
its matrices' rungs at that count. Bisection finds the lowest λ that meets the budget.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_COUNTS = 48


@dataclass(frozen=True)
class Menu:
    """Of an MLP, or with a single count of any one matrix."""

    dropped: Tensor  # [counts], the cost of the channels that each count drops
    sizes: tuple[Tensor, ...]  # [counts, rungs] for each matrix
    costs: tuple[Tensor, ...]


def channel_counts(channels: int, floor: float) -> list[int]:
    """Falling from all of them, in multiples that suit matmuls, to `floor` of them."""
    unit = 64 if channels >= 512 else 8
    step = unit * 2 ** max(0, math.ceil(math.log2(channels / unit / _MOST_COUNTS)))
    return [channels, *reversed(range(max(1, math.ceil(floor * channels / step)) * step, channels, step))]


def kept_channels(costs: Tensor, count: int) -> Tensor:
    """A mask of the costliest ones."""
    return costs.argsort(descending=True, stable=True).argsort() < count


def _stacked(menus: Sequence[Menu]) -> Menu:
    return Menu(
        torch.stack([menu.dropped for menu in menus]),
        tuple(torch.stack(own).double() for own in zip(*(menu.sizes for menu in menus), strict=True)),
        tuple(map(torch.stack, zip(*(menu.costs for menu in menus), strict=True))),
    )


def _choose(stack: Menu, multiplier: float) -> tuple[Tensor, float]:
    """Each menu's place among its counts, and the bytes that they all take."""
    values, taken = stack.dropped, torch.zeros_like(stack.dropped)
    for sizes, costs in zip(stack.sizes, stack.costs, strict=True):
        least, rungs = costs.add(sizes, alpha=multiplier).min(-1, keepdim=True)
        values, taken = values + least[..., 0], taken + sizes.gather(-1, rungs)[..., 0]
    places = values.argmin(-1, keepdim=True)
    return places[:, 0], float(taken.gather(-1, places).sum())


def choose_counts(menus: Sequence[Menu], budget: int) -> list[int]:
    """Each menu's place among its counts."""
    if sum(int(sizes[0].max()) for menu in menus for sizes in menu.sizes) <= budget:
        return [0] * len(menus)
    alike = defaultdict(list)
    for index, menu in enumerate(menus):
        alike[tuple(sizes.shape for sizes in menu.sizes)].append(index)
    stacks = [_stacked([menus[index] for index in indices]) for indices in alike.values()]
    low, high = -40.0, 20.0  # powers of ten
    for _ in range(24):
        middle = (low + high) / 2
        fits = sum(_choose(stack, 10**middle)[1] for stack in stacks) <= budget
        low, high = (low, middle) if fits else (middle, high)
    places: dict[int, int] = {}
    for indices, stack in zip(alike.values(), stacks, strict=True):
        places |= zip(indices, _choose(stack, 10**high)[0].tolist(), strict=True)
    return [places[index] for index in range(len(menus))]
