"""Named float32 sums over tokens, in one flat buffer so that one collective reduces them all."""

from math import prod

import torch
from torch import Tensor

from rankfold.methods.products import add_gram, add_outer

# Declared once for each kind of sums. The plan's memory figures come from the same declarations.
Shapes = dict[str, tuple[int, ...]]


def sums_bytes(shapes: Shapes) -> int:
    return 4 * sum(map(prod, shapes.values()))


def stacked(shapes: Shapes, experts: slice) -> Shapes:
    return {name: (experts.stop - experts.start, *shape) for name, shape in shapes.items()}


class Sums(dict[str, Tensor]):
    """They start at zero, which is what a worker without sequences adds."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        sizes = [prod(shape) for shape in shapes.values()]
        self.flat = torch.zeros(sum(sizes), device=device)
        for (name, shape), part in zip(shapes.items(), self.flat.split(sizes), strict=True):
            self[name] = part.view(shape)

    def clone(self) -> "Sums":
        own = Sums({name: tuple(part.shape) for name, part in self.items()}, self.flat.device)
        own.flat.copy_(self.flat)
        return own

    def of(self, place: int) -> "Sums":
        """One expert's, of `stacked` sums."""
        own = Sums.__new__(Sums)
        own.update({name: stack[place] for name, stack in self.items()})
        return own

    def add(self, name: str, value: Tensor | int) -> None:
        self[name].add_(value)

    def add_gram(self, name: str, x: Tensor) -> None:
        add_gram(self[name], x)

    def add_outer(self, name: str, a: Tensor, b: Tensor) -> None:
        add_outer(self[name], a, b)


def weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    """x scaled so that a product of two such tensors carries each token's weight once."""
    return x if weights is None else x * weights.sqrt().to(x.dtype)[:, None]
