"""How much memory a worker's steps need, and so the limits that it works within.

Memory is set by the widest layer, never by depth: activations are a cache that takes whatever is left.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from rankfold.config.recipe import Precision, Recipe
from rankfold.methods.metric import factor_size
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Group, Layout, Mixture, Projection, Structure
from rankfold.workers.host import Host
from rankfold.workers.kept_products import is_worth_keeping
from rankfold.workers.sequential.moments import is_anchored, is_corrected, moment_shapes
from rankfold.workers.stages.refine import step_sequences
from rankfold.workers.stages.sweep import gradient_kinds
from rankfold.workers.statistics import is_wide, solve_dtype, statistics_shapes
from rankfold.workers.sums import sums_bytes
from rankfold.workers.worker import Limits

# Python, torch and transformers. Batches are sized against this constant, so that a resumed run repeats.
# A CUDA build of torch loads its libraries even where there is no GPU.
LIBRARIES = 900e6 if torch.version.cuda else 450e6
_LIBRARIES_MARGIN = 40_000_000  # by which they may leave the cache less than planned
# Kernels paged in, thread stacks and allocator slack.
SLACK = 130e6
# Of a machine's or a GPU's memory, the share that we plan with.
USABLE = 0.8
# What an allocator that reuses blocks holds beyond the live ones, as a share of them.
_HOLES = 0.3
_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_LOGIT_ROWS = {"cpu": 256, "cuda": 2048}


def compute_dtype(device: str, stored: torch.dtype, gradients: bool) -> torch.dtype:
    """Float16 would lose small gradients, and only recent CPUs are faster in half precision."""
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if gradients and stored == torch.float16 else stored


@dataclass(frozen=True)
class WorkerResources:
    """One worker's place."""

    host: Host
    neighbours: int  # workers on that machine, itself included
    cap: int | None
    shard: range

    @property
    def scratch(self) -> float:
        return USABLE * self.host.scratch / self.neighbours


