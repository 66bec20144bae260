"""A pool that notes, inside the workers, each step's time and the bytes that reached it from elsewhere."""

import io
import itertools
import pickle
import time
from dataclasses import dataclass
from typing import Any

import torch

from rankfold.cluster.pool import Pool

COORDINATOR = -1
_steps = []  # of the worker in this process


class _Scales(pickle.Pickler):
    tensor_bytes = 0

    def persistent_id(self, value):
        if not isinstance(value, torch.Tensor):
            return None
        self.tensor_bytes += value.nbytes
        return 0


def size_of(value):
    rest = io.BytesIO()
    scales = _Scales(rest)
    scales.dump(value)
    return scales.tensor_bytes + rest.tell()


def _metered(worker, note, sources, step, *args):
    received = [(*source, size_of(arg)) for source, arg in zip(sources, args, strict=True)]
    # This thread's own time, which other work on the machine does not lengthen.
    started = time.thread_time()
    result = step(worker, *args)
    if worker.device.type == "cuda":
        torch.cuda.synchronize()
    _steps.append(note | {"seconds": time.thread_time() - started, "received": received})
    return result


def _noted_steps(worker):
    return _steps


@dataclass(frozen=True)
class _Tracked:
    handle: Any
    number: int
    origin: int


class MeteredPool(Pool):
    """On closing, adds the workers' notes to `steps`. Each has `received`: (value, origin, bytes)."""

    def __init__(self, inner, steps):
        super().__init__()
        self.device, self.nodes = inner.device, inner.nodes
        self._inner, self._steps, self._numbers = inner, steps, itertools.count()

    def call(self, rank, step, *args):
        values = [
            a if isinstance(a, _Tracked) else _Tracked(a, next(self._numbers), COORDINATOR) for a in args
        ]
        note = {
            "step": f"{step.__module__.rpartition('.')[2]}.{step.__name__}",
            "rank": rank,
            "number": next(self._numbers),
        }
        sources, handles = [(v.number, v.origin) for v in values], [v.handle for v in values]
        return _Tracked(self._inner.call(rank, _metered, note, sources, step, *handles), note["number"], rank)

    def share(self, value):
        return _Tracked(self._inner.share(value), next(self._numbers), COORDINATOR)

    def fetch(self, handles):
        return self._inner.fetch([tracked.handle for tracked in handles])

    def first_done(self, handles):
        return self._inner.first_done([tracked.handle for tracked in handles])

    def close(self):
        try:
            noted = self._inner.fetch(self._inner.call_all(_noted_steps))
            self._steps += sorted(itertools.chain(*noted), key=lambda note: note["number"])
        finally:
            self._inner.close()
