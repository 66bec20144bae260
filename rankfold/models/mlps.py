"""Whether an MLP's channels are independent, so that it still runs when some are taken out."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_COMPARED = 3  # one channel in so many is kept


def channel_rows(kept: Tensor, channels: int, height: int, interleaved: bool = False) -> Tensor:
    """The rows that make the `kept` channels, where gate and up each have a run of rows, or take turns."""
    if interleaved:
        return (kept[..., None] * (height // channels) + torch.arange(height // channels)).flatten(-2)
    return torch.cat([kept + start for start in range(0, height, channels)], -1)


def last_input(
    run: Callable[[], Any], layer: nn.Module, last: str, channels: int, outputs: Mapping[str, Tensor]
) -> Tensor:
    """What `last` reads when the first projections give `outputs`."""
    seen = []

    def give(values: Tensor, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return values.view(*output.shape[:-1], -1).clone()

    def note(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        seen.append(args[0].flatten(0, -2))
        return args[0].new_zeros(*args[0].shape[:-1], channels)

    with ExitStack() as hooks, torch.no_grad():
        for name, values in outputs.items():
            hooks.enter_context(layer.get_submodule(name).register_forward_hook(partial(give, values)))
        hooks.enter_context(layer.get_submodule(last).register_forward_pre_hook(note))
        run()
    return seen[0]


def are_independent(
    activate: Callable[[Mapping[str, Tensor]], Tensor],
    heights: Mapping[str, int],
    channels: int,
    tokens: int,
    interleaved: bool = False,
) -> bool:
    """Gives `activate` random outputs of the first projections, named in `heights`; and then only some
    channels' outputs. Those channels must come out as they did before."""
    seeded = torch.Generator().manual_seed(0)
    whole = {name: torch.randn(tokens, height, generator=seeded) for name, height in heights.items()}
    kept = torch.randperm(channels, generator=seeded)[: -(-channels // _COMPARED)].sort().values
    part = {name: y[:, channel_rows(kept, channels, heights[name], interleaved)] for name, y in whole.items()}
    try:
        expected, found = activate(whole), activate(part)
    except Exception:  # a model's code can raise anything where it counts on its config's width
        return False
    same = found.shape == (tokens, len(kept)) and torch.allclose(found, expected[:, kept], atol=1e-5)
    return same and bool(found.any())
