"""What the latent cache keeps of a key or a value, and how the key or value comes back from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .rankfold_forms import Form, LowRank, Pivot, Tucker
from .rankfold_matrices import own_heads

_POSITION_DIGITS = 3


class Latent:
    """The output of a projection's first matrix: z = Dᵀx in section 4.2.1 of the IO-SVD paper."""

    def __init__(self, form: Form) -> None:
        self.form, self.width = form, form.first().rows

    def encode(self, x: Tensor) -> Tensor:
        return self.form.latent(x)

    def expand(self, z: Tensor) -> Tensor:
        return self.form.biased(self.form.expand(z))

    def expand_by_head(self, z: Tensor) -> Tensor:
        """[..., heads, width] to [..., outputs]."""
        return self.form.biased(self.form.expand_by_head(z))


class CoreLatent(Latent):
    """The output of a Tucker core. With few KV heads it is narrower than the core's input."""

    form: Tucker

    def __init__(self, form: Tucker) -> None:
        self.form, self.width = form, form.core.rows

    def encode(self, x: Tensor) -> Tensor:
        return self.form.core(self.form.latent(x))

    def expand(self, z: Tensor) -> Tensor:
        return self.form.biased(self.form.widen(z))

    def expand_by_head(self, z: Tensor) -> Tensor:
        return self.expand(own_heads(z))


def position_columns(width: int) -> int:
    """How many columns follow a key's latent. A wide latent stays aligned for a GPU's matmul."""
    return 8 if width >= 64 and width % 8 == 0 else _POSITION_DIGITS


def with_positions(z: Tensor, positions: Tensor | None) -> Tensor:
    """Appends each token's position, in digits of base 256 so that every float type holds them exactly.

    The position then follows its key through padding, beams, windows and cropping, in any cache class.
    """
    columns = position_columns(z.shape[-1])
    if positions is None:
        return pad(z, (0, columns))
    digits = torch.stack([positions & 255, positions >> 8 & 255, positions >> 16], -1).to(z)
    return torch.cat([z, pad(digits, (0, columns - _POSITION_DIGITS)).expand(len(z), -1, -1)], -1)


def positions_of(stored: Tensor, width: int) -> Tensor:
    low, middle, high = stored[..., width : width + _POSITION_DIGITS].long().unbind(-1)
    return low + (middle << 8) + (high << 16)


@dataclass(frozen=True)
class Choice:
    """A layer's latents. None stands for the ordinary cache."""

    key: Latent | None
    value: Latent | None
    joint: bool = False  # both expand the same latent, which is kept once, as the value's


def _offers(projection: nn.Module) -> list[Latent]:
    if isinstance(projection, Tucker):
        return [Latent(projection), CoreLatent(projection)]
    return [Latent(projection)] if isinstance(projection, (LowRank, Pivot)) else []


def choose_latents(k_proj: Any, v_proj: Any, mode: str) -> Choice:
    """The choice with the fewest values per token. A tie goes to the ordinary cache."""

    def size(choice: Choice) -> int:
        values = choice.value.width if choice.value else v_proj.out_features
        if choice.key is None:
            return k_proj.out_features + values
        width = 0 if choice.joint else choice.key.width
        return width + position_columns(width) + values

    keys = _offers(k_proj) if mode == "kv" else []
    choices = [Choice(key, value) for key in (None, *keys) for value in (None, *_offers(v_proj))]
    if keys and _offers(v_proj) and k_proj.first() is v_proj.first():
        choices.append(Choice(Latent(k_proj), Latent(v_proj), joint=True))
    return min(choices, key=size)


@dataclass(frozen=True)
class Rotation:
    """A model's rotary embedding, by its own code."""

    angles: nn.Module
    args: tuple[Any, ...]  # of `angles`, after the positions
    kwargs: dict[str, Any]
    rotate: Callable[..., tuple[Tensor, Tensor]]  # (q, k, cos, sin) to the rotated q and k
    partial: bool  # `rotate` must be given only the channels that turn

    def __call__(self, keys: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (
            part.to(keys.device) for part in self.angles(keys[:, :0], positions, *self.args, **self.kwargs)
        )
        turning = keys[..., : cos.shape[-1]] if self.partial else keys
        turned = self.rotate(turning[:, :0], turning, cos, sin)[1]
        return torch.cat([turned, keys[..., cos.shape[-1] :]], -1) if self.partial else turned


NORM_STAGES = ("projected", "split", "transposed", "rotated")


@dataclass(frozen=True)
class KeyRecipe:
    """What an attention does to its keys: [batch, tokens, outputs] to [batch, heads, tokens, width]."""

    heads: int
    norm: nn.Module | None
    norm_stage: str
    rotation: Rotation | None

    def _normed(self, keys: Tensor, stage: str) -> Tensor:
        return self.norm(keys) if self.norm is not None and stage == self.norm_stage else keys

    def __call__(self, keys: Tensor, positions: Tensor) -> Tensor:
        keys = self._normed(keys, "projected")
        keys = self._normed(keys.unflatten(-1, (self.heads, -1)), "split")
        keys = self._normed(keys.transpose(1, 2), "transposed")
        return self._normed(keys if self.rotation is None else self.rotation(keys, positions), "rotated")
