"""Streams a checkpoint's layers through the workers, and carries on when one of them fails."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Self, TypeVar

import torch
from torch import Tensor

from rankfold.cluster.pool import Handle, Pool
from rankfold.cluster.start import start_pool
from rankfold.coordinator.resources import Workload, choose_limits, choose_stride
from rankfold.errors import DamagedArtifactError, DeviceMemoryError, WorkerLostError
from rankfold.job import Cluster
from rankfold.models.checkpoint import Checkpoint
from rankfold.progress import Progress
from rankfold.storage.store import Store
from rankfold.workers import sweep
from rankfold.workers.host import Host
from rankfold.workers.worker import Worker

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_RETRIES_WITHOUT_PROGRESS = 5


class Engine:
    def __init__(
        self, cluster: Cluster, store: Store | None, object_bytes: Callable[[int], int], progress: Progress
    ) -> None:
        self.cluster, self.store, self.progress = cluster, store, progress
        self._object_bytes = object_bytes
        self._halvings = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if "pool" in self.__dict__:
            self.pool.close()

    @cached_property
    def pool(self) -> Pool:
        """Started on first use, so a finished job starts no workers."""
        location = self.store.folder.location if self.store else None
        return start_pool(
            self.cluster, partial(Worker, store=location, scratch=self.cluster.scratch), self._object_bytes
        )

    @cached_property
    def hosts(self) -> list[Host]:
        return self.pool.fetch(self.pool.call_all(Worker.host))

    def compute_dtype(self, stored: torch.dtype, gradients: bool) -> torch.dtype:
        """Float16 would lose small gradients, and a CPU is no faster in half precision unless it is recent."""
        if self.pool.device == "cpu":
            return torch.float32
        return torch.bfloat16 if gradients and stored == torch.float16 else stored

    def begin(self, workload: Workload, dtype: torch.dtype, tokens: Tensor) -> int:
        """Shards `tokens` and embeds them. Returns how many layers apart their inputs can be kept."""
        pool, strides = self.pool, []
        bounds = [len(tokens) * rank // pool.size for rank in range(pool.size + 1)]
        blueprint, shared = workload.checkpoint.blueprint, pool.share(tokens)
        for rank, (start, stop) in enumerate(pairwise(bounds)):
            host, neighbours = self.hosts[rank], pool.nodes.count(pool.nodes[rank])
            limits = choose_limits(workload, host, self.cluster.memory, neighbours, self._halvings)
            strides.append(choose_stride(workload, stop - start, limits, host.scratch / neighbours))
            pool.send(rank, Worker.begin, blueprint, dtype, shared, range(start, stop), limits)
        pool.send_all(sweep.embed, pool.share(workload.checkpoint.stem()))
        return max(strides)

    def walk(
        self, checkpoint: Checkpoint, indices: Iterable[int], advance: Callable[[str], None]
    ) -> Iterator[tuple[int, Handle]]:
        """Each layer's weights, read and sent while the workers are still busy with the layer before."""
        previous = None
        for index, weights in checkpoint.layers(indices):
            shared = self.pool.share(weights)
            self.pool.settle()
            if previous is not None:
                advance(f"layer {previous}")
            yield index, shared
            previous = index
        self.pool.settle()
        if previous is not None:
            advance(f"layer {previous}")

    @contextmanager
    def stage(self, name: str, units: int, label: str | None = None) -> Iterator[Callable[[str], None]]:
        """When it ends, everything that the workers published is in the store."""
        with self.progress.timed(name), self.progress.bar(label or name, units) as advance:
            yield advance
            self.pool.send_all(Worker.reset)
            self.pool.settle()

    def persist(self, work: Callable[[], Result]) -> Result:
        """Calls `work` again after a failure that can be mended. It skips what is stored, as on any resume."""
        retries, stored = 0, None
        while True:
            try:
                return work()
            except (WorkerLostError, DeviceMemoryError, DamagedArtifactError) as error:
                stored, before = set(self.store.keys()) if self.store else None, stored
                retries = retries + 1 if stored == before else 1
                if retries > _RETRIES_WITHOUT_PROGRESS:
                    raise
                self._mend(error)

    def _mend(self, error: Exception) -> None:
        if "pool" in self.__dict__:
            self.pool.recover()
            self.__dict__.pop("hosts", None)
            self.pool.send_all(Worker.reset)
        if isinstance(error, DeviceMemoryError):
            self._halvings += 1
            log.warning("%s; halving the micro-batch", error)
        elif isinstance(error, DamagedArtifactError) and self.store:
            log.warning("%s; computing %d damaged artifacts again", error, len(self.store.discard_damaged()))
        else:
            log.warning("%s; going on from what is stored", error)
