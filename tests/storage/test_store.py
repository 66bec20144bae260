import errno
import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import zarr
from support.processes import markers
from support.tiny import edit_weights, shard_bytes, write_corpus, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.coordinator import pipeline
from rankfold.errors import DamagedArtifactError, WorkerLostError
from rankfold.storage import folder as folders
from rankfold.storage.disk import DiskFolder
from rankfold.storage.store import Artifact, Store
from rankfold.workers.stages import sweep

DAMAGE = {
    "deleted": Path.unlink,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "one bit": lambda path: path.write_bytes(bytes([(data := path.read_bytes())[0] ^ 1]) + data[1:]),
}


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def test_every_dtype_comes_back_as_written(tmp_path):
    tensors = {
        str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in (torch.bfloat16, torch.half, torch.int8)
    }
    tensors["empty"] = torch.empty(0)
    store = Store(str(tmp_path))
    store.write("kind/key", Artifact(tensors, {"z": 1, "a": [None]}))
    found = store.read("kind/key")
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0)
    assert found.facts == {"z": 1, "a": [None]}


def test_zarr_alone_reads_an_artifact_and_small_tensors_share_an_array(tmp_path):
    tensors = {
        "a": torch.ones(3, 2),
        "b": torch.zeros(2),
        "large": torch.arange(5_000_000, dtype=torch.int32),
    }
    store = Store(str(tmp_path))
    store.write("kind/key", Artifact(tensors))
    torch.testing.assert_close(store.read("kind/key").tensors, tensors, rtol=0, atol=0)
    group = zarr.open_group(next(tmp_path.rglob("*.zarr")), mode="r")
    assert sorted(group) == ["large", "small-float32"]
    assert group["small-float32"][...].tolist() == [1] * 6 + [0] * 2
    assert (group["large"][-1], group["large"].nchunks) == (4_999_999, 2)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_of_an_artifact_never_gives_other_values(tmp_path, damage):
    store, values = Store(str(tmp_path)), torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    store.write("kind/key", Artifact({"values": values}, {"count": 7}))
    # The group's own metadata is never read.
    needed = [path for path in files_in(tmp_path) if not path.parent.name.endswith(".zarr")]
    assert len(needed) == 3
    for path in needed:
        whole = path.read_bytes()
        DAMAGE[damage](path)
        with pytest.raises(DamagedArtifactError):
            store.read("kind/key")
        path.write_bytes(whole)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_artifacts_alone_are_computed_again(job, tmp_path, damage):
    rankfold.run(job())
    store, expected = tmp_path / "out.store", shard_bytes(tmp_path / "out")
    before = markers(store)
    for kind in ("statistics", "fitted"):
        DAMAGE[damage](next(path for path in files_in(store / "artifacts" / kind) if "c" in path.parts[-3:]))
    shutil.rmtree(tmp_path / "out")
    rankfold.run(job())
    assert shard_bytes(tmp_path / "out") == expected
    again = [key.split("/")[0] for key, written in markers(store).items() if before[key] != written]
    assert sorted(again) == ["fitted", "statistics"]


@pytest.mark.parametrize("changed", ["weights", "data"])
def test_a_change_under_the_same_path_reuses_nothing(job, llama, tmp_path, changed):
    model, text = shutil.copytree(llama, tmp_path / "model"), write_corpus(tmp_path / "text.txt")
    fields = job(model=model, calibration={"data": str(text), "samples": 7, "length": 48})
    rankfold.run(fields)
    stale = shard_bytes(tmp_path / "out")
    if changed == "weights":
        edit_weights(model, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(2))
    else:
        write_corpus(text, seed=1)
    rankfold.run(fields)
    rankfold.run(fields | {"output": str(tmp_path / "fresh")})
    assert stale != shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")


@pytest.mark.parametrize(
    "fields", [{}, {"method": "io-svd", "precision": "remap"}], ids=["sequential", "remap"]
)
def test_a_disk_that_fills_at_every_write_in_turn_loses_nothing(job, tmp_path, monkeypatch, fields):
    """Each run gets one new artifact or output file further than the last, and then fails."""
    rankfold.run(job(output=tmp_path / "unbroken", **fields))
    move_in, failed, published = DiskFolder.move_in, set(), {}

    def full_once(self, file, name):
        if name != "status.json" and name not in failed and "digest" not in name and not name.endswith(".py"):
            failed.add(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        move_in(self, file, name)

    monkeypatch.setattr(DiskFolder, "move_in", full_once)
    path = write_job(tmp_path / "job.yaml", job(**fields))
    while (result := CliRunner().invoke(app, ["run", path])).exit_code:
        assert "No space left" in result.stderr
        assert published.items() <= markers(tmp_path / "out.store").items()
        published = markers(tmp_path / "out.store")
    assert len(failed) > 20
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "unbroken")


