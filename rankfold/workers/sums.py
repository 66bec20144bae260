"""Named float32 sums over tokens, each made when it is first added to."""

import torch
from torch import Tensor

from rankfold.methods.products import add_gram, outer_sum, packed_size


class Sums(dict[str, Tensor]):
    def add(self, name: str, value: Tensor) -> None:
        if name in self:
            self[name] += value
        else:
            self[name] = value

    def add_gram(self, name: str, x: Tensor) -> None:
        if name not in self:
            self[name] = torch.zeros(packed_size(x.shape[1]), device=x.device)
        add_gram(self[name], x)

    def add_outer(self, name: str, a: Tensor, b: Tensor) -> None:
        self.add(name, outer_sum(a, b))

    def add_count(self, name: str, weights: Tensor) -> None:
        self.add(name, weights.sum(dtype=torch.float64).view(1))


def weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    """x scaled so that a product of two such tensors carries each token's weight once."""
    return x if weights is None else x * weights.sqrt().to(x.dtype)[:, None]
