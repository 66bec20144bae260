"""Workers in real processes with real collectives, without the seconds that a Ray actor takes to start."""

import gc
import multiprocessing
import pickle
import tempfile
import traceback
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from ray import cloudpickle

from rankfold.cluster import engine
from rankfold.cluster.pool import Pool
from rankfold.errors import WorkerLostError
from rankfold.models import tensor_files
from support.simulated_device import SimulatedDevice

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [__name__, "rankfold.coordinator.pipeline", "transformers.models.llama.modeling_llama"]
)


def _serve(pipe, make_worker, device, simulated, blind):
    with ExitStack() as stack:
        gpu = stack.enter_context(SimulatedDevice()) if simulated else None
        if blind:
            stack.enter_context(patch.object(tensor_files, "_identity", side_effect=FileNotFoundError))
        worker = cloudpickle.loads(make_worker)(device)
        worker.simulated_gpu = gpu
        gc.freeze()
        while True:
            step, args = pickle.loads(pipe.recv_bytes())
            try:
                result = worker(step, *args)
                result = result.cpu() if isinstance(result, torch.Tensor) else result
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send_bytes(cloudpickle.dumps(result))


def _same(value):
    return value


class ForkedPool(Pool):
    """`nodes` names each worker's pretended node. Those on a `blind` one cannot see any checkpoint."""

    def __init__(self, make_worker, nodes, device="cpu", blind=(), before_closing=None):
        self.device, self.nodes = device, list(nodes)
        self._make_worker, self._blind, self._before_closing = make_worker, blind, before_closing
        self._folder, self._members = tempfile.TemporaryDirectory(), []

    def start(self):
        for node in self.nodes:
            ours, theirs = _PROCESSES.Pipe()
            settings = (
                cloudpickle.dumps(self._make_worker),
                self.device,
                self.device == "cuda",
                node in self._blind,
            )
            process = _PROCESSES.Process(target=_serve, args=(theirs, *settings), daemon=True)
            process.start()
            theirs.close()
            self._members.append((process, ours, ThreadPoolExecutor(1)))
        self._join(["127.0.0.1"] * self.size, self._folder.name)

    def stop(self):
        members, self._members = self._members, []
        for process, _, _ in members:
            process.kill()
        for process, _, thread in members:
            process.join()
            thread.shutdown()

    def close(self):
        if self._before_closing and self._members:
            self._before_closing(self)
        self.stop()
        self._folder.cleanup()

    def call(self, worker, step, *args):
        _, pipe, thread = self._members[worker]

        def exchange():
            values = [arg.result() if isinstance(arg, Future) else arg for arg in args]
            try:
                pipe.send_bytes(cloudpickle.dumps((step, values)))
                result = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                raise WorkerLostError(f"worker {worker} was lost") from None
            if isinstance(result, Exception):
                raise result
            return result

        return thread.submit(exchange)

    def supply(self, value):
        return partial(_same, value)

    def fetch(self, handles):
        ended, waiting = wait(handles, timeout=300, return_when=FIRST_EXCEPTION)
        for handle in ended:
            handle.result()
        assert not waiting, "the workers wait for each other"
        return [handle.result() for handle in handles]


@contextmanager
def forked(nodes, **settings):
    """Whatever starts workers inside gets these. `nodes` is their number on one node, or a letter for
    each."""
    nodes = "a" * nodes if isinstance(nodes, int) else nodes
    with patch.object(engine, "make_pool", lambda cluster, make: ForkedPool(make, nodes, **settings)):
        yield
