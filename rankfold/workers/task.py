"""What the coordinator tells a worker about one layer."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods.sizes import Encoding
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Group, Layout, Projection
from rankfold.workers.encoding import Encoder, Fitted
from rankfold.workers.statistics import Statistics
from rankfold.workers.worker import Worker, is_finite


@dataclass(frozen=True)
class Choice:
    """What the allocation gave one matrix."""

    rank: int | None  # None leaves it dense
    size: int


@dataclass(frozen=True)
class LayerTask:
    index: int
    layout: Layout
    groups: tuple[Group, ...]  # with the targeted members alone
    recipe: Recipe
    encoding: Encoding
    dtype: torch.dtype
    seed: int
    samples: int  # the sequences beyond these only judge refinement
    statistics_keys: dict[str, str]
    spectrum_key: str
    shares: dict[str, Choice] = field(default_factory=dict)

    def statistics(self, worker: Worker, group: Group) -> Statistics:
        return Statistics(worker, self.statistics_keys[group.name], self.recipe)

    def encoder(self, group: Group) -> Encoder:
        return Encoder(group, self.dtype, self.encoding)

    def matrix(self, worker: Worker, member: Projection, weights: Weights) -> Tensor:
        """W as the source stores it, in float64."""
        W = member.weight(weights.tensors).to(worker.device)
        worker.require_finite_weights(self.index, {f"{member.name}.weight": W})
        return W.double()

    def publish(self, worker: Worker, key: str, fitted: Fitted) -> None:
        tensors = [t for t in fitted.weights.tensors.values() if t.is_floating_point() and t.numel()]
        worker.require_finite([is_finite(tensor) for tensor in tensors], f"the fit of layer {self.index}")
        worker.publish(key, fitted.artifact())
