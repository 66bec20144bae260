"""Workers as Ray actors, one per GPU, replaced when they die or fall silent."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError

from rankfold.cluster import actor
from rankfold.cluster.pool import Handle, Pool, StateFactory, Step
from rankfold.cluster.ray_session import ray_session
from rankfold.config.job import Cluster
from rankfold.errors import InputError, RankfoldError, WorkerLostError
from rankfold.planning.checks import choose_workers

log = logging.getLogger(__name__)

# Importing torch and transformers on a cold network disk can take this long.
_START_SECONDS = 60


@dataclass
class _Member:
    handle: Any
    name: str
    node: str = ""
    steps: int = 0
    heartbeat: bytes | None = None
    heard_at: float = field(default_factory=time.monotonic)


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


class RayPool(Pool):
    def __init__(
        self, cluster: Cluster, make_state: StateFactory, object_bytes: Callable[[int], int]
    ) -> None:
        super().__init__()
        self._cluster, self._make_state = cluster, make_state
        self._members: list[_Member] = []
        with ExitStack() as stack:
            self.device, workers = choose_workers(cluster, torch.cuda.device_count())
            gpus = workers * (self.device == "cuda")
            stack.enter_context(ray_session(cluster.address, workers, gpus, object_bytes(workers)))
            stack.callback(self._dismiss_all)
            actor.send_tensors_as_arrays()
            if cluster.address is not None:
                self.device, workers = choose_workers(cluster, int(ray.cluster_resources().get("GPU", 0)))
            self._members = [self._hire() for _ in range(workers)]
            if absent := self._await_members(self._members):
                kind = self._resource
                raise InputError(
                    f"cluster.workers: {len(absent)} of {workers} workers found no free {kind} in time; the "
                    f"cluster has {ray.cluster_resources().get(kind, 0):g}. Ask for fewer, or raise "
                    "`cluster.timeout`"
                )
            self._arrange()
            self._stack = stack.pop_all()

    @property
    def _resource(self) -> str:
        return "GPU" if self.device == "cuda" else "CPU"

    def _hire(self) -> _Member:
        name = uuid.uuid4().hex
        resources = {"num_gpus": 1, "num_cpus": 0} if self.device == "cuda" else {"num_cpus": 1}
        home = os.environ.get("HOME") if self._cluster.address is None else None
        remote = ray.remote(actor.Actor).options(scheduling_strategy="SPREAD", **resources)
        return _Member(remote.remote(self._make_state, self.device, name, home), name)

    def _await_members(self, members: list[_Member]) -> list[_Member]:
        """Returns those that did not start in time. Ray itself would wait for ever, in silence."""
        waiting = {member.handle.locate.remote(): member for member in members}
        started, limit = time.monotonic(), self._cluster.timeout
        while waiting:
            ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=min(10, limit))
            for reply in ready:
                member = waiting.pop(reply)
                with _own_errors():
                    member.node, pid = ray.get(reply)
                member.heard_at = time.monotonic()
                log.info(
                    "worker %d is process %d on node %s", self._members.index(member), pid, member.node[:8]
                )
            taken = ray.cluster_resources().get(self._resource, 0) - ray.available_resources().get(
                self._resource, 0
            )
            allowance = limit + _START_SECONDS * (taken >= len(self._members))
            if time.monotonic() - started > allowance:
                break
            if waiting:
                log.info(
                    "waiting for %d workers, at most %.0f s more",
                    len(waiting),
                    started + allowance - time.monotonic(),
                )
        return list(waiting.values())

    def _arrange(self) -> None:
        self.nodes = [member.node for member in self._members]
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
        for member in self._members:
            available = torch.get_num_threads() if self._cluster.address is None else cores[member.node]
            member.handle.set_threads.remote(max(1, available // self.nodes.count(member.node)))

    def _silent(self) -> list[_Member]:
        now = time.monotonic()
        for member in self._members:
            if (heartbeat := actor.last_heartbeat(member.name)) != member.heartbeat:
                member.heartbeat, member.heard_at = heartbeat, now
        return [member for member in self._members if now - member.heard_at > self._cluster.timeout]

    def _wait(self, handles: Sequence[Handle], count: int) -> list[Handle]:
        while True:
            ready, _ = ray.wait(
                list(handles), num_returns=count, timeout=actor.HEARTBEAT_SECONDS, fetch_local=False
            )
            if len(ready) == count:
                return ready
            if silent := self._silent():
                rank = self._members.index(silent[0])
                raise WorkerLostError(f"worker {rank} has not answered for {self._cluster.timeout:g} s")

    def call(self, rank: int, step: Step, *args: Any) -> Handle:
        member = self._members[rank]
        member.steps += 1
        return member.handle.run.remote(member.steps - 1, step, *args)

    def share(self, value: Any) -> Handle:
        return ray.put(value)

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        if handles:
            self._wait(handles, len(handles))
        try:
            with _own_errors():
                return ray.get(list(handles))
        except actor.SkippedStepError:
            self._raise_cause([*self._unchecked, *handles])
            raise

    def _raise_cause(self, handles: Sequence[Handle]) -> None:
        """The failure that made a worker skip its steps says whether trying again can help."""
        self._wait(handles, len(handles))
        for handle in handles:
            with suppress(actor.SkippedStepError), _own_errors():
                ray.get(handle)

    def first_done(self, handles: Sequence[Handle]) -> int:
        return list(handles).index(self._wait(handles, 1)[0])

    def recover(self) -> None:
        """Replaces every worker that is gone. If no replacement finds room, its shard moves to the others."""
        super().recover()
        replies = {member.handle.locate.remote(): member for member in self._members}
        lost = []
        while replies:
            for member in self._silent():
                ray.kill(member.handle)
            for reply in ray.wait(list(replies), timeout=actor.HEARTBEAT_SECONDS)[0]:
                member = replies.pop(reply)
                try:
                    member.node, _ = ray.get(reply)
                except RayError:
                    lost.append(member)
        replacements = []
        for member in lost:
            self._dismiss(member)
            replacements.append(self._hire())
            self._members[self._members.index(member)] = replacements[-1]
        for member in self._await_members(replacements):
            self._dismiss(member)
            self._members.remove(member)
            log.warning("found no room for a new worker; %d go on", len(self._members))
        if not self._members:
            raise RankfoldError("every worker was lost, and the cluster has no room for new ones")
        for member in self._members:
            member.steps = 0
            member.handle.start_over.remote()
        self._arrange()

    def _dismiss(self, member: _Member) -> None:
        with suppress(RayError):
            ray.kill(member.handle)
            actor.forget_heartbeat(member.name)

    def _dismiss_all(self) -> None:
        for member in self._members:
            self._dismiss(member)

    def close(self) -> None:
        self._stack.close()