@dataclass(frozen=True)
class Workload:
    """What a pass asks of a worker. Without a recipe it is scoring alone."""

    checkpoint: Checkpoint
    structure: Structure
    length: int
    value_bytes: int  # of the dtype that layers compute in
    recipe: Recipe | None = None
    targets: tuple[tuple[Group, ...], ...] = ()
    precision: Precision = "source"
    refine: bool = False
    sequences: int = 0  # that calibrate
    kept: float = 1  # the largest share of the targets' values that a budget leaves

    @property
    def extra_backward(self) -> bool:
        """Whether gradients of the weights are taken."""
        return self.precision == "remap" or self.refine

    @property
    def sweeps_back(self) -> bool:
        return self.recipe is not None and (self.recipe.needs_backward or self.precision == "remap")

    @property
    def backward(self) -> bool:
        return self.sweeps_back or self.refine

    @property
    def streams(self) -> int:
        return max(1, len(gradient_kinds(self.recipe, self.structure.vocabulary))) if self.recipe else 0

    @property
    def stored_layer(self) -> int:
        return max(self.checkpoint.layer_bytes)

    @cached_property
    def assembled(self) -> int:
        """Of a layer's tensors that are made from stored ones, as banks are from their experts."""
        sizes, made = self.checkpoint.sizes, self.checkpoint.converted
        prefixes = map(self.checkpoint.prefix, range(self.checkpoint.depth))
        return max(sum(sizes[name] for name in made if name.startswith(prefix)) for prefix in prefixes)

    @property
    def stored_outer(self) -> int:
        return max(self.checkpoint.sizes[name] for name in self.checkpoint.outer_names())

    def reading(self) -> int:
        """Host bytes of weights as they come from disk: this layer's and the next one's."""
        return max(2 * self.stored_layer + self.assembled, self.stored_outer)

    def _layer(self) -> int:
        return self.structure.layer_values * self.value_bytes

    def _mixture(self, group: Group) -> Mixture | None:
        mixtures = (own for layout in self.structure.layouts for own in layout.mixtures)
        return next((own for own in mixtures if group.members[0] in (own.first, own.last)), None)

    def _at_once(self, group: Group) -> int:
        """How many of a member's matrices are solved together."""
        return own.slices[0].stop if (own := self._mixture(group)) else 1

    def _summed_at_once(self, group: Group) -> int:
        return own.slices[0].stop * own.slices_at_once if (own := self._mixture(group)) else 1

    @property
    def has_banks(self) -> bool:
        return any(group.experts for groups in self.targets for group in groups)

    def sums(self) -> int:
        recipe = self.recipe
        if recipe is None or not recipe.needs_statistics:
            return 0
        return max(
            sum(
                self._summed_at_once(group)
                * sums_bytes(statistics_shapes(group, recipe, (self.sequences, self.length)))
                for group in groups
            )
            for groups in set(self.targets)
        )

    def moments(self) -> int:
        if self.recipe is None or not self.recipe.sequential:
            return 0
        groups = {group for groups in self.targets for group in groups}
        # A worker holds its own slice of a bank while it sums the others.
        return max(
            (self._summed_at_once(group) + bool(group.experts) * self._at_once(group))
            * sums_bytes(moment_shapes(group, self.recipe))
            for group in groups
        )

    def _width(self, layout: Layout) -> int:
        """Values that a pass holds for each token."""
        # The stock module gives every token to every expert where the routing weights scale the inputs.
        dense = {bank for own in layout.mixtures if own.scales_input for bank in (own.first, own.last)}
        sides = [(p.count if p in dense else layout.active(p)) * (p.m + p.n) for p in layout.projections]
        return layout.saved_width + 2 * sum(sides) if self.backward else 6 * max(sides)

    def per_token(self) -> int:
        widths = map(self._width, set(self.structure.layouts))
        return max(widths) * self.value_bytes + 3 * 4 * self.structure.score_heads * self.length

    def sweeping(self, tokens: int) -> int:
        weights = self._layer() * (1 + 2 * self.extra_backward + bool(self.moments()))
        # A product is formed before it is added, and the last layer's statistics may wait to be written.
        return weights + int(max(2.3 * self.sums(), 1.5 * self.moments())) + tokens * self.per_token()

    def at_the_head(self, rows: int) -> int:
        vocabulary = self.structure.vocabulary
        copies = 3 + self.backward + (self.precision == "auto")  # the head's own statistics take one
        return vocabulary * (self.structure.width * self.value_bytes + rows * 4 * copies)

    def _solving(self, group: Group, recipe: Recipe) -> int:
        value_bytes, peak = solve_dtype(recipe).itemsize, 0
        for member in group.members:
            narrow = member.m if is_wide(member, recipe) else member.n
            # `eigh` and its workspace are in float64; the rest is copies of the matrix and of the narrow
            # side.
            peak = max(peak, 8 * 4 * narrow**2 + value_bytes * (4 * narrow**2 + 3 * member.m * member.n))
        if not recipe.sequential:
            return peak
        # A group's solutions wait for each other, and rounding takes them all at once, with their errors.
        values = (
            sum(member.m for member in group.members)
            * group.n
            * (3 if self.precision in ("auto", "int4") else 1)
        )
        # FTC's attention output has a second metric for its correction, and a mix of two moments.
        metrics = (
            1
            + is_anchored(group, recipe)
            + (recipe.correction_ridge is not None and is_corrected(group, recipe))
        )
        return (
            peak
            + value_bytes * (values + metrics * factor_size(group.n, "cuda"))
            + sums_bytes(moment_shapes(group, recipe))
        )

    def solving(self) -> int:
        if (recipe := self.recipe) is None:
            return 0
        peak = max(
            self._at_once(group) * self._solving(group, recipe)
            for groups in set(self.targets)
            for group in groups
        )
        peak += self.has_banks * int(2 * self.kept * self.stored_layer)  # fitted slices, as they are joined
        return peak + (2 * self._layer() if recipe.sequential else self.sums())

    def refining(self, tokens: int) -> int:
        if not self.refine:
            return 0
        groups = max(self.targets, key=lambda groups: sum(m.m * m.n for g in groups for m in g.members))
        # Plain factors have up to half as many values again as the pivot form that the budget is for.
        factors = int(
            1.5 * self.kept * sum(member.m * member.n for group in groups for member in group.members)
        )
        metrics = sum(factor_size(group.n, "cuda") for group in groups) + 2 * self.structure.width**2
        # The start, the current values, the increments, two gradients and Adam's two moments are in float32.
        held = (
            4 * (7 * factors + metrics) + (2 * factors + 2 * self.structure.layer_values) * self.value_bytes
        )
        return (
            held + min(tokens, step_sequences(self.sequences, self.length) * self.length) * self.per_token()
        )

    def working(self, tokens: int, rows: int) -> int:
        """The most that any step needs where it computes."""
        return max(self.sweeping(tokens), self.at_the_head(rows), self.solving(), self.refining(tokens))

    def boundary(self, sequences: int) -> int:
        """One hidden state of a shard."""
        return sequences * self.length * self.structure.width * self.value_bytes


def host_allowance(host: Host, cap: int | None, neighbours: int) -> float:
    return cap or USABLE * host.memory / neighbours


