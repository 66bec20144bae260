"""Whether an MLP's channels are independent, so that it still runs when some are taken out."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_COMPARED = 3  # one channel in so many is kept


def channel_rows(kept: Tensor, channels: int, height: int) -> Tensor:
    """The rows that make the `kept` channels, in a matrix with one run of rows for each of gate and up."""
    return torch.cat([kept + start for start in range(0, height, channels)])


def _last_input(
    run: Callable[[], Any], layer: nn.Module, outputs: Mapping[str, Tensor], last: str, channels: int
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


def has_independent_channels(
    run: Callable[[], Any],
    layer: nn.Module,
    heights: Mapping[str, int],
    last: str,
    channels: int,
    tokens: int,
) -> bool:
    """Gives the first projections, named in `heights`, random outputs; and then only some channels' outputs.
    Those channels must reach `last` as they did before."""
    seeded = torch.Generator().manual_seed(0)
    whole = {name: torch.randn(tokens, height, generator=seeded) for name, height in heights.items()}
    kept = torch.randperm(channels, generator=seeded)[: -(-channels // _COMPARED)].sort().values
    part = {name: values[:, channel_rows(kept, channels, heights[name])] for name, values in whole.items()}
    try:
        expected, found = (_last_input(run, layer, given, last, channels) for given in (whole, part))
    except Exception:  # a model's code can raise anything where it counts on its config's width
        return False
    same = found.shape == (tokens, len(kept)) and torch.allclose(found, expected[:, kept], atol=1e-5)
    return same and bool(found.any())
