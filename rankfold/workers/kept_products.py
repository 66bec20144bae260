"""Spares the backward sweep some of its recomputing.

A projection from a wider space back to the hidden state's, such as an MLP's last one, costs the most for the
bytes of its output. The forward sweep offers that output to the cache, which holds it while it has room.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from rankfold.methods.products import linear
from rankfold.workers.activations import Activations


def is_worth_keeping(m: int, n: int, width: int) -> bool:
    return m <= width < n


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return linear(g, ctx.saved_tensors[0].T), None, None


@contextmanager
def _replacing(layer: nn.Module, width: int, forward: Callable[..., Tensor]) -> Iterator[None]:
    modules = [
        module
        for module in layer.modules()
        if type(module) is nn.Linear and is_worth_keeping(module.out_features, module.in_features, width)
    ]
    for module in modules:
        module.forward = partial(forward, module)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for module in modules:
            del module.forward


@contextmanager
def offering(cache: Activations, key: Hashable, layer: nn.Module, width: int) -> Iterator[None]:
    """Around one run of `layer`, on the input that `key` names."""
    outputs = []

    def forward(module: nn.Linear, x: Tensor) -> Tensor:
        y = nn.Linear.forward(module, x)
        outputs.append((y, y._version))
        return y

    with _replacing(layer, width, forward):
        yield
    for number, (y, version) in enumerate(outputs):
        if y._version == version:  # some layers add to it in place
            cache.offer((key, number), y)


@contextmanager
def reusing(cache: Activations, key: Hashable, layer: nn.Module, width: int) -> Iterator[None]:
    """Around the same run again, with autograd."""
    numbers = count()

    def forward(module: nn.Linear, x: Tensor) -> Tensor:
        own = key, next(numbers)
        y = cache.pop(own) if own in cache else None
        if y is None or module.weight.requires_grad:
            return nn.Linear.forward(module, x)
        return _Known.apply(x, module.weight, y)

    with _replacing(layer, width, forward):
        yield
