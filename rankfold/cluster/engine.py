"""Streams a checkpoint's layers through the workers, and carries on when one of them fails."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Self, TypeVar

import torch

from rankfold.cluster.embedding import embed
from rankfold.cluster.pool import Handle, Pool
from rankfold.cluster.start import start_pool
from rankfold.config.job import Cluster
from rankfold.data.sequences import Sequences
from rankfold.errors import DamagedArtifactError, DeviceMemoryError, InputError, WorkerLostError
from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.planning.memory import WorkerResources, Workload, choose_limits, choose_stride, compute_dtype
from rankfold.reporting.progress import Progress
from rankfold.storage.store import Store
from rankfold.workers.host import Host, tune_allocator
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
        self.halvings = 0  # of the micro-batch, one for each time a device ran out of memory

    def __enter__(self) -> Self:
        tune_allocator(scarce=self.cluster.memory is not None)
        return self

    def __exit__(self, *exception: object) -> None:
        if "pool" in self.__dict__:
            self.pool.close()

    @cached_property
    def pool(self) -> Pool:
        """Started on first use, so a finished job starts no workers."""
        location = self.store.folder.location if self.store else None
        make_worker = partial(Worker, store=location, scratch=self.cluster.scratch)
        return start_pool(self.cluster, make_worker, self._object_bytes)

    @cached_property
    def hosts(self) -> list[Host]:
        pool = self.pool
        if self.store and set(pool.fetch(pool.call_all(Worker.store_holder))) != {self.store.holder()}:
            raise InputError(
                f"store: not every worker sees {self.store.folder.location}; use a folder that all nodes "
                "share under that path, or s3:// with credentials on every node"
            )
        return pool.fetch(pool.call_all(Worker.host))

    def resources(self, sequences: int) -> list[WorkerResources]:
        """Where each worker runs, and its shard of `sequences`."""
        pool, hosts = self.pool, self.hosts
        bounds = pairwise(sequences * rank // pool.size for rank in range(pool.size + 1))
        return [
            WorkerResources(host, pool.nodes.count(node), self.cluster.memory, range(*shard))
            for host, node, shard in zip(hosts, pool.nodes, bounds, strict=True)
        ]

    def compute_dtype(self, stored: torch.dtype, gradients: bool) -> torch.dtype:
        return compute_dtype(self.pool.device, stored, gradients)

    def begin(self, workload: Workload, dtype: torch.dtype, sequences: Sequences) -> int:
        """Shards `sequences` and embeds them. Returns how many layers apart their inputs can be kept."""
        pool, strides = self.pool, []
        blueprint, tokens = workload.checkpoint.blueprint, pool.share(sequences.tokens)
        extents = {row: sample.extent for row, sample in sequences.image_samples.items()}
        for rank, resources in enumerate(self.resources(len(sequences))):
            limits = choose_limits(
                workload, resources.host, resources.cap, resources.neighbours, self.halvings
            )
            strides.append(choose_stride(workload, resources, limits))
            pool.send(rank, Worker.begin, blueprint, dtype, tokens, extents, resources.shard, limits)
        self.embed(workload.checkpoint, sequences)
        return max(strides)

    def embed(self, checkpoint: Checkpoint, sequences: Sequences) -> None:
        shards = [resources.shard for resources in self.resources(len(sequences))]
        embed(self.pool, self.store, checkpoint, sequences, shards, self.progress)

    def walk(
        self, checkpoint: Checkpoint, indices: Iterable[int], advance: Callable[[str], None]
    ) -> Iterator[tuple[int, Handle]]:
        return self.hand_out(checkpoint.layers(indices), advance)

    def hand_out(
        self, layers: Iterable[tuple[int, Weights]], advance: Callable[[str], None]
    ) -> Iterator[tuple[int, Handle]]:
        """Each layer's weights, read and sent while the workers are still busy with the layer before."""
        previous = None
        for index, weights in layers:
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
        self.progress.workers = len(self.hosts)
        with self.progress.timed(name), self.progress.bar(label or name, units) as advance:
            yield advance
            self.pool.send_all(Worker.reset)
            self.pool.settle()

    def persist(self, work: Callable[[], Result]) -> Result:
        """Calls `work` again after a failure that can be mended; it skips what is stored."""
        retries, stored, failure = 0, None, None
        while True:
            try:
                if failure:
                    self._mend(failure)
                return work()
            except (WorkerLostError, DeviceMemoryError, DamagedArtifactError) as error:
                stored, before = self._finished_work(), stored
                retries = retries + 1 if stored == before else 1
                if retries > _RETRIES_WITHOUT_PROGRESS:
                    raise
                # Its traceback would keep the failed step's tensors alive.
                failure = type(error)(*error.args)

    def _finished_work(self) -> set[str]:
        keys = self.store.keys() if self.store else ()
        return {key for key in keys if not key.startswith("digest/")}

    def _mend(self, error: Exception) -> None:
        if isinstance(error, DeviceMemoryError):
            self.halvings += 1
        remedy = (
            "halving the micro-batch" if isinstance(error, DeviceMemoryError) else "going on from the store"
        )
        log.warning("%s; %s", error, remedy)
        if "pool" in self.__dict__:
            self.pool.recover()
            self.__dict__.pop("hosts", None)
            # What the others were writing must be published before anything is judged missing.
            self.pool.fetch(self.pool.call_all(Worker.reset))
        if isinstance(error, DamagedArtifactError) and self.store:
            log.warning("%d damaged artifacts will be computed again", len(self.store.discard_damaged()))
