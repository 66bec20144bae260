"""Failures of one Ray actor while its peer waits in a collective. Starting actors is slow, so one job has
all.

Killed and stopped processes are in test_chaos.py and test_signals.py, and a lost node in test_service.py.
"""

import logging
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import faults
from support.forked import forked
from support.processes import is_alive, markers
from support.simulated_device import SimulatedDevice
from support.tiny import save_model, shard_bytes

import rankfold
from rankfold.cluster import engine
from rankfold.cluster.ray_pool import RayPool
from rankfold.cluster.ray_session import ray_session
from rankfold.cluster.watchdog import Watchdog
from rankfold.errors import DeviceMemoryError, WorkerLostError
from rankfold.workers.activity import Activity, Pulse
from rankfold.workers.collectives import Collectives
from rankfold.workers.device_errors import device_errors
from rankfold.workers.stages import sweep


@pytest.fixture(scope="module")
def cluster():
    with ray_session(None, workers=2, gpus=2):
        yield {"address": "auto", "workers": 2, "device": "cuda", "timeout": 6}


@pytest.fixture(scope="module")
def troubled(cluster, corpus, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("troubled"), SimpleNamespace(log=[], groups=[], published=[])
    run.job = {
        "model": str(save_model(folder / "model", num_hidden_layers=4)),
        "output": str(folder / "out"),
        "keep": 0.6,
        "calibration": {"data": str(corpus), "samples": 7, "length": 48},
        "evaluation": {"samples": 2},
    }

    class Watched(RayPool):
        def start(self):
            super().start()
            run.groups.append([psutil.Process(pid) for pid in self.run(lambda worker: psutil.Process().pid)])
            run.published.append(markers(folder / "out.store"))
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            run.sockets = [
                socket for process in filter(is_alive, family) for socket in process.net_connections()
            ]

        def close(self):
            self._watchdog = Watchdog(cluster["timeout"])  # the hang has made the first one more patient
            try:
                if self._actors:
                    ones = self.call(0, busy)
                    run.passed_on = self.fetch([self.call(1, lambda worker, ones: float(ones.sum()), ones)])
            finally:
                super().close()

    def busy(worker):
        until = time.monotonic() + cluster["timeout"] + 3
        while time.monotonic() < until:
            result = torch.ones(2)
            time.sleep(0.05)
        return result

    plan = {1: faults.out_of_memory, 2: faults.cuda_error, 3: faults.hang}
    worker = partial(
        faults.FaultyWorker, faults=plan, folder=folder, store=f"{folder}/out.store", scratch=None
    )
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: run.log.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "make_pool", lambda cluster, _: Watched(cluster, worker))
        patch.setattr(engine.log, "handlers", [handler])
        (run.report,) = rankfold.run(run.job | {"cluster": cluster})
    return run


def test_running_out_of_memory_on_one_worker_halves_the_micro_batch(troubled):
    assert troubled.log[0].startswith("CUDA out of memory")
    assert troubled.log[0].endswith("halving the micro-batch")


def test_a_cuda_error_is_told_in_one_line(troubled):
    cause = "CUDA error: an illegal memory access was encountered"
    assert troubled.log[1] == f"a worker's GPU failed: {cause}; going on from the store"


def test_a_step_that_never_returns_is_noticed(troubled):
    assert troubled.log[2:] == ["no worker has made progress for 6 s; going on from the store"]


def test_every_failure_ends_the_whole_group(troubled):
    assert len({process.pid for group in troubled.groups for process in group}) == 4 * 2
    assert not any(is_alive(process) for group in troubled.groups[:-1] for process in group)


def test_nothing_is_lost_or_written_twice_and_no_byte_differs(troubled, tmp_path):
    final = markers(troubled.job["output"] + ".store")
    assert all(published.items() <= final.items() for published in troubled.published)
    with SimulatedDevice(gpus=2), forked(2, device="cuda"):
        (unbroken,) = rankfold.run(troubled.job | {"output": str(tmp_path / "unbroken")})
    assert shard_bytes(troubled.report.output) == shard_bytes(unbroken.output)
    assert troubled.report.samples == unbroken.samples


def test_a_private_ray_and_its_collectives_use_loopback_only(troubled):
    addresses = {a.ip for socket in troubled.sockets for a in (socket.laddr, socket.raddr) if a}
    assert len(troubled.sockets) > 10
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_more_workers_than_the_cluster_has_room_for_end_a_bounded_wait(job, cluster):
    with pytest.raises(rankfold.InputError, match="1 of 3 workers found no free CPU"):
        rankfold.run(job(cluster=cluster | {"workers": 3, "device": "cpu", "timeout": 1}))


def test_a_worker_that_waits_for_a_busy_ones_result_is_not_taken_for_silent(troubled):
    assert troubled.passed_on == [2]


def test_a_gpu_that_stays_unusable_in_this_process_ends_the_job_at_once(job, monkeypatch):
    def poisoned(*args, **kwargs):
        monkeypatch.setattr(torch, "ones", lambda *args, **kwargs: faults.cuda_error(None))
        faults.cuda_error(None)

    monkeypatch.setattr(sweep, "forward", poisoned)
    with pytest.raises(rankfold.RankfoldError, match=r"illegal memory access.*cannot use it again"):
        rankfold.run(job())


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", DeviceMemoryError),
        (
            "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(h)`",
            DeviceMemoryError,
        ),
        ("CUDA error: out of memory", DeviceMemoryError),
        ("CUDA error: uncorrectable ECC error encountered", WorkerLostError),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", WorkerLostError),
        ("shapes cannot be multiplied", RuntimeError),
    ],
)
def test_a_devices_errors_are_told_apart_by_their_remedy(message, kind):
    with pytest.raises(kind), device_errors():
        raise RuntimeError(message)


def test_a_long_operation_on_a_cpu_counts_as_progress_and_waiting_does_not():
    activity, seen = Activity(Collectives(torch.device("cpu"))), []
    with activity:
        torch.ones(1).apply_(lambda value: seen.append(activity.pulse()) or value)
    assert seen[0].computing and not activity.pulse().computing

    watchdog, idle = Watchdog(timeout=10), Pulse(5, computing=False)
    for now in range(0, 100, 4):
        watchdog.check(now, [seen[0], idle])
    for now in (100, 108):
        watchdog.check(now, [idle, idle])
    with pytest.raises(WorkerLostError, match="no worker has made progress for 10 s"):
        watchdog.check(112, [idle, idle])
    watchdog.restart(200)
    for now in (200, 215):  # a slow step gets twice as long the next time
        watchdog.check(now, [idle, idle])
    with pytest.raises(WorkerLostError, match="worker 1 has not answered"):
        watchdog.check(226, [idle, None])
