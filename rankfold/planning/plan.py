"""Everything about a job that follows from its settings and the model's shapes. Bad jobs end here."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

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
from rankfold.planning.stock import check_stock, holds_table, untie
from rankfold.planning.targets import select_targets
from rankfold.workers.sequential.solve_tucker import tucker_shapes

# Bounds on the JSON in a checkpoint's headers, index, config, manifest and report.
_TEXT_PER_TENSOR, _TEXT_PER_TARGET, _TEXT_PER_JOB = 320, 2300, 24_000
_TENSORS_PER_EXPERT = 9  # in the stock format; their bound also covers the shape that up has beside gate's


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

        dtypes = {
            self.checkpoint.dtypes[replace(member, name=name).key] for name, member in self.matrices.items()
        }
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
        self.target_bytes = (
            sum(self.count(name) * m * n for name, (m, n) in self.shapes.items()) * self.dtype.itemsize
        )
        self.keep_base = self.target_bytes - self.copied_bytes  # what `keep` is a share of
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

    def count(self, name: str) -> int:
        """The matrices of a target, which are many if it is a bank."""
        return self.matrices[name].count if name in self.matrices else 1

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
        """The targets, in lists that take one choice. In the stock format, vLLM joins the projections that
        read one input, and transformers reads all experts at one width."""
        if not self.job.is_stock:
            return [[name] for name in self.shapes]
        lists: defaultdict[object, list[str]] = defaultdict(list)
        for index, groups in enumerate(self.targets):
            for group in groups:
                names = (self.checkpoint.prefix(index) + member.name for member in group.members)
                lists["experts" if group.experts else (index, group.name)] += names
        return [*lists.values(), *([table.name] for table in self.tables)]

    @property
    def needs_spectra(self) -> bool:
        return self.recipe.needs_spectra and not self.job.is_stock

    def encoding_of(self, name: str) -> Encoding:
        embeddings = (table.name for table in self.tables if table.embedding)
        is_bank = name in self.matrices and self.matrices[name].experts
        return replace(self.encoding, symmetric=self.job.is_stock and bool(is_bank or name in embeddings))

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
            if not member.experts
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
        experts = sum(own.experts for layout in self.structure.layouts for own in layout.mixtures)
        text = (
            _TEXT_PER_TENSOR * (len(self.checkpoint.sizes) + len(self.checkpoint.carried))
            + _TEXT_PER_TARGET * len(self.shapes)
            + _TEXT_PER_TENSOR * _TENSORS_PER_EXPERT * experts * self.job.is_stock
            + _TEXT_PER_JOB
        )
        return self.model_bytes - self.target_bytes + files + text

    def _budgets(self) -> Iterator[Budget]:
        job = self.job
        if job.size is not None:
            for output, limit in zip(job.outputs, job.sizes, strict=True):
                size = min(limit - self.other_bytes, self.target_bytes)
                yield Budget(output, size / self.keep_base, size, limit)
        elif job.keep is not None:
            keeps = job.keep if isinstance(job.keep, list) else [job.keep]
            for output, keep in zip(job.outputs, keeps, strict=True):
                yield Budget(output, keep, int(keep * self.keep_base))

    def ladder(self, m: int, n: int, full: int = 0, encoding: Encoding | None = None) -> Ladder:
        floor = 0 if self.recipe.allocation == "uniform" else self.recipe.rank_floor
        multiple = matmul_multiple(m, n) if self.recipe.round_ranks else 1
        return Ladder.of(m, n, encoding or self.encoding, floor, multiple, full)

    def ladders(self) -> dict[str, Ladder]:
        """Of every target, with all its channels."""
        of_shape, ladders = cache(self.ladder), {}
        for name, (m, n) in self.shapes.items():
            ladder = of_shape(m, n, 0, encoding := self.encoding_of(name)).times(self.count(name))
            is_table = name not in self.matrices
            if is_table:  # it is looked up by rows, so it has no factors
                ladder = ladder[ladder.ranks == min(m, n)]
            # The loaders expect rounded experts, and a table was untied only to be rounded.
            if self.copied_bytes if is_table else encoding.symmetric:
                ladder = ladder[ladder.bits > 0]
            if is_table and self.job.is_stock:
                table = next(table for table in self.tables if table.name == name)
                held = [
                    not bits or holds_table(self.checkpoint, table, bits) for bits in ladder.bits.tolist()
                ]
                ladder = ladder[torch.tensor(held)]
            ladders[name] = ladder
        return ladders

    @cached_property
    def untruncated_bytes(self) -> int:
        return sum(int(ladder.sizes[0]) for ladder in self.ladders().values())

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
        return sum(member.count * (member.m + member.n) for member in self.matrices.values()) * (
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
                check_smaller(stored, tensors, rest, self.keep_base, smallest, bool(budget.limit))
            if budget.limit and budget.size < smallest:
                least = self.other_bytes + smallest
                raise InputError(
                    f"size: {show_bytes(budget.limit)} is below the smallest checkpoint within reach, "
                    f"{show_bytes(least)} ({least} bytes); raise it, or target more"
                    + ("" if self.job.precision == "auto" else ", or use `precision: auto`")
                )
            if budget.size < smallest:
                least_keep = math.ceil(1e4 * (smallest + 1) / self.keep_base) / 1e4
                raise InputError(
                    f"keep: {budget.keep:g} is below the smallest within reach, {least_keep:g} "
                    f"({show_bytes(smallest)} of targets); raise it, or choose a lower `precision`"
                )
