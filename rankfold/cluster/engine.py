"""Runs stages on a group of workers. Any failure ends the group, and a new one goes on from the store."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Self

import torch

from rankfold.cluster.feeder import Feeder
from rankfold.cluster.pool import Pool
from rankfold.cluster.start import make_pool
from rankfold.config.job import Cluster
from rankfold.data.sequences import Sequences
from rankfold.errors import (
    DamagedArtifactError,
    DeviceMemoryError,
    InputError,
    RankfoldError,
    WorkerLostError,
)
from rankfold.models.checkpoint import Checkpoint
from rankfold.planning.memory import WorkerResources, Workload, choose_limits, choose_stride, compute_dtype
from rankfold.reporting.progress import Progress
from rankfold.storage.store import Store
from rankfold.workers.host import tune_allocator
from rankfold.workers.worker import OWN, Worker

log = logging.getLogger(__name__)

_RETRIES_WITHOUT_PROGRESS = 5


class Engine:
    def __init__(self, cluster: Cluster, store: Store | None, progress: Progress) -> None:
        self.cluster, self.store, self.progress = cluster, store, progress
        self.halvings = 0  # of the micro-batch, one for each time a device ran out of memory
        self._pool: Pool | None = None
        self._feeder: Feeder | None = None  # while a group runs

    def __enter__(self) -> Self:
        tune_allocator(scarce=self.cluster.memory is not None)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            self._pool.close()

    def _group(self) -> tuple[Pool, Feeder]:
        """Started on first use, so a finished job starts no workers."""
        location = self.store.folder.location if self.store else None
        if self._pool is None:
            settings = self.cluster.model_dump(include={"scratch", "device_memory"})
            self._pool = make_pool(self.cluster, partial(Worker, store=location, **settings))
        if self._feeder is None:
            self._pool.start()
            if self.store and set(self._pool.run(Worker.store_holder)) != {self.store.holder()}:
                raise InputError(
                    f"store: not every worker sees {location}; use a folder that all nodes share under that "
                    "path, or s3:// with credentials on every node"
                )
            self._feeder = Feeder(self._pool)
        return self._pool, self._feeder

    def _end_group(self) -> None:
        self._feeder = None
        if self._pool:
            self._pool.stop()

    @property
    def pool(self) -> Pool:
        return self._group()[0]

    @property
    def feeder(self) -> Feeder:
        return self._group()[1]

    def resources(self, sequences: int) -> list[WorkerResources]:
        """Where each worker runs, and its shard of `sequences`."""
        pool = self.pool
        bounds = pairwise(sequences * worker // pool.size for worker in range(pool.size + 1))
        return [
            WorkerResources(host, pool.nodes.count(node), self.cluster.memory, range(*shard))
            for host, node, shard in zip(pool.hosts, pool.nodes, bounds, strict=True)
        ]

    def compute_dtype(self, stored: torch.dtype, gradients: bool) -> torch.dtype:
        return compute_dtype(self.pool.device, stored, gradients)

    def use_model(self, checkpoint: Checkpoint, dtype: torch.dtype, side: str = OWN) -> None:
        self.feeder.open(checkpoint)
        self.pool.run(Worker.use_model, side, checkpoint.id, dtype)

    def begin(self, workload: Workload, sequences: Sequences) -> int:
        """Shards `sequences`. Returns how many layers apart their inputs can be kept."""
        extents = {row: sample.extent for row, sample in sequences.image_samples.items()}
        strides, arguments = [], {}
        for worker, own in enumerate(self.resources(len(sequences))):
            limits = choose_limits(workload, own.host, own.cap, own.neighbours, self.halvings)
            strides.append(choose_stride(workload, own, limits))
            arguments[worker] = sequences.tokens, extents, own.shard, limits
        self.pool.run_each(Worker.begin, arguments)
        return max(strides)

    @contextmanager
    def stage(self, name: str, units: int, label: str | None = None) -> Iterator[Callable[[str], None]]:
        """When it ends, everything that the workers published is in the store, or the workers have ended."""
        self.progress.workers = self.pool.size
        try:
            with self.progress.timed(name), self.progress.bar(label or name, units) as advance:
                yield advance
                self.pool.run(Worker.end_stage)
        except BaseException:
            self._end_group()
            raise

    def persist[Result](self, work: Callable[[], Result]) -> Result:
        """Calls `work` again after a failure that can be mended; it skips what is stored."""
        retries, stored, failure = 0, None, None
        while True:
            try:
                if failure:
                    self._recover(failure)
                return work()
            except (WorkerLostError, DeviceMemoryError, DamagedArtifactError) as error:
                stored, before = self._finished_work(), stored
                retries = retries + 1 if stored == before else 1
                if retries > _RETRIES_WITHOUT_PROGRESS:
                    raise RankfoldError(f"{error}; {retries} tries in a row got no further") from None
                # Its traceback would keep the failed step's tensors alive.
                failure = type(error)(*error.args)

    def _finished_work(self) -> set[str]:
        keys = self.store.keys() if self.store else ()
        return {key for key in keys if not key.startswith("digest/")}

    def _recover(self, error: Exception) -> None:
        short = isinstance(error, DeviceMemoryError)
        self.halvings += short
        log.warning("%s; %s", error, "halving the micro-batch" if short else "going on from the store")
        if self._pool:
            self._end_group()
            gc.collect()  # a streamed model refers to itself, and in this process may hold the head
            self._group()  # by which time the old workers have ended, and publish nothing more
        if isinstance(error, DamagedArtifactError) and self.store:
            log.warning("%d damaged artifacts will be computed again", len(self.store.discard_damaged()))
