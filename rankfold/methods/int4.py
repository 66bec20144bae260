"""4-bit groups, rounded with error feedback under the input metric, as in GPTQ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.products import linear
from rankfold.methods.sizes import INT4_GROUP
from rankfold.methods.whitening import Damping, Metric

_TOP = 15
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)
# Errors reach the rest of a block at once, and the columns beyond it in one product.
_BLOCKS = (1024, 128, 16)


@dataclass(frozen=True)
class Int4:
    codes: Tensor  # uint8 [m, n]
    scales: Tensor  # [m, groups]
    zeros: Tensor  # uint8 [m, groups]

    def dense(self) -> Tensor:
        group = torch.arange(self.codes.shape[1], device=self.codes.device) // INT4_GROUP
        return (self.codes.double() - self.zeros[:, group]) * self.scales[:, group]


def _grids(W: Tensor, importance: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: the clipping with the least weighted rounding error."""
    padding = (0, -W.shape[1] % INT4_GROUP)
    groups = torch.nn.functional.pad(W, padding).unflatten(1, (-1, INT4_GROUP))
    weights = torch.nn.functional.pad(importance, padding).view(-1, INT4_GROUP)
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    trials = []
    for clip in _CLIPS:
        scales = (clip * (high - low) / _TOP).clamp_min(max(smallest, 1e-30)).to(dtype).float()
        zeros = ((_TOP - (high + low) / scales) / 2).round().clamp(0, _TOP)
        rounded = (groups / scales).round_().clamp_(-zeros, _TOP - zeros).mul_(scales)
        trials.append(
            torch.stack([rounded.sub_(groups).square_().mul_(weights).sum(2), scales[..., 0], zeros[..., 0]])
        )
    errors, scales, zeros = torch.stack(trials, dim=1)
    best = errors.argmin(0, keepdim=True)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def round_int4(W: Tensor, gram: Tensor, damping: Damping, dtype: torch.dtype) -> Int4:
    """Rounds W's columns one by one, strongest input first, each toward what offsets the errors so far.

    Under R = LLᵀ the loss is ‖(W − Q)L‖². Column j of (W − Q)L involves only the columns from j on, so going
    from the last to the first, column j aims at w_j + Σ_{k>j} (w_k − q_k) L_kj / L_jj. No inverse is needed.
    """
    W = W.float()
    scales, zeros = _grids(W, (gram.diagonal() + damping.ridge(gram.diagonal())).float(), dtype)
    order = gram.diagonal().argsort(stable=True)
    L = Metric.of(lambda: gram[order[:, None], order], damping).L
    assert L is not None
    feedback = L.div_(L.diagonal().clone()).float()
    del L
    groups = (order // INT4_GROUP).tolist()
    steps, lowest, highest = scales.T.contiguous(), -zeros.T.contiguous(), _TOP - zeros.T.contiguous()
    errors = W.T[order]  # a column of W until it is rounded, then its error
    aims = errors.clone()  # and here, then, its code less the zero point

    def sweep(start: int, stop: int, blocks: tuple[int, ...]) -> None:
        size = blocks[0] if blocks else 1
        for first in reversed(range(start, stop, size)):
            last = min(first + size, stop)
            if blocks:
                sweep(first, last, blocks[1:])
                if first > start:
                    aims[start:first] += linear(feedback[first:last, start:first].T, errors[first:last].T)
                continue
            group = groups[first]
            code = aims[first].div_(steps[group]).round_().clamp_(lowest[group], highest[group])
            aims[start:first].addr_(
                feedback[first, start:first], errors[first].addcmul_(code, steps[group], value=-1)
            )

    sweep(0, len(order), _BLOCKS)
    codes = (aims - lowest[order // INT4_GROUP])[order.argsort()].T
    return Int4(codes.to(torch.uint8).contiguous(), scales.to(dtype), zeros.to(torch.uint8))


def round_factors(
    target: Tensor, right: Tensor, gram: Tensor, damping: Damping, dtype: torch.dtype, seed: int
) -> tuple[Int4, Int4]:
    """The left and right factors of a truncated `target` in int4, given its right factor with Σ^½.

    A random rotation evens out the latent channels. The left factor is refitted to the rounded right one.
    """
    rank = len(right)
    noise = torch.randn(rank, rank, dtype=right.dtype, generator=torch.Generator().manual_seed(seed))
    right = torch.linalg.qr(noise.to(right.device)).Q @ right
    right = right * (0.5 / right.norm(dim=1).max().clamp_min(1e-30))  # keeps a float16 latent in range
    rounded_right = round_int4(right, gram, damping, dtype)
    rounded = rounded_right.dense()
    moment = rounded @ gram + rounded * damping.ridge(gram.diagonal())  # E[z xᵀ] for the latent z
    latent_gram = moment @ rounded.T
    latent = Metric.of(latent_gram.clone, Damping(1e-8))
    left = latent.unwhiten(latent.whiten_gradient(target @ moment.T))
    return round_int4(left, latent_gram, damping, dtype), rounded_right
