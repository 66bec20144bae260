"""Sends a model's float32 CPU projections and attention to faster kernels, with their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from rankfold.methods.products import linear, outer_sum, uses_onednn

# Torch's CPU attention takes keys in blocks of 512, so on short sequences a causal mask saves it nothing.
_STRIP_QUERIES, _STRIP_LENGTHS = 128, range(256, 769)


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


def _is_short_and_causal(args: Any, kwargs: dict[str, Any]) -> bool:
    plain = len(args) == 3 and kwargs.get("is_causal") and kwargs.get("attn_mask") is None
    return bool(plain) and args[0].is_cpu and args[0].ndim == 4 and args[0].shape[2] in _STRIP_LENGTHS


def _attention_in_strips(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
    """Each strip of queries meets only the keys up to its last one."""
    mask, strips, stop = q.new_full((q.shape[2], k.shape[2]), -torch.inf).triu_(1), [], 0
    for queries in q.split(_STRIP_QUERIES, 2):
        start, stop = stop, stop + queries.shape[2]
        own: dict[str, Any] = settings | {"is_causal": False, "attn_mask": mask[start:stop, :stop]}
        strips.append(scaled_dot_product_attention(queries, k[:, :, :stop], v[:, :, :stop], **own))
    # Models want the heads of a token side by side.
    return torch.cat([strip.transpose(1, 2) for strip in strips], 1).transpose(1, 2)


class FastLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs and func is torch.nn.functional.linear and uses_onednn(args[0], args[1]):
            return _Linear.apply(args[0], args[1], args[2] if len(args) > 2 else None)
        if not kwargs and func is torch.addmm and args[0].ndim == 1 and uses_onednn(args[1], args[2]):
            return _Linear.apply(args[1], args[2].T, args[0])
        if kwargs and func is scaled_dot_product_attention and _is_short_and_causal(args, kwargs):
            return _attention_in_strips(*args, **kwargs)
        return func(*args, **(kwargs or {}))
