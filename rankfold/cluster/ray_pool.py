"""Workers as Ray actors, one per GPU. Ray places, starts and watches them."""

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError

from rankfold.cluster.actor import Actor, Earlier, send_tensors_as_arrays
from rankfold.cluster.pool import Handle, MakeWorker, Pool, Step
from rankfold.cluster.ray_session import ray_session
from rankfold.cluster.watchdog import Watchdog
from rankfold.config.job import Cluster
from rankfold.errors import InputError, RankfoldError, WorkerLostError
from rankfold.planning.checks import choose_workers

log = logging.getLogger(__name__)

# Importing torch and transformers on a cold network disk can take this long.
_START_SECONDS = 60
_PULSE_SECONDS = 1.0


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if getattr(cause, "actor_init_failed", False):
            raise RankfoldError(f"a worker could not start: {str(cause).strip().splitlines()[-1]}") from None
        if isinstance(cause, RayActorError | ObjectLostError | ray.exceptions.OutOfMemoryError):
            raise WorkerLostError(f"a worker was lost: {str(cause).splitlines()[0]}") from None
        if isinstance(cause, RankfoldError | OSError):
            raise cause from None
        raise


def _get(reference: Any) -> Any:
    with _own_errors():
        return ray.get(reference)


class RayPool(Pool):
    def __init__(self, cluster: Cluster, make_worker: MakeWorker) -> None:
        self._cluster, self._make_worker, self._watchdog = cluster, make_worker, Watchdog(cluster.timeout)
        self._actors: list[Any] = []
        self.nodes = []
        with ExitStack() as stack:
            self.device, self._wanted = choose_workers(cluster, torch.cuda.device_count())
            address = None if cluster.is_here else cluster.address
            stack.enter_context(ray_session(address, self._wanted, self._wanted * (self.device == "cuda")))
            send_tensors_as_arrays()
            if address:
                self.device, self._wanted = choose_workers(
                    cluster, int(ray.cluster_resources().get("GPU", 0))
                )
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rankfold-"))
            self._stack = stack.pop_all()

    @property
    def _resource(self) -> str:
        return "GPU" if self.device == "cuda" else "CPU"

    def start(self) -> None:
        needs = {"num_gpus": 1, "num_cpus": 0} if self.device == "cuda" else {"num_cpus": 1}
        home = os.environ.get("HOME") if self._cluster.is_here else None
        actor = Actor.options(scheduling_strategy="SPREAD", **needs)  # type: ignore[attr-defined]
        self._actors = [actor.remote(self._make_worker, self.device, home) for _ in range(self._wanted)]
        places = self._locate()
        if len(places) < self._wanted:
            self._go_on_with(list(places))
        self.nodes, addresses, processes = map(list, zip(*map(places.get, self._actors), strict=True))
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
        neighbours = Counter(self.nodes)
        for number, (actor, node) in enumerate(zip(self._actors, self.nodes, strict=True)):
            log.info("worker %d is process %d on node %s", number, processes[number], node[:8])
            available = torch.get_num_threads() if self._cluster.is_here else cores[node]
            actor.set_threads.remote(max(1, available // neighbours[node]))
        here = set(self.nodes) == {ray.get_runtime_context().get_node_id()}
        self._join(addresses, self._folder if here else None)

    def _locate(self) -> dict[Any, Any]:
        """Each actor that starts in time, with its place. Ray itself would wait for ever, in silence."""
        waiting, places = {actor.locate.remote(): actor for actor in self._actors}, {}
        started, limit = time.monotonic(), self._cluster.timeout
        while True:
            for reply in ray.wait(list(waiting), num_returns=len(waiting), timeout=min(10, limit))[0]:
                places[waiting.pop(reply)] = _get(reply)
            all_, free = (
                r.get(self._resource, 0) for r in (ray.cluster_resources(), ray.available_resources())
            )
            # An actor that has its resources is only slow to import.
            left = started + limit + _START_SECONDS * (all_ - free > len(places)) - time.monotonic()
            if not waiting or left < 0:
                return places
            log.info("waiting for %d workers, at most %.0f s more", len(waiting), left)

    def _go_on_with(self, started: list[Any]) -> None:
        if not self.nodes:  # the first group
            total = ray.cluster_resources().get(self._resource, 0)
            raise InputError(
                f"cluster.workers: {self._wanted - len(started)} of {self._wanted} workers found no free "
                f"{self._resource} in time; the cluster has {total:g}. "
                "Ask for fewer, or raise `cluster.timeout`"
            )
        if not started:
            raise RankfoldError("every worker was lost, and the cluster has no room for new ones")
        log.warning(
            "found no room for %d of the workers; %d go on", self._wanted - len(started), len(started)
        )
        for actor in self._actors:
            if actor not in started:
                ray.kill(actor)
        self._actors, self._wanted = started, len(started)

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        for actor in actors:
            with suppress(RayError):
                ray.kill(actor)

    def close(self) -> None:
        with self._stack:
            self.stop()

    def call(self, worker: int, step: Step, *args: Any) -> Handle:
        return self._actors[worker].run.remote(
            step, *(Earlier(arg) if isinstance(arg, ray.ObjectRef) else arg for arg in args)
        )

    def supply(self, value: Any) -> Callable[[], Any]:
        return partial(_get, ray.put(value))

    def _as_they_end(self, handles: Sequence[Handle]) -> Iterator[Handle]:
        pending, asked = list(handles), list[Handle]()
        self._watchdog.restart(time.monotonic())
        while pending:
            ended, pending = ray.wait(pending, timeout=_PULSE_SECONDS)
            yield from ended
            if ended:
                self._watchdog.restart(time.monotonic())
                continue
            if asked:
                answered = ray.wait(asked, num_returns=len(asked), timeout=0)[0]
                self._watchdog.check(time.monotonic(), [_get(a) if a in answered else None for a in asked])
                if len(answered) < len(asked):
                    continue
            asked = [actor.pulse.remote() for actor in self._actors]

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        results = {handle: _get(handle) for handle in self._as_they_end(handles)}
        return [results[handle] for handle in handles]
