"""The operations and bytes of a job, from its shapes. tests/planning/test_work.py holds them to the real
code's.

Ranks are not known before the calibration, so every matrix is taken to keep the same share of its bytes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

import torch

from rankfold.config.sources import HELD_OUT_WINDOWS, SELF
from rankfold.methods.metric import factor_flops, factor_size
from rankfold.methods.products import packed_size
from rankfold.models.structure import Group, Projection
from rankfold.planning.cost import basis_bytes, statistics_bytes, stored_targets
from rankfold.planning.memory import (
    WorkerResources,
    Workload,
    choose_limits,
    choose_stride,
    held_states,
    kept_products,
    sequential_states,
    spare_states,
)
from rankfold.planning.plan import Budget, Plan
from rankfold.workers.sequential.moments import moment_shapes, reuses_output
from rankfold.workers.stages.refine import step_sequences
from rankfold.workers.stages.sweep import gradient_kinds
from rankfold.workers.statistics import is_wide, solve_dtype, statistics_shapes
from rankfold.workers.sums import Shapes, sums_bytes
from rankfold.workers.table_statistics import roles

Kind = Literal[
    "layer flops",  # of forward passes; a backward pass counts as `BACKWARD` of them
    "layer values",  # that enter or leave a projection, which stands for all that lies between the matmuls
    "token flops",  # of other products over the tokens: sums, errors and logits
    "float32 flops",
    "float64 flops",
    "eigh",  # one of width `Term.width`
    "columns",  # rounded one after another
    "device bytes",  # read or written by elementwise operations
    "copied bytes",  # between host and device, while the computation waits
    "cache bytes",  # likewise, but beside the computation
    "collective bytes",
    "read bytes",
    "written bytes",
]
# Measured on an H100: 1.26 at Qwen3-32B's widths, and 1.40 at LLaMA-7B's.
BACKWARD = 1.3
_GRID_BYTES = 400  # that choosing the grids moves, for each value


@dataclass(frozen=True)
class Term:
    stage: str
    kind: Kind
    amount: float  # for the whole job
    workers: float  # that share it
    width: int = 0


def _products(shapes: Shapes) -> int:
    """Flops for one token: a multiplication and an addition for each value of the sums."""
    return 2 * sum(prod(shape) for name, shape in shapes.items() if name != "token_weights")


class Work:
    def __init__(self, plan: Plan, workload: Workload, resources: WorkerResources, workers: int) -> None:
        self.plan, self.recipe, self.workers = plan, plan.recipe, workers
        self.device = "cuda" if resources.host.device_memory else "cpu"
        self.depth, self.tokens = plan.checkpoint.depth, plan.job.calibration.samples * plan.length
        self.groups = Counter(group for groups in plan.targets for group in groups)
        self.layouts = {
            group: layout for layout in plan.structure.layouts for group in layout.groups if group.experts
        }
        self.active_values = sum(layout.active_values for layout in plan.structure.layouts)
        self.layer_bytes = sum(plan.checkpoint.layer_bytes)
        self.solve: Kind = "float32 flops" if solve_dtype(plan.recipe) == torch.float32 else "float64 flops"
        # Workers that take whole layers go in rounds, of which the last may not be full.
        self.by_layer = self.depth / -(-self.depth // workers)
        self.by_token = plan.job.calibration.samples / -(-plan.job.calibration.samples // workers)

        limits = choose_limits(workload, resources.host, resources.cap, resources.neighbours)
        self.state, self.stride = (
            workload.boundary(len(resources.shard)),
            choose_stride(workload, resources, limits),
        )
        room = (limits.device_cache if self.device == "cuda" else limits.host_cache) / self.state
        self.parked = max(0, held_states(workload, self.stride) - room) * workload.sweeps_back
        products, free = kept_products(workload), max(0, room - held_states(workload, self.stride))
        held = min(1, free * plan.structure.width / (sum(member.m for member in products) or 1))
        self.reused = held * sum(member.values for member in products)  # multiplications for a token
        self.crowded = max(0, sequential_states(workload) - room)
        self.spare = min(1, max(0, room - sequential_states(workload)) / (spare_states(workload) or 1))

    def _met(self, group: Group) -> int:
        """How many of a member's matrices one token meets."""
        return self.layouts[group].active(group.members[0]) if group.experts else 1

    def _rows(self, group: Group) -> float:
        """That the group's sums run over: the tokens, or each expert's own and those that it borrows."""
        if not group.experts:
            return self.tokens
        mixture = self.layouts[group].mixture_of(group)
        borrowed = min(self.tokens, self.recipe.borrowed_per_width * mixture.width)
        return self.tokens * mixture.active + borrowed * (mixture.experts - mixture.active)

    def _slices(self, group: Group) -> int:
        return len(self.layouts[group].mixture_of(group).slices)

    def _experts_again(self, stage: str, first: float, last: float) -> Iterator[Term]:
        """For each row of a bank's sums, so many products with the first bank, by whose sums they are."""
        for group, count in self.groups.items():
            if group.experts:
                mixture = self.layouts[group].mixture_of(group)
                products = first if group.members[0] == mixture.first else last
                flops = 2 * products * count * self._rows(group) * mixture.first.m * mixture.first.n
                yield Term(stage, "token flops", flops, self.by_token)

    def _passes(
        self, stage: str, tokens: float, saved: float = 0, workers: float | None = None
    ) -> Iterator[Term]:
        """Of `tokens` through every layer, where truncation has `saved` so many multiplications of each."""
        structure, workers = self.plan.structure, workers or self.by_token
        heads = [group.heads for layout in structure.layouts for group in layout.groups if group.heads]
        attention = self.plan.length * sum(own.queries * own.width for own in heads)
        values = sum(own.active(p) * (p.m + p.n) for own in structure.layouts for p in own.projections)
        yield Term(
            stage,
            "layer flops",
            2 * tokens * (self.active_values - saved + attention),
            workers,
        )
        yield Term(stage, "layer values", tokens * values, workers)

    def _logits(self, stage: str, tokens: float, workers: float | None = None) -> Iterator[Term]:
        structure, workers = self.plan.structure, workers or self.by_token
        yield Term(stage, "token flops", 2 * tokens * structure.vocabulary * structure.width, workers)
        yield Term(stage, "device bytes", 32 * tokens * structure.vocabulary, workers)

    def _weights(self, stage: str, passes: float, shared: bool = True) -> Iterator[Term]:
        yield Term(stage, "read bytes", passes * self.layer_bytes, self.workers)
        yield Term(stage, "collective bytes", passes * self.layer_bytes * shared, 1)

    def _sweeps(self, stage: str, gradients: float) -> Iterator[Term]:
        again = (1 - 1 / self.stride) * max(0, 1 - self.stride / self.depth)
        forwards = 2 + again if gradients else 1
        passes = forwards + BACKWARD * gradients
        yield from self._passes(stage, self.tokens * passes, self.reused / passes * bool(gradients))
        yield from self._logits(stage, self.tokens * (1 + gradients) * bool(gradients))
        yield from self._weights(stage, forwards)
        yield Term(stage, "cache bytes", 2 * self.parked * self.state, 1)

    def _calibrate(self) -> Iterator[Term]:
        gradients = len(gradient_kinds(self.recipe, self.plan.structure.vocabulary))
        yield from self._sweeps("calibrate", gradients)
        # The first bank forward and back, and the last one, of half its size, back.
        yield from self._experts_again("calibrate", 1 + gradients, gradients / 2)
        for group, count in self.groups.items():
            tokens, values = count * self._rows(group), group.n + sum(member.m for member in group.members)
            yield Term(
                "calibrate",
                "token flops",
                tokens * _products(statistics_shapes(group, self.recipe, ())),
                self.by_token,
            )
            yield Term("calibrate", "device bytes", tokens * 5 * values, self.by_token)
        for table in self.plan.tables:
            flops = len(roles(table)) * self.tokens * 2 * packed_size(table.columns)
            yield Term("calibrate", "token flops", flops, self.by_token)
        yield Term("calibrate", "collective bytes", statistics_bytes(self.plan), 1)
        yield Term("calibrate", "written bytes", statistics_bytes(self.plan), self.workers)

    def _narrow(self, member: Projection) -> int:
        return member.m if is_wide(member, self.recipe) else member.n

    def _triangular(self, rows: float, width: int) -> float:
        """Flops of one product with a metric's factor, or of one solve."""
        return 2 * rows * factor_size(width, self.device)

    def _spectrum(self, stage: str, member: Projection, count: int, workers: float) -> Iterator[Term]:
        side = self._narrow(member)
        far = 2 * packed_size(side) * (member.m + member.n - side)
        yield Term(stage, self.solve, count * (far + side**3 / 3 + 2 * self._triangular(side, side)), workers)
        yield Term(stage, "eigh", count, workers, side)

    def _decompose(self) -> Iterator[Term]:
        for group, layers in self.groups.items():
            count = layers * (group.experts or 1)
            for member in group.members if self.plan.needs_spectra else ():
                side = self._narrow(member)
                yield from self._spectrum("decompose", member, count, self.by_layer)
                further = self.recipe.keeps_basis + 3 * (self.recipe.allocation == "first-order")
                yield Term(
                    "decompose", self.solve, count * further * self._triangular(side, side), self.by_layer
                )
            if self.recipe.predicts_kl:  # the pivots of R, or the costs of channels
                wide = all(is_wide(member, self.recipe) for member in group.members)
                flops = (
                    self._triangular(group.n, group.members[0].m) * (not group.attention)
                    if wide
                    else group.n**3 / 3
                )
                yield Term("decompose", self.solve, count * flops, self.by_layer)
        yield from self._weights("decompose", 1, shared=False)
        yield Term("decompose", "read bytes", statistics_bytes(self.plan), self.workers)
        yield Term("decompose", "copied bytes", statistics_bytes(self.plan), self.by_layer)
        yield Term("decompose", "written bytes", basis_bytes(self.plan), self.workers)

    def _ranks(self, budget: Budget) -> dict[Projection, int]:
        """0 for a matrix that stays dense."""
        plan, ranks = self.plan, {}
        share = plan.truncation_bytes(budget) / plan.target_bytes
        for member in set(plan.matrices.values()):
            room, m, n = share * member.m * member.n * plan.dtype.itemsize, member.m, member.n
            rank = plan.encoding.rank_within(m, n, room)
            ranks[member] = 0 if rank == min(m, n) else max(1, rank)
        return ranks

    def _saved(self, ranks: dict[Projection, int]) -> int:
        """Multiplications for a token. Only the pivot form's are fewer than rank · (m + n)."""
        return sum(
            count
            * self._met(group)
            * (member.m * member.n - rank * (member.m + member.n - rank * self.plan.encoding.pivot))
            for group, count in self.groups.items()
            for member in group.members
            if (rank := ranks[member])
        )

    def _truncate(self, member: Projection, rank: int) -> float:
        return 2 * rank * member.m * member.n + 2 * self._triangular(rank, self._narrow(member))

    def _solve(self, group: Group, count: int, ranks: dict[Projection, int]) -> Iterator[Term]:
        together, rounding = self.recipe.keeps_basis, bool(self.plan.encoding.widths)
        owners, alone, in_turn = min(self.workers, len(group.members)), 1, float(count)
        if group.experts:  # each worker takes whole slices, whose experts are rounded side by side
            owners = alone = min(self.workers, self._slices(group))
            count, in_turn = count * group.experts, count * self._slices(group) / owners
        shared = together and not group.experts
        workers, shapes, n = self.workers if shared else owners, moment_shapes(group, self.recipe), group.n
        corrected = sum(shape[0] for shape in shapes.values() if len(shape) == 2)
        flops = 2 * self._triangular(corrected, n)
        metrics = count * factor_flops(n, self.device) * (1 + ("R_t" in shapes))
        yield Term("fit", self.solve, metrics, self.workers if shared else alone)
        for member in group.members:
            m, rank, side = member.m, ranks[member], self._narrow(member)
            if "shift" in shapes and (is_wide(member, self.recipe) or not rank or not together):
                flops += 2 * m * n * n
            if rank and together:
                flops += 2 * rank * side * n
            elif rank and not self.plan.is_tucker(group):
                yield from self._spectrum("fit", member, count, owners)
                flops += self._truncate(member, rank) + self._triangular(m, n) * is_wide(member, self.recipe)
                flops += 2 * packed_size(rank) * (m + n)  # the guard's norm
            if rank and (together or rounding):
                flops += (
                    2 * self._triangular(rank, n)
                    + 2 * rank * n * (rank + side)
                    + 2 * self._triangular(side, rank)
                )
                flops += 2 * m * n * rank * (not is_wide(member, self.recipe))
            if rank and self.plan.encoding.pivot:
                yield Term("fit", self.solve, count * rank**2 * (m - rank / 3), owners)
                flops += rank**2 * (2 * (m - rank) + 2 * n)
            if rounding:
                yield Term(
                    "fit",
                    "float32 flops",
                    count * (self._triangular(rank or m, n) + self._triangular(m, rank)),
                    workers,
                )
                yield Term("fit", "device bytes", count * _GRID_BYTES * (rank * (m + n) or m * n), workers)
                yield Term("fit", "columns", in_turn * rank, 1 if together or group.experts else owners)
        yield Term("fit", "columns", in_turn * n * rounding, 1)
        yield Term("fit", self.solve, count * flops, workers)
        if self.plan.is_tucker(group):
            # About 0.9 / α rounds of pruning, each with its refits, at half the model's width.
            refits, rows = (
                count * 0.9 / self.recipe.prune_rate * self.recipe.refits,
                sum(own.m for own in group.members),
            )
            yield Term("fit", "eigh", refits, 1, n // 2)
            yield Term("fit", "float32 flops", refits * 2 * rows * n * n, self.workers)
            yield Term("fit", "float64 flops", refits * 5 * n**3 / 4, self.workers)

    def _sequential(self, ranks: dict[Projection, int], fitted: int) -> Iterator[Term]:
        recipe, plan, saved = self.recipe, self.plan, self._saved(ranks)
        teacher = plan.job.refine or recipe.correction != "none" or recipe.anchor > 0
        # Without room for the input of a block's last projection, the student runs the rest of the block
        # again.
        whole = sum(member.m * member.n for member in plan.matrices.values() if not member.experts)
        closing = sum(g.members[0].m * g.n * count for g, count in self.groups.items() if g.closing)
        again = (1 - self.spare) * (whole - closing) / self.active_values
        yield from self._passes("fit", self.tokens * teacher)
        yield from self._passes("fit", self.tokens * (1 + again), saved)
        yield from self._weights("fit", 1)
        yield from self._experts_again("fit", 0, 1 + (recipe.correction == "all"))
        yield Term(
            "fit", "copied bytes", 2 * len(plan.targets[0]) * self.depth * self.crowded * self.state, 1
        )
        for group, count in self.groups.items():
            shapes = moment_shapes(group, recipe, output=reuses_output(group, recipe, self.device))
            errors = {name: shape for name, shape in shapes.items() if name.endswith(".error")}
            yield Term(
                "fit",
                "token flops",
                count * self._rows(group) * (_products(shapes) + _products(errors)),
                self.by_token,
            )
            yield Term("fit", "device bytes", count * self._rows(group) * 12 * group.n, self.by_token)
            yield Term("fit", "collective bytes", (group.experts or 2) * count * sums_bytes(shapes), 1)
            yield from self._solve(group, count, ranks)
        # Shared solves gather each metric's factor twice, and about three float32 copies of each matrix.
        gathered = 4 * (
            3 * whole + 2 * sum(factor_size(g.n, self.device) * count for g, count in self.groups.items())
        )
        yield Term("fit", "collective bytes", fitted + gathered * recipe.keeps_basis, 1)
        yield Term("fit", "read bytes", basis_bytes(plan), self.workers)
        if plan.job.refine:
            per_step, steps = step_sequences(plan.job.calibration.samples, plan.length), recipe.refine_steps
            yield from self._passes(
                "fit", steps * per_step * plan.length * (1 + 2 * BACKWARD), saved, min(self.workers, per_step)
            )
            flops = sum(2 * self._triangular(ranks[member], member.n) for member in plan.matrices.values())
            yield Term("fit", "float32 flops", steps * flops, self.workers if recipe.keeps_basis else 1)
            yield Term("fit", "collective bytes", steps * 4 * 4 * (whole - saved), 1)

    def _tables(self) -> Iterator[Term]:
        for table in self.plan.tables:
            m, n, slices = table.rows, table.columns, len(self.plan.table_slices(table))
            workers = min(self.workers, slices)
            yield Term("fit", "float32 flops", self._triangular(m, n) + slices * n**3 / 3, workers)
            yield Term("fit", "device bytes", _GRID_BYTES * m * n, workers)
            yield Term("fit", "columns", slices * n, workers)
            yield Term("fit", "read bytes", m * n * self.plan.dtype.itemsize, workers)

    def _budget(self, budget: Budget) -> Iterator[Term]:
        plan, ranks, fitted = self.plan, self._ranks(budget), stored_targets(self.plan, budget)
        if self.recipe.sequential:
            yield from self._sequential(ranks, fitted)
        else:
            flops = sum(
                member.count * self._truncate(member, ranks[member]) for member in plan.matrices.values()
            )
            yield Term("fit", self.solve, flops, self.by_layer)
            yield from self._weights("fit", 1, shared=False)
            # Each metric and basis is read when it is needed.
            yield Term(
                "fit",
                "copied bytes",
                4 * sum(1.5 * m.count * self._narrow(m) ** 2 for m in plan.matrices.values()),
                self.by_layer,
            )
        yield from self._tables()
        tables = plan.dtype.itemsize * sum(table.rows * table.columns for table in plan.tables)
        untouched = self.layer_bytes + tables - plan.target_bytes
        yield Term("fit", "written bytes", 2 * fitted + untouched, self.workers)
        if plan.job.precision == "remap":
            yield from self._sweeps("remap", 2)  # the weights' gradients cost as much again
        yield Term("export", "written bytes", plan.model_bytes - self.layer_bytes - tables, 1)
        if evaluation := plan.job.evaluation:
            windows = (evaluation.samples or HELD_OUT_WINDOWS) * max(1, len(evaluation.data))
            tokens, workers = 2 * windows * (evaluation.length or plan.length), min(self.workers, windows)
            yield from self._passes("evaluate", tokens, self._saved(ranks) / 2, workers)
            yield from self._logits("evaluate", tokens, workers)
            yield from self._weights("evaluate", 1 + budget.keep)

    def terms(self) -> Iterator[Term]:
        plan = self.plan
        # The checksums are taken beside the first pass.
        yield Term(
            "calibrate" if self.recipe.needs_statistics else "data",
            "read bytes",
            plan.model_bytes,
            min(self.workers, len(plan.checkpoint.files) or self.workers),
        )
        if any(source.path == SELF for source in plan.job.calibration.sources):
            # Each decoding step reads every weight, which takes as long as about 100 tokens' arithmetic.
            tokens = plan.length * max(plan.job.calibration.samples, 100)
            yield from self._passes("data", tokens, workers=1)
            yield from self._logits("data", tokens, 1)
        if self.recipe.needs_statistics:
            yield from self._calibrate()
        if self.recipe.needs_spectra:
            yield from self._decompose()
        for budget in plan.budgets:
            yield from self._budget(budget)
