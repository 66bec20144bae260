"""What every stage of a running job is given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rankfold.cluster.engine import Engine
from rankfold.coordinator.keys import Keys
from rankfold.data.sequences import Sequences
from rankfold.data.windows import Windows
from rankfold.planning.plan import Plan
from rankfold.storage.store import Store
from rankfold.workers.task import Choice, LayerTask


@dataclass(frozen=True)
class Context:
    plan: Plan
    store: Store
    engine: Engine
    windows: Windows
    keys: Keys

    def task(self, index: int, shares: Mapping[str, Choice] | None = None) -> LayerTask:
        """`shares` is the allocation, by full name."""
        plan, groups, prefix = self.plan, self.plan.targets[index], self.plan.checkpoint.prefix(index)
        names: Iterable[str] = (member.name for group in groups for member in group.members) if shares else ()
        return LayerTask(
            index=index,
            layout=plan.structure.layouts[index],
            groups=groups,
            recipe=plan.recipe,
            encoding=plan.encoding,
            dtype=plan.dtype,
            seed=plan.job.calibration.seed,
            samples=len(self.windows.calibration),
            statistics_keys={group.name: self.keys.statistics(index, group) for group in groups},
            spectrum_key=self.keys.spectrum(index),
            shares={name: (shares or {})[prefix + name] for name in names},
        )

    def missing(self, keys: Mapping[int, str]) -> list[int]:
        return [index for index, key in keys.items() if not self.store.has(key)]

    def begin(self, with_guard: bool = False) -> int:
        """Starts a pass over the calibration windows; see `Engine.begin`."""
        dtype = self.engine.compute_dtype(self.plan.dtype, gradients=True)
        sequences = Sequences.join(
            [self.windows.calibration, self.windows.guard[: None if with_guard else 0]]
        )
        return self.engine.begin(self.plan.workload(dtype), dtype, sequences)
