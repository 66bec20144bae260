"""For generation: which worker runs which layers, which of them it holds, and how large a batch can be."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from rankfold.cluster.engine import Engine
from rankfold.config.units import show_bytes
from rankfold.errors import InputError
from rankfold.models.decoding import CacheShape
from rankfold.planning.memory import (
    LIBRARIES,
    SLACK,
    USABLE,
    WorkerResources,
    Workload,
    choose_limits,
    host_allowance,
)
from rankfold.workers.worker import Limits

_MOST_ROWS = {"cpu": 64, "cuda": 256}
# With room for fewer sequences than this beside the weights, large batches through streamed layers win.
_FEWEST_RESIDENT_ROWS = 4


@dataclass(frozen=True)
class Demand:
    sequences: int
    prompt: int  # the longest
    cache: list[CacheShape]

    @property
    def recurrent(self) -> bool:
        """Such layers cannot take a prompt in pieces under every version of transformers."""
        return any(shape.fixed for shape in self.cache)


@dataclass(frozen=True)
class Placement:
    spans: list[range]  # each worker's layers
    limits: list[Limits]
    held: set[int]  # the other layers are streamed, once for every token
    outer_held: bool  # the embedding and the head
    rows: int  # of a batch
    batches: int  # under way at once, so that every worker has one


def _loaded_bytes(workload: Workload, names: list[str]) -> int:
    sizes, dtypes = workload.checkpoint.sizes, workload.checkpoint.dtypes
    # For their kernel, codes are widened to at most twice their size, and a group's zero gains two offsets
    # and a second scale.
    return sum(
        sizes[name] // dtypes[name].itemsize * workload.value_bytes
        if dtypes[name].is_floating_point
        else (7 if name.endswith(".zeros") else 2) * sizes[name]
        for name in names
    )


def _room(workload: Workload, resources: WorkerResources) -> float:
    if resources.host.device_memory:
        return USABLE * resources.host.device_memory - workload.stored_layer  # which is read ahead
    allowance = host_allowance(resources.host, resources.cap, resources.neighbours)
    return allowance - max(LIBRARIES, resources.host.resident) - SLACK - workload.reading()


def _working(workload: Workload, demand: Demand, tokens: int, logit_rows: int) -> int:
    masks = 5 * tokens * demand.prompt
    return workload.working(tokens, logit_rows) + masks


def _row_bytes(workload: Workload, demand: Demand, span: range) -> int:
    shapes, length, width = demand.cache[span.start : span.stop], workload.length, workload.structure.width
    cache = sum(shape.per_token for shape in shapes) * length
    # Attention may copy one layer's keys and values for every query head.
    passing = 2 * length * max(width, *(shape.per_token for shape in shapes)) + 3 * demand.prompt * width
    smallest_piece = (demand.prompt if demand.recurrent else 2) * workload.per_token()
    return (
        (cache + passing) * workload.value_bytes + 4 * sum(shape.fixed for shape in shapes) + smallest_piece
    )


def place(engine: Engine, workload: Workload, demand: Demand) -> Placement:
    """`workload.length` is that of the longest finished sequence."""
    checkpoint, cap, halvings = workload.checkpoint, engine.cluster.memory, engine.halvings
    count = min(engine.pool.size, checkpoint.depth)
    spans = [
        range(*ends) for ends in pairwise(checkpoint.depth * worker // count for worker in range(count + 1))
    ]
    layers = [
        _loaded_bytes(
            workload, [name for name in checkpoint.sizes if name.startswith(checkpoint.prefix(index))]
        )
        for index in range(checkpoint.depth)
    ]
    outer = [_loaded_bytes(workload, checkpoint.outer_names()) * (w in (0, count - 1)) for w in range(count)]
    wanted = max(1, min(demand.sequences, _MOST_ROWS[engine.pool.device] * count) >> halvings)

    per_row = [_row_bytes(workload, demand, span) for span in spans]

    limits, rooms = [], []
    for worker, resources in enumerate(engine.resources(0)[:count]):
        room = _room(workload, resources)
        most = choose_limits(workload, resources.host, resources.cap, resources.neighbours, halvings)
        tokens, logit_rows = (
            min(most.micro_batch_tokens, wanted * demand.prompt),
            min(most.logit_rows, wanted),
        )
        # Temporaries get a quarter of what one sequence leaves; the rest is for more sequences and weights.
        least = _working(workload, demand, 1, 1)
        while max(tokens, logit_rows) > 1 and (
            _working(workload, demand, tokens, logit_rows) - least > (room - least - per_row[worker]) / 4
        ):
            tokens, logit_rows = max(1, tokens // 2), max(1, logit_rows // 2)
        limits.append(replace(most, micro_batch_tokens=tokens, logit_rows=logit_rows))
        rooms.append((room - _working(workload, demand, tokens, logit_rows)) / 2**halvings)

    def rows_beside(weights: list[int]) -> int:
        return min(wanted, *(int((rooms[w] - weights[w]) // per_row[w]) for w in range(count)))

    rows = rows_beside([outer[w] + sum(layers[index] for index in spans[w]) for w in range(count)])
    if rows >= min(wanted, _FEWEST_RESIDENT_ROWS):
        batches = min(count, rows)
        size = -(-rows // batches) if rows == demand.sequences else rows // batches
        return Placement(spans, limits, set(range(checkpoint.depth)), True, size, batches)

    rows = rows_beside([0] * count)
    if rows < 1 and cap and engine.pool.device == "cpu":
        needed = cap + max(per_row[w] - rooms[w] for w in range(count))
        raise InputError(
            f"memory: {show_bytes(cap)} is too little to generate {workload.length} tokens with this model; "
            f"allow at least {show_bytes(1.02 * needed)}"
        )
    rows = max(1, rows)
    left = [rooms[w] - rows * per_row[w] for w in range(count)]
    outer_held = all(outer[w] <= left[w] for w in range(count))
    held = {
        index
        for w, span in enumerate(spans)
        for index, total in zip(span, accumulate(layers[index] for index in span), strict=True)
        if total + outer_held * outer[w] <= left[w]
    }
    return Placement(spans, limits, held, outer_held, rows, 1)
