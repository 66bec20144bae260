"""Checks for NaNs and infinities, each of which waits for the device only once."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rankfold.errors import InputError, RankfoldError
from rankfold.models.checkpoint import Tensors


def is_finite(tensor: Tensor) -> Tensor:
    """One pass and no copy: a NaN or an infinity reaches the extremes."""
    return torch.stack(torch.aminmax(tensor)).isfinite().all()


def _floats(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()}


def require_all(checks: Iterable[Tensor], what: str) -> None:
    """Takes results of `is_finite`."""
    if (checks := list(checks)) and not torch.stack(checks).all():
        raise RankfoldError(f"{what} holds a NaN or an infinity")


def require_finite(tensors: Tensors, what: str) -> None:
    require_all(map(is_finite, _floats(tensors).values()), what)


def require_finite_weights(index: int, tensors: Tensors) -> None:
    checks = {name: is_finite(tensor) for name, tensor in _floats(tensors).items()}
    if checks and not torch.stack(list(checks.values())).all():
        name = next(name for name, finite in checks.items() if not finite)
        raise InputError(f"model: layer {index} has a NaN or an infinity in {name}; fetch it again")
