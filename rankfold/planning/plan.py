"""Everything about a job that follows from its settings and the model's shapes. Bad jobs end here."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from rankfold.config.job import Job
from rankfold.config.units import show_bytes
from rankfold.data.windows import guard_count, window_length
from rankfold.errors import InputError
from rankfold.methods.allocation import Ladder, matmul_multiple
from rankfold.methods.sizes import INDEX_BYTES, Encoding
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.self_check import check_streaming
from rankfold.models.structure import Group, Mlp, Projection, find_structure
from rankfold.models.tables import Table
from rankfold.models.writing import describing_files
from rankfold.planning.cache_budget import cache_budget
from rankfold.planning.memory import Workload
from rankfold.planning.quantised_source import check_smaller
from rankfold.planning.stock import check_stock, untie
from rankfold.planning.targets import select_targets
from rankfold.workers.sequential.solve_tucker import tucker_shapes

# Bounds on the JSON in a checkpoint's headers, index, config, manifest and report.
_TEXT_PER_TENSOR, _TEXT_PER_TARGET, _TEXT_PER_JOB = 320, 2300, 24_000


@dataclass(frozen=True)
class Budget:
    output: str
    keep: float
    size: int  # of the targets
    limit: int | None = None  # of the whole folder, where the job gives `size`


class Plan:
    def __init__(self, job: Job, fetch: bool = True, commit: str | None = None) -> None:
        """Without `fetch`, no weights are downloaded. `commit` is an earlier plan's, and pins `revision`."""
        self.job, self.recipe = job, job.recipe
        self.checkpoint = Checkpoint(job.model, job.trust_remote_code, fetch, commit or job.revision)
        if self.checkpoint.blueprint.forms:
            raise InputError(f"model: {job.model} is compressed already; start from the original model")
        check_streaming(self.checkpoint.blueprint, export=True)
        self.structure = find_structure(self.checkpoint.blueprint)
        self.targets, tables = select_targets(job, self.structure, self.checkpoint)
        stored = sum(self.checkpoint.sizes.values())
        if job.is_stock:
            self.checkpoint, tables = untie(self.checkpoint, tables)
            check_stock(self.checkpoint, self.matrices, tables)
        # What untying adds counts among the targets, but not as the source's.
        self.copied_bytes = sum(self.checkpoint.sizes.values()) - stored
        self.length = window_length("calibration.length", job.calibration.length, self.structure)
        self.guard_windows = guard_count(job)

        dtypes = {self.checkpoint.dtypes[f"{name}.weight"] for name in self.matrices}
        if len(dtypes) > 1:
            raise InputError("model: the targets are stored in several dtypes; save the model in one")
        (self.dtype,) = dtypes
        rounding = "source" if job.precision == "remap" else job.precision
        self.encoding = Encoding(self.dtype.itemsize, rounding, self.recipe.form == "pivot", job.is_stock)
        # A model has one dtype for its scales.
        self.tables = [
            table for table in tables if self.checkpoint.dtypes[f"{table.name}.weight"] == self.dtype
        ]
        self.shapes = {name: (member.m, member.n) for name, member in self.matrices.items()}
        self.shapes |= {table.name: (table.rows, table.columns) for table in self.tables}
        self.target_bytes = sum(m * n for m, n in self.shapes.values()) * self.dtype.itemsize
        self.carried_bytes = sum(header.nbytes for header in self.checkpoint.carried.values())
        self.model_bytes = sum(self.checkpoint.sizes.values()) + self.carried_bytes
        self.budgets = list(self._budgets())
        self._check_reachable()
        self.cache = None
        if job.kv_keep:
            self.cache = cache_budget(job.kv_keep, self.structure, self.checkpoint.layer_path, self.ladders())

    @cached_property
    def matrices(self) -> dict[str, Projection]:
        """Every target in the layers, by its full name."""
        return {
            self.checkpoint.prefix(index) + member.name: member
            for index, groups in enumerate(self.targets)
            for group in groups
            for member in group.members
        }

    @cached_property
    def mlps(self) -> dict[str, tuple[str, Mlp]]:
        """Those that may lose channels, each with its layer's prefix, by the name of its last matrix."""
        layers = ((self.checkpoint.prefix(index), own) for index, own in enumerate(self.structure.layouts))
        return {
            prefix + mlp.last.name: (prefix, mlp)
            for prefix, layout in layers
            for mlp in layout.mlps
            if self.recipe.narrows and all(prefix + member.name in self.matrices for member in mlp.members)
        }

    @cached_property
    def joined(self) -> list[list[str]]:
        """The targets, in lists that take one choice. vLLM joins the projections that read one input."""
        if not self.job.is_stock:
            return [[name] for name in self.shapes]
        groups = ((self.checkpoint.prefix(i), group) for i, own in enumerate(self.targets) for group in own)
        tables = [[table.name] for table in self.tables]
        return [[prefix + member.name for member in group.members] for prefix, group in groups] + tables

    @property
    def needs_spectra(self) -> bool:
        return self.recipe.needs_spectra and not self.job.is_stock

    def table_encoding(self, table: Table) -> Encoding:
        return replace(self.encoding, symmetric=self.job.is_stock and table.embedding is not None)

    def table_slices(self, table: Table) -> list[range]:
        """Each no larger than the largest matrix, so that rounding it fits where rounding a layer does."""
        largest = max(
            member.m * member.n for layout in self.structure.layouts for member in layout.projections
        )
        height = max(1, largest // table.columns)
        return [range(start, min(start + height, table.rows)) for start in range(0, table.rows, height)]

    def untouched(self) -> dict[str, int]:
        """The bytes that are no target, by kind, the largest first."""
        checkpoint, sizes = self.checkpoint, Counter[str]()
        projections = {
            f"{checkpoint.prefix(index)}{member.name}.weight"
            for index, layout in enumerate(self.structure.layouts)
            for member in layout.projections
        }
        for name, size in checkpoint.sizes.items():
            if name.removesuffix(".weight") not in self.shapes:
                sizes["other projections" if name in projections else checkpoint.kind_of(name)] += size
        if self.carried_bytes:
            sizes["tensors that transformers does not load"] = self.carried_bytes
        return dict(sizes.most_common())

    @cached_property
    def other_bytes(self) -> int:
        """All of the output folder but the targets, rounded up."""
        blueprint, forms = self.checkpoint.blueprint, {} if self.job.is_stock else {"": {"form": "dense"}}
        companions = self.checkpoint.companions().values()
        files = sum(path.stat().st_size for path in companions) + sum(
            map(len, describing_files(blueprint, forms).values())
        )
        text = (
            _TEXT_PER_TENSOR * (len(self.checkpoint.sizes) + len(self.checkpoint.carried))
            + _TEXT_PER_TARGET * len(self.shapes)
            + _TEXT_PER_JOB
        )
        return self.model_bytes - self.target_bytes + files + text

    def _budgets(self) -> Iterator[Budget]:
        job = self.job
        if job.size is not None:
            for output, limit in zip(job.outputs, job.sizes, strict=True):
                size = min(limit - self.other_bytes, self.target_bytes)
                yield Budget(output, size / self.target_bytes, size, limit)
        elif job.keep is not None:
            keeps = job.keep if isinstance(job.keep, list) else [job.keep]
            for output, keep in zip(job.outputs, keeps, strict=True):
                yield Budget(output, keep, int(keep * self.target_bytes))

    def ladder(self, m: int, n: int, full: int = 0) -> Ladder:
        floor = 0 if self.recipe.allocation == "uniform" else self.recipe.rank_floor
        multiple = matmul_multiple(m, n) if self.recipe.round_ranks else 1
        return Ladder.of(m, n, self.encoding, floor, multiple, full)

    def ladders(self) -> dict[str, Ladder]:
        """Of every target, with all its channels."""
        by_shape = {shape: self.ladder(*shape) for shape in set(self.shapes.values())}
        ladders = {name: by_shape[shape] for name, shape in self.shapes.items()}
        for table in self.tables:  # it is looked up by rows, so it has no factors
            ladder = Ladder.of(table.rows, table.columns, self.table_encoding(table))
            whole = ladder.ranks == min(table.rows, table.columns)
            ladders[table.name] = ladder[whole & (ladder.bits > 0) if self.copied_bytes else whole]
        return ladders

    @cached_property
    def untruncated_bytes(self) -> int:
        return sum(self.encoding.largest(m, n) for m, n in self.shapes.values())

    def workload(self, dtype: torch.dtype) -> Workload:
        return Workload(
            self.checkpoint,
            self.structure,
            self.length,
            dtype.itemsize,
            self.recipe,
            self.targets,
            self.job.precision,
            self.job.refine,
            self.job.calibration.samples,
            min(1, max(map(self.truncation_bytes, self.budgets)) / self.untruncated_bytes),
        )

    def is_tucker(self, group: Group) -> bool:
        return self.recipe.qkv == "tucker" and group.heads is not None

    @cached_property
    def _remap_overhead(self) -> int:
        """The most that scales and indices can take."""
        return sum(member.m + member.n for member in self.matrices.values()) * (
            self.dtype.itemsize + INDEX_BYTES
        )

    def truncation_bytes(self, budget: Budget) -> int:
        """What the allocator may spend."""
        return self.remap_bytes(budget) if self.job.precision == "remap" else budget.size

    def remap_bytes(self, budget: Budget) -> int:
        """Remapping truncates less, and leaves the rest to int8."""
        wanted = int((self.recipe.remap_keep or (1 + budget.keep) / 2) * self.target_bytes)
        return max(budget.size, min(wanted, (budget.size - self._remap_overhead) * self.dtype.itemsize))

    def smallest(self) -> int:
        """The fewest bytes that the targets can take."""
        size = sum(int(ladder.sizes[-1]) for ladder in self.ladders().values())
        if self.job.precision == "remap":
            return min(size, -(-size // self.dtype.itemsize) + self._remap_overhead)
        if self.recipe.allocation == "uniform":
            for group in {group for groups in self.targets for group in groups if self.is_tucker(group)}:
                size = max(size, math.ceil(self._least_tucker_share(group) * self.target_bytes))
        return size

    def _least_tucker_share(self, group: Group) -> float:
        value_bytes = self.dtype.itemsize
        dense = sum(member.m * member.n for member in group.members) * value_bytes
        least = bisect_left(
            range(dense), True, key=lambda size: bool(tucker_shapes(group, self.recipe, size, value_bytes))
        )
        # Whole ranks can leave each member one short of its share.
        return (least + sum(member.m + member.n for member in group.members) * value_bytes) / dense

    def _check_reachable(self) -> None:
        smallest = self.smallest()
        for budget in self.budgets:
            if stored := self.checkpoint.quantised_bytes:
                rest = self.model_bytes - self.target_bytes
                tensors = rest + max(smallest, min(budget.size, self.untruncated_bytes))
                check_smaller(stored, tensors, rest, self.target_bytes, smallest, bool(budget.limit))
            if budget.limit and budget.size < smallest:
                least = self.other_bytes + smallest
                raise InputError(
                    f"size: {show_bytes(budget.limit)} is below the smallest checkpoint within reach, "
                    f"{show_bytes(least)} ({least} bytes); raise it, or target more"
                    + ("" if self.job.precision == "auto" else ", or use `precision: auto`")
                )
            if budget.size < smallest:
                least_keep = math.ceil(1e4 * (smallest + 1) / self.target_bytes) / 1e4
                raise InputError(
                    f"keep: {budget.keep:g} is below the smallest within reach, {least_keep:g} "
                    f"({show_bytes(smallest)} of targets); raise it, or choose a lower `precision`"
                )
