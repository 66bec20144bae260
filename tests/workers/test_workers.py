"""One worker in process against several on Ray. Starting Ray is slow, so the tests share one."""

from functools import partial

import psutil
import pytest
import torch
from support.tiny import logits_of

import rankfold
from rankfold.cluster import engine
from rankfold.cluster.in_process import InProcessPool
from rankfold.cluster.ray_pool import RayPool
from rankfold.cluster.ray_session import ray_session
from rankfold.config.job import Cluster
from rankfold.storage.store import Store
from rankfold.workers.worker import Worker


@pytest.fixture(scope="module")
def actors():
    with ray_session(None, workers=3, gpus=0, object_bytes=200_000_000):
        pool = RayPool(
            Cluster(workers=3, device="cpu"), partial(Worker, store=None, scratch=None), lambda _: 0
        )
        yield pool
        pool.close()


@pytest.fixture
def run_on(actors, monkeypatch):
    """Runs a job on some of the shared actors. `sees` is the store that they are given."""

    def run(fields, workers, nodes=None, sees=None):
        pool = RayPool.__new__(RayPool)
        pool.__dict__ = actors.__dict__ | {"_members": actors._members[:workers], "close": lambda: None}
        pool.nodes = nodes or actors.nodes[:workers]
        actors.fetch(
            [actors.call(rank, _use_store, sees or fields["output"] + ".store") for rank in range(workers)]
        )
        with monkeypatch.context() as patch:
            patch.setattr(engine, "start_pool", lambda *args: pool)
            return rankfold.run(fields)[0]

    def _use_store(worker, location):
        worker._store = Store(location)

    return run


def statistics_in(output):
    store = Store(f"{output}.store")
    return {key: store.read(key).tensors for key in store.keys() if key.startswith("statistics")}  # noqa: SIM118


def test_a_private_ray_listens_on_loopback_only(actors):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    addresses = {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address}
    assert len(sockets) > 10
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    ("samples", "workers", "nodes"), [(7, 2, None), (7, 3, None), (7, 3, ["a", "b", "a"]), (2, 3, None)]
)
def test_statistics_do_not_depend_on_the_workers(job, corpus, run_on, tmp_path, samples, workers, nodes):
    fields = job(method="io-svd", calibration={"data": str(corpus), "samples": samples, "length": 48})
    rankfold.run(fields)
    run_on(fields | {"output": str(tmp_path / "many")}, workers, nodes)
    one, many = statistics_in(tmp_path / "out"), statistics_in(tmp_path / "many")
    assert len(one) == 8
    assert one.keys() == many.keys()
    for key, sums in one.items():
        for name, expected in sums.items():
            assert (many[key][name] - expected).norm() <= 1e-5 * expected.norm(), name


@pytest.mark.parametrize("nodes", ["a", "aaa", "aba", "abc", "aabbbbcc"])
def test_slices_join_to_the_bits_of_a_plain_reduction(nodes):
    pool, seeded = (
        InProcessPool(partial(Worker, store=None, scratch=None), "cpu"),
        torch.Generator().manual_seed(0),
    )
    pool.nodes, shapes = list(nodes), {"count": [1], "triangle": [23], "cross": [5, 3]}
    parts = [{name: torch.randn(shape, generator=seeded) for name, shape in shapes.items()} for _ in nodes]
    parts[1:2] = [{}] * (len(nodes) > 1)  # of a worker without sequences
    slices = pool.reduce_in_slices(Worker.add_up, Worker.add_up_slice, parts)
    assert len(slices) == max(map(nodes.count, nodes))
    whole = pool.reduce(Worker.add_up, parts, 0)
    torch.testing.assert_close(pool.call(0, Worker.joined, slices), whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "io-svd"},
        {"method": "auto"},
        {"method": "ftc", "options": {"prune_rate": 0.3}},
        {"method": "io-ftc", "options": {"prune_rate": 0.3}},
        {"refine": True, "options": {"refine_steps": 6}},
        {"method": "io-svd", "precision": "remap"},
    ],
    ids=str,
)
def test_one_and_two_workers_agree_to_rounding(job, corpus, run_on, tmp_path, fields):
    calibration = {"data": str(corpus), "samples": 17, "length": 96}
    fields = job(calibration=calibration, evaluation={"samples": 5}, **fields)
    (one,), two = rankfold.run(fields), run_on(fields | {"output": str(tmp_path / "two")}, 2)
    assert two.perplexity["held-out"].dense == pytest.approx(one.perplexity["held-out"].dense, rel=1e-5)
    assert two.perplexity["held-out"].compressed == pytest.approx(
        one.perplexity["held-out"].compressed, rel=1e-3
    )
    expected, found = (logits_of(rankfold.load(report.output)) for report in (one, two))
    assert torch.dist(expected, found) < 0.02 * expected.norm()


def test_no_step_runs_after_one_that_failed_or_lacked_its_argument(actors, tmp_path):
    def fail(worker):
        raise rankfold.InputError("the cause")

    def publish(worker, name, *parts):
        (tmp_path / name).touch()

    failed = actors.call(0, fail)
    actors.send(0, publish, "after the failure")
    actors.send(1, publish, "with its result", failed)
    actors.send(1, publish, "after the gap")
    with pytest.raises(rankfold.InputError, match="the cause"):
        actors.settle()
    actors.recover()
    actors.fetch(actors.call_all(publish, "after recovery"))
    assert [path.name for path in tmp_path.iterdir()] == ["after recovery"]


def test_a_store_that_the_workers_cannot_see_is_refused_before_any_work(job, run_on, tmp_path):
    with pytest.raises(rankfold.InputError, match="not every worker sees"):
        run_on(job(), 2, sees=str(tmp_path / "their-own-disk"))
    assert not statistics_in(tmp_path / "out")


def test_more_workers_than_the_cluster_has_room_for_end_a_bounded_wait(job, actors):
    with pytest.raises(rankfold.InputError, match="2 of 2 workers found no free GPU"):
        rankfold.run(job(cluster={"address": "auto", "workers": 2, "device": "cuda", "timeout": 1}))


def test_more_gpus_than_this_machine_has_are_refused(job):
    with pytest.raises(rankfold.InputError, match="need a GPU each"):
        rankfold.run(job(cluster={"device": "cuda", "workers": torch.cuda.device_count() + 1}))
