"""What every stage of a running job is given."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankfold.cluster.embedding import embed
from rankfold.cluster.engine import Engine
from rankfold.cluster.pool import Step
from rankfold.coordinator.keys import Keys
from rankfold.data.sequences import Sequences
from rankfold.data.windows import Windows
from rankfold.models.structure import Group
from rankfold.planning.plan import Plan
from rankfold.storage.store import Store
from rankfold.workers.choice import Choice
from rankfold.workers.task import LayerTask, slice_key


@dataclass(frozen=True)
class Context:
    plan: Plan
    store: Store
    engine: Engine
    windows: Windows
    keys: Keys

    def task(
        self, index: int, choices: Mapping[str, Choice] | None = None, staging: Path | None = None
    ) -> LayerTask:
        """`choices` is the allocation, by full name."""
        plan, groups, prefix = self.plan, self.plan.targets[index], self.plan.checkpoint.prefix(index)
        names = [member.name for group in groups for member in group.members]
        return LayerTask(
            checkpoint=plan.checkpoint.id,
            index=index,
            layout=plan.structure.layouts[index],
            groups=groups,
            recipe=plan.recipe,
            encoding=plan.encoding,
            dtype=plan.dtype,
            seed=plan.job.calibration.seed,
            samples=len(self.windows.calibration),
            tokens=self.windows.calibration.used_tokens,
            statistics_keys={group.name: self.keys.statistics(index, group) for group in groups},
            spectrum_key=self.keys.spectrum(index),
            basis_key=self.keys.basis(index),
            costs_key=self.keys.costs(index),
            choices={name: choices[prefix + name] for name in names} if choices else {},
            staging=staging,
        )

    def has_slices(self, key: str, index: int, group: Group) -> bool:
        """True for a group that is no bank."""
        slices = self.plan.structure.layouts[index].mixture_of(group).slices if group.experts else []
        return all(self.store.has(slice_key(key, group, experts)) for experts in slices)

    def missing(self, keys: Mapping[int, str]) -> list[int]:
        return [index for index, key in keys.items() if not self.store.has(key)]

    def begin(self, with_guard: bool = False) -> int:
        """Starts a pass over the calibration windows; see `Engine.begin`."""
        dtype = self.engine.compute_dtype(self.plan.dtype, gradients=True)
        sequences = Sequences.join(
            [self.windows.calibration, self.windows.guard[: None if with_guard else 0]]
        )
        self.engine.use_model(self.plan.checkpoint, dtype)
        stride = self.engine.begin(self.plan.workload(dtype), sequences)
        embed(self.engine, self.plan.checkpoint, sequences)
        return stride

    def walk(self, indices: Sequence[int]) -> Iterator[int]:
        """Yields each layer's index when all workers are about to have its weights."""
        parts = [self.plan.checkpoint.layer(index) for index in indices]
        return (indices[place] for place in self.engine.feeder.walk(parts))

    def spread(
        self, stage: str, step: Step, tasks: dict[int, tuple[Any, ...]], label: str | None = None
    ) -> None:
        """A stage whose layers are independent, so that each worker takes whole ones."""
        with self.engine.stage(stage, len(tasks), label) as advance:
            self.engine.feeder.open(checkpoint := self.plan.checkpoint)
            for index in self.engine.feeder.spread(step, tasks, checkpoint.layer):
                advance(f"layer {index}")
