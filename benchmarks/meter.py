"""The processor time that each process spends between the points where the workers wait for each other.

Those points are the collectives and the ends of steps. What runs behind the computation, such as reading
weights and writing shards, is made to run in line and so counts in full. The workers share one core,
and take turns on it from one point to the next, so that none loses its caches to another in mid-product.
"""

import fcntl
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from rankfold.cluster import engine
from rankfold.cluster.ray_pool import RayPool
from rankfold.workers import background, transfers
from rankfold.workers.sequential import bases
from rankfold.workers.worker import Worker


class _InLine:
    def __init__(self, workers):
        pass

    def submit(self, task, *args):
        future = Future()
        future.set_result(task(*args))
        return future

    def shutdown(self, **options):
        pass


class MeteredWorker(Worker):
    def __init__(self, *args, **settings):
        for module in (background, transfers, bases):
            module.ThreadPoolExecutor = _InLine
        for name in ("all_reduce", "reduce", "broadcast", "all_gather"):
            setattr(dist, name, partial(self._between, getattr(dist, name)))
        super().__init__(*args, **settings)
        self.seconds, self._place, self._since = Counter(), None, 0
        self._core = Path(f"{settings['store']}.turn").open("w")  # noqa: SIM115

    def _start(self, place):
        fcntl.flock(self._core, fcntl.LOCK_EX)
        self._place, self._since = place, time.process_time()

    def _stop(self):
        self.seconds[self._place] += time.process_time() - self._since
        fcntl.flock(self._core, fcntl.LOCK_UN)

    def _between(self, collective, *args):
        self._stop()
        collective(*args)
        self._start((*self._place[:2], self._place[2] + 1))

    def timed(self, turn, step, *args):
        if step is Worker.join:  # the workers wait for each other inside it
            return step(self, *args)
        self._start((*turn, 0))
        try:
            return step(self, *args)
        finally:
            self._stop()


class MeteredPool(RayPool):
    """It outlives the jobs, so that one can warm it up for another."""

    def __init__(self, cluster, store):
        super().__init__(cluster, partial(MeteredWorker, store=store, scratch=None))
        self._turn, self._stage, self.waited = 0, lambda: "start", 0
        super().start()

    def call(self, worker, step, *args):
        return super().call(worker, MeteredWorker.timed, (self._turn, self._stage()), step, *args)

    def fetch(self, handles):
        """Ray's threads poll while the coordinator waits, for longer the fewer cores there are."""
        started, self._turn = time.process_time(), self._turn + 1
        try:
            return super().fetch(handles)
        finally:
            self.waited += time.process_time() - started

    def start(self):
        pass

    def close(self):
        pass

    def end(self):
        super().close()

    @contextmanager
    def serving(self):
        """Yields a dict, which gets the critical path by stage, and the seconds of all workers together."""
        self.run(lambda worker: worker.seconds.clear())
        found, self.waited, started, stage = {}, 0, time.process_time(), engine.Engine.stage

        def named(own, name, *args):
            self._stage = lambda: name
            return stage(own, name, *args)

        with patch.object(engine, "make_pool", lambda *_: self), patch.object(engine.Engine, "stage", named):
            yield found
        path = Counter(coordinator=time.process_time() - started - self.waited)
        seconds = self.run(lambda worker: worker.seconds)
        for place in set().union(*seconds):
            path[place[1]] += max(own[place] for own in seconds)
        found |= {"path": dict(path), "workers": sum(own.total() for own in seconds)}
