"""A store's own files may be cut short, and its disk may be full."""

import errno
import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support.tiny import write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models.writing import ShardWriter
from rankfold.storage import store as store_module
from rankfold.storage.store import Artifact, Store


def no_room(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path / "out.store"))
    store.create()
    with store.exclusive():
        store.write("kind/key", Artifact(facts={"value": 1}))
        store.write_status({"state": "stopped", "position": None, "message": None})
    return store


@pytest.fixture
def command(job, tmp_path):
    path = write_job(tmp_path / "job.yaml", job(method="svd", targets="up_proj"))
    return lambda name, *args: CliRunner().invoke(app, [name, path, *args], catch_exceptions=False)


def test_files_cut_in_half_are_written_again(store, command):
    for name in ("status.json", "rankfold-store.json", "holder"):
        store.folder.write(name, store.folder.read(name)[:12] + b"\xe2")
    status = json.loads(command("status", "--json").stdout)
    assert status["state"] == "unknown" and "status.json is damaged" in status["message"]
    assert "rankfold-store.json is damaged, and is written again" in command("run").stderr
    assert json.loads(command("status", "--json").stdout)["state"] == "succeeded"
    assert json.loads(store.folder.read("rankfold-store.json")) == {"format_version": 2}
    assert store.facts("kind/key") == {"value": 1}


@pytest.mark.parametrize("text", [b"", b"[]", b'{"format_version": "1"}'])
def test_a_damaged_label_beside_other_files_is_named(store, command, text):
    store.folder.write("rankfold-store.json", text)
    store.folder.write("notes.txt", b"Mine.")
    result = command("clean")
    assert result.exit_code == 2 and "rankfold-store.json is damaged" in result.stderr
    assert store.has("kind/key")


@pytest.mark.parametrize("lock_fits", [True, False])
def test_clean_frees_a_full_disk(store, command, monkeypatch, lock_fits):
    monkeypatch.setattr(Path, "write_bytes", no_room)
    if not lock_fits:
        monkeypatch.setattr(FileLock, "acquire", no_room)
    assert command("clean").exit_code == 0
    assert not store.folder.path.exists()


def test_a_full_disk_is_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "write_tensors", no_room)
    monkeypatch.setattr(Path, "write_bytes", no_room)
    for artifact in (Artifact(), Artifact({"values": torch.ones(2)})):
        with pytest.raises(OSError, match=f"No space left on device: '{store.folder.location}'"):
            store.write("kind/other", artifact)
    with pytest.raises(rankfold.InputError, match=f"store: cannot write to {tmp_path}/new: .*No space"):
        Store(str(tmp_path / "new")).create()


def test_a_full_output_disk_is_named(command, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardWriter, "finish", no_room)
    assert f"No space left on device: '{tmp_path}/out/" in command("run").stderr
