"""A kept output stands in for its product, and changes no gradient."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rankfold.workers.activations import Activations
from rankfold.workers.kept_products import offering, reusing

WIDTH, CHANNELS, TOKENS = 8, 24, 5


class Layer(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.up, self.down, self.in_place = nn.Linear(WIDTH, CHANNELS), nn.Linear(CHANNELS, WIDTH), in_place

    def forward(self, x):
        for _ in range(2):
            y = self.down(self.up(x).tanh())
            x = y.add_(x) if self.in_place else y + x
        return x


@pytest.mark.parametrize(
    ("room", "in_place", "trained", "spared"),
    [(10_000, False, False, 2), (200, False, False, 1), (10_000, True, False, 0), (10_000, False, True, 0)],
)
def test_the_second_run_is_the_plain_one(room, in_place, trained, spared):
    torch.manual_seed(0)
    layer, x = Layer(in_place).requires_grad_(False), torch.randn(TOKENS, WIDTH)
    cache = Activations(torch.device("cpu"), 0, room, None)
    with torch.no_grad(), offering(cache, "input", layer, WIDTH):
        layer(x)

    wanted = [x.requires_grad_(), *([layer.down.weight.requires_grad_()] if trained else [])]
    with FlopCounterMode(display=False) as counter, reusing(cache, "input", layer, WIDTH):
        second = layer(x)
    assert counter.get_total_flops() == (4 - spared) * 2 * TOKENS * WIDTH * CHANNELS
    assert ("input", 0) not in cache
    found, plain = ([y, *torch.autograd.grad(y.sum(), wanted)] for y in (second, layer(x)))
    torch.testing.assert_close(found, plain)
