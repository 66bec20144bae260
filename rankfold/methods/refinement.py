"""Adam on a matrix's two factors, in the coordinates that its metrics whiten."""

import torch
from torch import Tensor

from rankfold.methods.metric import Metric

_WARM_UP = 4


def rate_at(step: int, steps: int, peak: float) -> float:
    """Rises over the warm-up, then falls linearly to zero."""
    return peak * min((step + 1) / _WARM_UP, (steps - step) / max(steps - _WARM_UP, 1))


class WhitenedFactor:
    """One factor, [rank, width], moved by increments that are whitened and scaled by √(σ_r / width)."""

    def __init__(
        self, start: Tensor, metric: Metric, last_sigma: float, diagonal: Tensor | None = None
    ) -> None:
        """`diagonal` stands in for a metric of which no more is known."""
        self.start = start.float()
        self.metric = metric.in_float32()
        self.channels = 1.0 if diagonal is None else diagonal.rsqrt().float()
        self.scale = (last_sigma / start.shape[1]) ** 0.5
        self.increment = torch.zeros_like(self.start, memory_format=torch.contiguous_format)
        self.optimizer = torch.optim.Adam([self.increment], betas=(0.9, 0.95), eps=1e-20, fused=True)

    def step(self, gradient: Tensor, rate: float) -> Tensor:
        """The factor after one step on `gradient`, which is taken at the factor itself."""
        self.increment.grad = self.metric.whiten_gradient(gradient.float() * self.channels).contiguous()
        self.optimizer.param_groups[0]["lr"] = rate * self.scale
        self.optimizer.step()
        return self.start + self.metric.unwhiten(self.increment) * self.channels