def test_passing_errors_are_retried_and_lasting_ones_are_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0, 0))
    store, move_in, failures = Store(str(tmp_path)), DiskFolder.move_in, [3]

    def stale(self, file, name):
        failures[0] -= 1
        if failures[0] >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        move_in(self, file, name)

    monkeypatch.setattr(DiskFolder, "move_in", stale)
    store.write("kind/key", Artifact(facts={"value": 1}))
    assert store.facts("kind/key") == {"value": 1}
    failures[0] = 4
    with pytest.raises(OSError, match="Stale"):
        store.write("kind/other", Artifact())
    assert not store.has("kind/other")


def test_running_out_of_device_memory_halves_the_micro_batch(job, tmp_path, monkeypatch):
    forward, sizes = sweep.forward, []

    def cramped(worker, *args, **kwargs):
        sizes.append(worker.limits.micro_batch_tokens)
        if worker.limits.micro_batch_tokens > 512:
            raise torch.OutOfMemoryError("CUDA out of memory")
        forward(worker, *args, **kwargs)

    monkeypatch.setattr(sweep, "forward", cramped)
    rankfold.run(job())
    assert sizes[:3] == [2048, 1024, 512]


def test_a_device_that_is_always_out_of_memory_ends_the_job(job, monkeypatch):
    def hopeless(worker, *args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(sweep, "forward", hopeless)
    with pytest.raises(rankfold.RankfoldError, match="out of memory; 6 tries"):
        rankfold.run(job())


def test_status_and_clean_take_a_job_file(job, tmp_path):
    path, runner = write_job(tmp_path / "job.yaml", job()), CliRunner()

    def state():
        return json.loads(runner.invoke(app, ["status", path, "--json"]).stdout)["state"]

    assert state() == "not started"
    rankfold.run(path)
    assert state() == "succeeded"
    output = shard_bytes(tmp_path / "out")
    assert runner.invoke(app, ["clean", path]).exit_code == 0
    assert not (tmp_path / "out.store").exists()
    assert shard_bytes(tmp_path / "out") == output


def test_clean_leaves_what_is_not_ours(job, tmp_path):
    path, runner = write_job(tmp_path / "job.yaml", job()), CliRunner()
    rankfold.run(path)
    (tmp_path / "out.store" / "notes.txt").write_text("mine")
    assert runner.invoke(app, ["clean", path]).exit_code == 0
    assert [path.name for path in files_in(tmp_path / "out.store")] == ["notes.txt", "rankfold-store.json"]

    (tmp_path / "papers" / "artifacts").mkdir(parents=True)
    refused = runner.invoke(app, ["clean", path, f"store={tmp_path / 'papers'}"])
    assert refused.exit_code == 2
    assert (tmp_path / "papers" / "artifacts").exists()


def test_a_recovery_does_not_count_used_memory_against_the_cap(job, monkeypatch):
    forward, ballast = sweep.forward, []

    def lost_once(worker, *args, **kwargs):
        if not ballast:
            ballast.append(torch.ones(100_000_000))
            raise WorkerLostError("lost")
        forward(worker, *args, **kwargs)

    monkeypatch.setattr(sweep, "forward", lost_once)
    (report,) = rankfold.run(job(cluster={"memory": psutil.Process().memory_info().rss + 350_000_000}))
    assert ballast
    assert report.bytes.targets_after <= report.bytes.targets_budget


def test_a_file_that_is_edited_while_the_job_runs_is_not_overwritten(job, tmp_path, monkeypatch):
    rankfold.run(job())
    edited, fit = tmp_path / "out" / "generation_config.json", pipeline.fit
    monkeypatch.setattr(pipeline, "fit", lambda *args: (edited.write_text("{}"), fit(*args)))
    with pytest.raises(rankfold.InputError, match="was edited"):
        rankfold.run(job(keep=0.5))
    assert edited.read_text() == "{}"
