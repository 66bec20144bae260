"""Sends a model's float32 CPU projections to `methods.products.linear`, with their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rankfold.methods.products import linear, outer_sum, uses_onednn


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        for_x = linear(g, weight.T) if ctx.needs_input_grad[0] else None
        return for_x, None if x is None else outer_sum(g.flatten(0, -2), x.flatten(0, -2)), None


class FastLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs and func is torch.nn.functional.linear and uses_onednn(args[0], args[1]):
            return _Linear.apply(args[0], args[1], args[2] if len(args) > 2 else None)
        if not kwargs and func is torch.addmm and args[0].ndim == 1 and uses_onednn(args[1], args[2]):
            return _Linear.apply(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))
