"""One worker in process against several that meet in collectives."""

import json
import random

import pytest
import torch
from support.forked import ForkedPool, forked
from support.tiny import logits_of, save_model, shard_bytes, tensors_of

import rankfold
from rankfold.cluster import digests
from rankfold.coordinator import export
from rankfold.models.checkpoint import Checkpoint
from rankfold.storage.hashing import file_digest
from rankfold.storage.store import Store
from rankfold.workers.weights import ByteLayout, Request
from rankfold.workers.worker import Worker

TABLES = ["all", "embedding", "head"]
JOBS = {
    "svd-llm": {"method": "svd-llm"},
    "io-svd": {"method": "io-svd"},
    "auto": {"method": "auto"},
    "ftc": {"method": "ftc", "options": {"prune_rate": 0.3}},
    "io-ftc": {"method": "io-ftc", "options": {"prune_rate": 0.3}},
    "refine": {"refine": True, "options": {"refine_steps": 6}},
    "remap": {"method": "io-svd", "precision": "remap"},
}


def run_on(fields, nodes, **settings):
    with forked(nodes, **settings):
        return rankfold.run(fields | {"output": f"{fields['output']}-{nodes}"})[0]


def statistics_in(output):
    store = Store(f"{output}.store")
    return {key: store.read(key).tensors for key in store.keys() if key.startswith("statistics")}  # noqa: SIM118


def assert_agree(one, many):
    alone, together = one.perplexity["held-out"], many.perplexity["held-out"]
    assert together.dense == pytest.approx(alone.dense, rel=1e-5)
    assert together.compressed == pytest.approx(alone.compressed, rel=1e-3)
    assert together.drift == pytest.approx(alone.drift, rel=1e-2)
    expected, found = (logits_of(rankfold.load(report.output)) for report in (one, many))
    assert torch.dist(expected, found) < 0.02 * expected.norm()


@pytest.mark.parametrize(("samples", "nodes"), [(7, 2), (7, "aba"), (2, 3), (7, 8)])
def test_statistics_do_not_depend_on_the_workers(job, corpus, samples, nodes):
    fields = job(method="io-svd", calibration={"data": str(corpus), "samples": samples, "length": 48})
    one, many = (statistics_in(report.output) for report in (rankfold.run(fields)[0], run_on(fields, nodes)))
    assert len(one) == 8
    assert one.keys() == many.keys()
    for key, sums in one.items():
        for name, expected in sums.items():
            assert (many[key][name] - expected).norm() <= 1e-5 * expected.norm(), name


@pytest.mark.parametrize(
    ("name", "workers", "samples"),
    [
        *((name, 2, 17) for name in JOBS),
        ("auto", 3, 17),
        ("auto", 8, 17),
        ("auto", 8, 5),
        ("refine", 8, 5),
        ("remap", 3, 2),
    ],
)
def test_any_number_of_workers_agrees_with_one_to_rounding(job, corpus, name, workers, samples):
    calibration = {"data": str(corpus), "samples": samples, "length": 96}
    fields = job(calibration=calibration, evaluation={"samples": 5}, **JOBS[name])
    assert_agree(rankfold.run(fields)[0], run_on(fields, workers))


@pytest.mark.parametrize(
    ("name", "nodes", "blind"), [("auto", "aabbb", "b"), ("remap", "ab", "a"), ("svd-llm", "ab", "ab")]
)
def test_a_node_that_cannot_see_the_checkpoint_is_streamed_to(job, tmp_path, name, nodes, blind):
    fields = job(evaluation={"samples": 3}, **JOBS[name])
    streamed = run_on(fields, nodes, blind=blind)
    seeing = run_on(fields | {"output": str(tmp_path / "seeing")}, nodes)
    assert shard_bytes(streamed.output) == shard_bytes(seeing.output)
    assert (streamed.perplexity, streamed.samples) == (seeing.perplexity, seeing.samples)
    assert_agree(rankfold.run(fields)[0], streamed)


@pytest.mark.parametrize(
    ("fields", "nodes"),
    [
        ({"precision": "int4", "keep": 0.1}, 8),
        ({"precision": "auto", "keep": 0.16, "targets": TABLES}, "abb"),
    ],
)
def test_rounding_by_rows_is_as_good_as_on_one_worker(job, fields, nodes):
    """A tie that falls the other way changes the rest of its row, so the codes themselves may differ."""
    fields = job(evaluation={"samples": 16}, **fields)
    one, many = rankfold.run(fields)[0], run_on(fields, nodes, blind="b")
    assert many.bytes == one.bytes
    assert many.perplexity["held-out"].kl == pytest.approx(one.perplexity["held-out"].kl, rel=0.05)


def test_experts_are_fused_after_their_slices_are_gathered(job, tmp_path):
    model = save_model(tmp_path / "model", "mixtral", num_local_experts=4, intermediate_size=24)
    fields = job(model=model, evaluation={"samples": 3})
    assert_agree(rankfold.run(fields)[0], run_on(fields, 3))


@pytest.mark.parametrize("seed", range(4))
def test_the_slices_of_a_layer_cover_its_bytes_once(tmp_path, seed):
    draw = random.Random(seed)
    shape = {
        "intermediate_size": draw.randrange(5, 99),
        "dtype": draw.choice([torch.float32, torch.bfloat16]),
    }
    checkpoint, count = Checkpoint(str(save_model(tmp_path, shard_size="30kB", **shape))), draw.randint(2, 9)
    layouts = [ByteLayout(checkpoint, Request(checkpoint.layer(1), number, count)) for number in range(count)]
    slices = [layout.read_own() for layout in layouts]
    assert max(map(len, slices)) - min(map(len, slices)) <= 1
    expected = {name: tensor for name, tensor in tensors_of(tmp_path).items() if ".layers.1." in name}
    torch.testing.assert_close(layouts[0].views(torch.cat(slices)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["auto", "svd-llm", "remap"])
def test_the_workers_write_the_shards_and_take_the_checksums(job, monkeypatch, name):
    """The coordinator's copies of these functions would fail."""
    monkeypatch.setattr(digests, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(digests, "file_digest", None)
    left, deal = [], export.in_rounds
    monkeypatch.setattr(
        export, "in_rounds", lambda tasks, workers: left.extend(tasks) or deal(tasks, workers)
    )
    monkeypatch.setattr(export.stage, "write_shard", None)
    output = Store(run_on(job(evaluation={"samples": 1}, **JOBS[name]), 2).output).folder.path
    assert left == [(0, [])]  # the embedding's shard; the layers' were written behind their fits
    files = json.loads((output / "rankfold-manifest.json").read_text())["files"]
    assert {name: file_digest(output / name) for name in files} == files


def test_a_store_that_the_workers_cannot_see_is_refused_before_any_work(job, tmp_path, monkeypatch):
    def elsewhere(device):
        return Worker(device, str(tmp_path / "their-own-disk"), None)

    monkeypatch.setattr("rankfold.cluster.engine.make_pool", lambda *args: ForkedPool(elsewhere, "ab"))
    with pytest.raises(rankfold.InputError, match="not every worker sees"):
        rankfold.run(job())
    assert not statistics_in(tmp_path / "out")


def test_more_gpus_than_this_machine_has_are_refused(job):
    with pytest.raises(rankfold.InputError, match="need a GPU each"):
        rankfold.run(job(cluster={"device": "cuda", "workers": torch.cuda.device_count() + 1}))
