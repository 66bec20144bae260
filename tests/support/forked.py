"""Workers in real processes with real collectives, without the seconds that a Ray actor takes to start."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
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


# Processes whose pool has closed. A new one takes as long to warm up as its share of a tiny job.
_IDLE = []


def _serve_one_pool(pipe, folder, make_worker, device, blind):
    os.chdir(folder)
    with ExitStack() as stack:
        gpu = stack.enter_context(SimulatedDevice()) if device == "cuda" else None
        if blind:
            stack.enter_context(patch.object(tensor_files, "_identity", side_effect=FileNotFoundError))
        worker = make_worker(device)
        worker.simulated_gpu = gpu
        while call := pickle.loads(pipe.recv_bytes()):
            try:
                result = worker(*call)
                result = result.cpu() if isinstance(result, torch.Tensor) else result
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send_bytes(cloudpickle.dumps(result))
        worker.close()
    if dist.is_initialized():
        dist.destroy_process_group()


def _serve(pipe):
    gc.freeze()
    while True:
        _serve_one_pool(pipe, *pickle.loads(pipe.recv_bytes()))
        pipe.send("idle")


def _new_process():
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _release(pipe):
    pipe.send(None)
    return pipe.recv()


def _same(value):
    return value


class ForkedPool(Pool):
    """`nodes` names each worker's pretended node. Those on a `blind` one cannot see any checkpoint."""

    def __init__(self, make_worker, nodes, device="cpu", blind=(), before_closing=None):
        self.device, self.nodes = device, list(nodes)
        self._make_worker, self._blind, self._before_closing = make_worker, blind, before_closing
        self._folder, self._members = tempfile.TemporaryDirectory(), []

    def start(self):
        _IDLE[:] = [(process, pipe) for process, pipe in _IDLE if process.is_alive()]
        for node in self.nodes:
            process, pipe = _IDLE.pop() if _IDLE else _new_process()
            settings = Path.cwd(), self._make_worker, self.device, node in self._blind
            pipe.send_bytes(cloudpickle.dumps(settings))
            self._members.append((process, pipe, ThreadPoolExecutor(1)))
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
        replies = [thread.submit(_release, pipe) for _, pipe, thread in self._members]
        if not wait(replies, timeout=10).not_done and not any(reply.exception() for reply in replies):
            _IDLE.extend((process, pipe) for process, pipe, _ in self._members)
            self._members = []
        self.stop()
        self._folder.cleanup()

    def call(self, worker, step, *args):
        _, pipe, thread = self._members[worker]

        def exchange():
            values = [arg.result() if isinstance(arg, Future) else arg for arg in args]
            try:
                pipe.send_bytes(cloudpickle.dumps((step, *values)))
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