def choose_limits(
    workload: Workload, host: Host, cap: int | None, neighbours: int, halvings: int = 0
) -> Limits:
    """`halvings` counts the times that the device has run out of memory."""
    device = "cuda" if host.device_memory else "cpu"
    allowance = host_allowance(host, cap, neighbours)
    # On a GPU the next layer waits on the device.
    on_device = USABLE * host.device_memory - workload.stored_layer - workload.assembled
    room = on_device if device == "cuda" else allowance - LIBRARIES - SLACK - workload.reading()
    tokens, rows = _MICRO_BATCH_TOKENS[device], _LOGIT_ROWS[device]
    while tokens > workload.length and max(workload.sweeping(tokens), workload.refining(tokens)) > room:
        tokens //= 2
    while rows > 16 and workload.at_the_head(rows) > room:
        rows //= 2
    tokens, rows = max(tokens >> halvings, workload.length), max(rows >> halvings, 16)
    working = workload.working(tokens, rows)
    host_cache = allowance - host.resident - SLACK - workload.reading() - (device == "cpu") * working
    device_cache = (on_device - working) / 4**halvings
    # Blocks that come and go leave holes between those that stay.
    return Limits(tokens, rows, max(0, int(device_cache)), max(0, int(0.8 * host_cache)), cap is not None)


def sequential_states(workload: Workload) -> int:
    """The teacher's and the student's hidden states, and the outputs of their blocks."""
    branches = max(len(layout.branches) for layout in workload.structure.layouts)
    return 1 + 2 * (branches + workload.has_banks) if workload.recipe and workload.recipe.sequential else 1


def spare_states(workload: Workload) -> float:
    """The input of a block's last projection, which the sequential pass keeps where there is room."""
    widths = [group.n for groups in workload.targets for group in groups if group.members[0].residual]
    return (
        max(widths, default=0)
        / workload.structure.width
        * bool(workload.recipe and workload.recipe.sequential)
    )


def kept_products(workload: Workload) -> list[Projection]:
    """Of all layers: the projections whose outputs the backward sweep need not compute again."""
    width, layouts = workload.structure.width, workload.structure.layouts if workload.sweeps_back else ()
    return [
        p
        for own in layouts
        for p in own.projections
        if not (p.experts or p.transposed) and is_worth_keeping(p.m, p.n, width)
    ]


def held_states(workload: Workload, stride: int) -> int:
    """The most hidden states that a pass holds, if every `stride`-th layer's input is kept."""
    depth = len(workload.structure.layouts)
    sweep = math.ceil(depth / stride) + stride - 1 + workload.streams if workload.sweeps_back else 1
    routed = workload.has_banks * (1 + workload.streams)  # their input, and the gradients at their output
    return max(sweep + routed, sequential_states(workload))


def choose_stride(workload: Workload, resources: WorkerResources, limits: Limits) -> int:
    """A GPU recomputes a layer faster than a disk returns it, and a CPU slower."""
    disk = 0 if resources.host.device_memory else resources.scratch
    room = limits.device_cache + limits.host_cache + disk
    leanest, state = (
        max(1, math.isqrt(len(workload.structure.layouts))),
        workload.boundary(len(resources.shard)),
    )
    return next((k for k in range(1, leanest) if held_states(workload, k) * state <= room), leanest)


@dataclass(frozen=True)
class Footprint:
    """One worker's peak bytes. The least are what it needs with every activation on disk."""

    device: int
    host: int
    scratch: int
    least_device: int
    least_host: int


def footprint(workload: Workload, resources: WorkerResources) -> Footprint:
    limits = choose_limits(workload, resources.host, resources.cap, resources.neighbours)
    state, gpu = workload.boundary(len(resources.shard)), bool(resources.host.device_memory)
    activations = held_states(workload, choose_stride(workload, resources, limits)) * state
    products = sum(member.m for member in kept_products(workload)) * state // workload.structure.width
    welcome = max(activations + products, int((sequential_states(workload) + spare_states(workload)) * state))
    on_device = min(welcome, limits.device_cache)
    on_host = min(max(0, activations - on_device) if gpu else welcome, limits.host_cache)
    tokens = min(limits.micro_batch_tokens, len(resources.shard) * workload.length)
    working = workload.working(tokens, min(limits.logit_rows, workload.length))
    least_host = int(
        max(LIBRARIES, resources.host.resident) + SLACK + workload.reading() + (0 if gpu else working)
    )
    waiting = workload.stored_layer + workload.assembled
    holes = 0 if limits.capped or gpu else _HOLES * (working + on_host)
    return Footprint(
        device=(working + waiting + on_device) * gpu,
        host=int(least_host + on_host + holes),
        scratch=max(0, activations - on_device - max(0, limits.host_cache - _LIBRARIES_MARGIN)),
        least_device=(working + waiting) * gpu,
        least_host=least_host,
    )
