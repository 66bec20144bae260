"""How much memory a worker's steps need, and so the limits that it works within.

Memory is set by the widest layer, never by depth: activations are a cache that takes whatever is left.
"""

import math
from dataclasses import dataclass

from rankfold.methods.products import packed_size
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Group, Structure
from rankfold.recipe import Recipe
from rankfold.workers.host import Host
from rankfold.workers.statistics import is_wide
from rankfold.workers.sweep import gradient_streams
from rankfold.workers.worker import Limits

# Python, torch and transformers. Batches are sized against this constant, so that a resumed run repeats.
LIBRARIES = 450e6
# Kernels paged in, thread stacks and allocator slack.
SLACK = 130e6
# Of a machine's or a GPU's memory, the share that we plan with.
USABLE = 0.8
_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_LOGIT_ROWS = {"cpu": 256, "cuda": 2048}


def statistics_bytes(group: Group, recipe: Recipe) -> int:
    """Of the sums that calibration keeps for a group."""
    curvature, cross = recipe.output_metric != "none", recipe.allocation == "first-order"
    values = packed_size(group.n) * (
        recipe.input_metric and not all(is_wide(m, recipe) for m in group.members)
    )
    for member in group.members:
        wide = is_wide(member, recipe)
        side = member.m if wide else member.n
        values += packed_size(side) * (curvature + (wide and recipe.input_metric)) + side**2 * cross
    return 4 * values


@dataclass(frozen=True)
class Workload:
    """What a pass asks of a worker. Without a recipe it is scoring alone."""

    checkpoint: Checkpoint
    structure: Structure
    length: int
    value_bytes: int  # of the dtype that layers compute in
    recipe: Recipe | None = None
    targets: tuple[tuple[Group, ...], ...] = ()
    extra_backward: bool = False  # remapping and refinement take gradients of the weights

    @property
    def backward(self) -> bool:
        return self.recipe is not None and (self.recipe.needs_backward or self.extra_backward)

    @property
    def streams(self) -> int:
        return max(1, len(gradient_streams(self.recipe, self.structure.vocabulary))) if self.recipe else 0

    @property
    def stored_layer(self) -> int:
        return max(self.checkpoint.layer_bytes)

    @property
    def stored_outer(self) -> int:
        return max(self.checkpoint.sizes[name] for name in self.checkpoint.outer_names())

    def reading(self) -> int:
        """Host bytes of weights as they come from disk: this layer's and the next one's."""
        return max(2 * self.stored_layer, self.stored_outer)

    def _layer(self) -> int:
        return self.structure.layer_values * self.value_bytes

    def sums(self) -> int:
        recipe = self.recipe
        if recipe is None or not recipe.needs_statistics:
            return 0
        return max(sum(statistics_bytes(group, recipe) for group in groups) for groups in self.targets)

    def moments(self) -> int:
        if self.recipe is None or not self.recipe.sequential:
            return 0
        groups = {group for groups in self.targets for group in groups}
        return max(4 * (packed_size(g.n) + 2 * g.n * min(g.n, sum(m.m for m in g.members))) for g in groups)

    def per_token(self) -> int:
        widths = [
            layout.saved_width + 2 * sum(member.m + member.n for member in layout.projections)
            if self.backward
            else 6 * max(member.m + member.n for member in layout.projections)
            for layout in set(self.structure.layouts)
        ]
        return max(widths) * self.value_bytes + 3 * 4 * self.structure.score_heads * self.length

    def sweeping(self, tokens: int) -> int:
        weights = self._layer() * (1 + 2 * self.extra_backward + bool(self.moments()))
        return weights + max(int(1.5 * self.sums()), self.moments()) + tokens * self.per_token()

    def at_the_head(self, rows: int) -> int:
        vocabulary = self.structure.vocabulary
        return vocabulary * self.structure.width * self.value_bytes + rows * vocabulary * 4 * (
            6 if self.backward else 3
        )

    def solving(self) -> int:
        """Float64 copies of the largest matrix and of its metrics."""
        recipe, peak = self.recipe, 0
        if recipe is None:
            return 0
        for group in {group for groups in self.targets for group in groups}:
            for member in group.members:
                narrow = member.m if is_wide(member, recipe) else member.n
                values = 8 * narrow**2 + 3 * member.m * member.n
                peak = max(peak, values + (2 * member.n**2 + member.m * member.n) * recipe.sequential)
        return 8 * peak + (2 * self._layer() + self.moments()) * recipe.sequential

    def working(self, tokens: int, rows: int) -> int:
        """The most that any step needs where it computes."""
        return max(self.sweeping(tokens), self.at_the_head(rows), self.solving())

    def boundary(self, sequences: int) -> int:
        """One hidden state of a shard."""
        return sequences * self.length * self.structure.width * self.value_bytes


def object_bytes(workload: Workload, workers: int) -> int:
    """Room for what is under way between a machine's workers: weights, and each one's partial sums."""
    sums = max(workload.sums(), workload.moments())
    return int(100e6) + workload.stored_outer + (workers + 2) * (workload.stored_layer + 2 * sums)


def host_allowance(host: Host, cap: int | None, neighbours: int) -> float:
    return cap or USABLE * host.memory / neighbours


def choose_limits(
    workload: Workload, host: Host, cap: int | None, neighbours: int, halvings: int = 0
) -> Limits:
    """`halvings` counts the times that the device has run out of memory."""
    device = "cuda" if host.device_memory else "cpu"
    allowance = host_allowance(host, cap, neighbours)
    room = USABLE * host.device_memory or allowance - LIBRARIES - SLACK - workload.reading()
    tokens, rows = _MICRO_BATCH_TOKENS[device], _LOGIT_ROWS[device]
    while tokens > workload.length and workload.sweeping(tokens) > room:
        tokens //= 2
    while rows > 16 and workload.at_the_head(rows) > room:
        rows //= 2
    tokens, rows = max(tokens >> halvings, workload.length), max(rows >> halvings, 16)
    working = workload.working(tokens, rows)
    host_cache = allowance - host.resident - SLACK - workload.reading() - (device == "cpu") * working
    device_cache = (USABLE * host.device_memory - working) / 4**halvings
    # Blocks that come and go leave holes between those that stay.
    return Limits(tokens, rows, max(0, int(device_cache)), max(0, int(0.8 * host_cache)), cap is not None)


def held_states(depth: int, stride: int, streams: int) -> int:
    """How many hidden states a backward sweep holds when it keeps every `stride`-th layer's input."""
    return math.ceil(depth / stride) + stride + streams


def choose_stride(workload: Workload, sequences: int, limits: Limits, scratch: float) -> int:
    """A GPU recomputes a layer faster than a disk returns it, and a CPU slower."""
    depth = len(workload.structure.layouts)
    room = limits.device_cache + limits.host_cache + (0 if workload.value_bytes == 2 else USABLE * scratch)
    leanest = max(1, math.isqrt(depth))
    fitting = (
        k
        for k in range(1, leanest)
        if held_states(depth, k, workload.streams) * workload.boundary(sequences) <= room
    )
    return next(fitting, leanest)
