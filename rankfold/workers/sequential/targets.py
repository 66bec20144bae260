"""From a group's reduced moments to what is fitted, and the metric that it is fitted under."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from rankfold.errors import RankfoldError
from rankfold.methods.correction import regress, ridged
from rankfold.methods.products import unpack_gram
from rankfold.methods.whitening import Damping, Metric
from rankfold.models.structure import Group, Projection
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.sequential.moments import is_anchored
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.statistics import input_damping
from rankfold.workers.sums import Sums
from rankfold.workers.worker import Worker

Fit = TypeVar("Fit")

_NORM_LIMIT = 10


class Targets:
    def __init__(self, worker: Worker, layer: Streams, group: Group, sums: Sums) -> None:
        self.worker, self.group, self.layer = worker, group, layer
        self.task, self.recipe = self.layer.task, self.layer.task.recipe
        self.what = f"{group.name} in layer {self.task.index}"
        self.sums = sums
        require_all([is_finite(sums.flat)], f"a moment of {self.what}")
        self.count = float(sums["weight"]) or 1.0
        self.statistics = self.task.statistics(worker, group)

    def _mean_gram(self, name: str) -> Tensor:
        return unpack_gram(self.sums[name], self.group.n).div_(self.count)

    def gram(self) -> Tensor:
        """R_s, or for the attention output its mix with the teacher's (FTC, appendix B.5)."""
        gram = self._mean_gram("R")
        return gram.lerp_(self._mean_gram("R_t"), self.recipe.anchor) if self._anchored else gram

    @property
    def _anchored(self) -> bool:
        return is_anchored(self.group, self.recipe)

    @cached_property
    def metric(self) -> Metric:
        return Metric.of(self.gram, input_damping(self.recipe))

    def _regress(self, name: str) -> Tensor:
        if self.recipe.correction_ridge is not None:
            metric = ridged(self._mean_gram("R"), self.recipe.correction_ridge)
        else:
            metric = (
                Metric.of(lambda: self._mean_gram("R"), input_damping(self.recipe))
                if self._anchored
                else self.metric
            )
        return regress(self.sums[name].double(), metric).mul_(self.recipe.correction_strength / self.count)

    @cached_property
    def input_map(self) -> Tensor | None:
        """T, where the group's targets are W·T."""
        if "shift" not in self.sums:
            return None
        return self._regress("shift") + torch.eye(
            self.group.n, dtype=torch.float64, device=self.worker.device
        )

    def source(self, member: Projection) -> Tensor:
        return member.weight(self.layer.source.tensors).double()

    def is_corrected(self, member: Projection) -> bool:
        return "shift" in self.sums or f"{member.name}.error" in self.sums

    def target(self, member: Projection) -> Tensor:
        """W*."""
        if self.input_map is not None:
            return self.source(member) @ self.input_map
        if self.is_corrected(member):
            return self._regress(f"{member.name}.error").add_(self.source(member))
        return self.source(member)

    def _metrics(self) -> Iterator[Metric]:
        metric = self.metric
        yield metric
        while metric.damping is not None and metric.damping < 0.99:
            metric = Metric.of(self.gram, Damping(metric.damping, self.recipe.damping == "channel").raised())
            yield metric

    def guarded(
        self, fit: Callable[[Metric], tuple[Fit, Tensor]], reference: Tensor, whiten: bool
    ) -> tuple[Fit, Metric, int]:
        """FTC's stability guard. While the norm that `fit` returns is not finite or over ten times the
        reference's, the damping rises tenfold; the identity comes last. Also returns the count of retries."""
        retries = 0
        for metrics in (self._metrics() if whiten else (), [Metric()]):
            for metric in metrics:
                result, norm = fit(metric)
                if norm <= _NORM_LIMIT * reference.norm():
                    return result, metric, retries
                retries += 1
        raise RankfoldError(f"{self.what} has no stable fit at any damping")
