"""What the coordinator tells a worker about one layer."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods.sizes import Encoding
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Group, Layout, Projection
from rankfold.storage.hashing import artifact_key
from rankfold.workers.choice import Choice
from rankfold.workers.encoding import Encoder
from rankfold.workers.finite import require_finite_weights
from rankfold.workers.statistics import Statistics, solve_dtype
from rankfold.workers.worker import Worker


def slice_key(key: str, bank: Group, experts: slice) -> str:
    """Where a slice of a bank has what `key` names."""
    return artifact_key(
        key.partition("/")[0], whole=key, bank=bank.name, experts=[experts.start, experts.stop]
    )


@dataclass(frozen=True)
class LayerTask:
    checkpoint: str  # its id
    index: int
    layout: Layout
    groups: tuple[Group, ...]  # with the targeted members alone
    recipe: Recipe
    encoding: Encoding
    dtype: torch.dtype
    seed: int
    samples: int  # the sequences beyond these only judge refinement
    tokens: int  # in those samples
    statistics_keys: dict[str, str]
    spectrum_key: str
    basis_key: str
    costs_key: str
    choices: dict[str, Choice] = field(default_factory=dict)
    staging: Path | None = None  # where the output is being put together, if this stage finishes the layer
    experts: slice = field(default_factory=lambda: slice(None))  # set by `part`

    def part(self, bank: Group, experts: slice) -> "LayerTask":
        """The task for a slice of a bank. Its singular vectors are one artifact, under both keys."""
        vectors = slice_key(self.basis_key, bank, experts)
        return replace(
            self,
            experts=experts,
            statistics_keys={bank.name: slice_key(self.statistics_keys[bank.name], bank, experts)},
            spectrum_key=vectors,
            basis_key=vectors,
            choices={bank.name: self.choices[bank.name].of(experts)} if self.choices else {},
        )

    def parts(self, group: Group) -> list["LayerTask"]:
        if not group.experts:
            return [self]
        return [self.part(group, experts) for experts in self.layout.mixture_of(group).slices]

    def statistics(self, worker: Worker, group: Group) -> Statistics:
        return Statistics(worker, self.statistics_keys[group.name], self.recipe)

    def columns(self, group: Group, device: torch.device) -> Tensor | None:
        """The inputs that the group keeps; None for all."""
        columns = self.choices[group.members[0].name].columns
        return None if columns is None else columns.to(device)

    def encoder(self, worker: Worker, group: Group) -> Encoder:
        return Encoder(group, self.dtype, self.encoding, worker.device, self.choices)

    def matrix(self, member: Projection, weights: Weights) -> Tensor:
        """W as the source stores it, in the dtype of the solves."""
        W = member.weight(weights.tensors)[self.experts]
        require_finite_weights(self.index, {member.key: W})
        return W.to(solve_dtype(self.recipe))
