"""An output has one writer, and bytes that rankfold did not write are never replaced."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.processes import markers
from support.released import as_it_ran
from support.tiny import shard_bytes, write_corpus
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.coordinator import convert, pipeline
from rankfold.models.runtime import rankfold_model
from rankfold.storage import manifest
from rankfold.storage.disk import DiskFolder
from rankfold.storage.output import Output

HOLD = """
import sys
from filelock import FileLock

lock = FileLock(sys.argv[1] + "/.rankfold.lock")
lock.acquire()
print(flush=True)
sys.stdin.read()
"""
CHANGES = {
    "fine-tuned": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "cut in half": lambda data: data[: len(data) // 2],
}


def export(*args):
    return CliRunner().invoke(app, ["export", *map(str, args), "--dense"], catch_exceptions=False)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def folder_bytes(folder):
    return sum(map(len, contents(folder).values()))


@pytest.fixture
def quick(job):
    return lambda **fields: job(**{"method": "svd", "targets": "up_proj"} | fields)


@pytest.fixture(scope="module")
def finished(llama, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    settings = {"method": "svd", "targets": "up_proj", "keep": 0.6, "evaluation": None}
    calibration = {"data": str(corpus), "samples": 7, "length": 48}
    rankfold.run({"model": str(llama), "output": str(folder / "out"), "calibration": calibration} | settings)
    return folder


@pytest.fixture
def out(finished, tmp_path):
    """The result of `quick()`, and its store."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"keep": 0.5}),
        ({"keep": [0.8, 0.6]}, {"output": "out/keep-0.6"}),
        ({"output": "out/keep-0.6"}, {"keep": [0.8, 0.6]}),
        ({}, {"output": "link"}),
    ],
    ids=str,
)
def test_a_second_job_or_an_export_is_refused_at_its_start(
    quick, finished, tmp_path, monkeypatch, first, second
):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("out")
    calibrate, refused = pipeline.calibrate, []

    def meanwhile(context):
        with pytest.raises(rankfold.InputError, match=f"output: .* is in use by process {os.getpid()}"):
            rankfold.run(quick(store="second", **second))
        refused.append(export(finished / "out", context.plan.budgets[-1].output).stderr)
        calibrate(context)

    monkeypatch.setattr(pipeline, "calibrate", meanwhile)
    rankfold.run(quick(store="first", **first))
    assert "is in use by process" in refused[0]
    assert not Path("second").exists()
    assert not list(Path("out").rglob(".*"))


def test_a_killed_writer_blocks_nobody_and_its_leftovers_go(quick, out):
    before = contents(out).keys()
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        (out / ".rankfold.holder").write_bytes(b"process \xe2")
        (out / ".rankfold-staging-1").mkdir()
        (out / ".rankfold-staging-1" / "model.safetensors").write_text("half")
        with pytest.raises(rankfold.InputError, match="in use"):
            rankfold.run(quick())
        holder.send_signal(signal.SIGKILL)
    rankfold.run(quick())
    assert contents(out).keys() == before


def test_export_never_writes_onto_into_or_around_its_source(out, tmp_path):
    (out / "report.json").unlink()
    bare = shutil.copytree(out, tmp_path / "list" / "keep-0.6")
    (bare / manifest.MANIFEST).unlink()
    (tmp_path / "link").symlink_to(bare)
    before = contents(tmp_path)
    for source, target, cause in [
        (out, out, "holds a job's result"),
        (bare, out, "holds a job's result"),
        (out, out / "dense", "inside, the model folder"),
        (out, out / "keep-1", "inside, the model folder"),
        (bare, tmp_path / "link", "inside, the model folder"),
        (bare, bare.parent, "inside, the output folder"),
        (out, "gs://bucket/dense", "must be a folder or s3://"),
    ]:
        result = export(source, target)
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert contents(tmp_path) == before


def test_export_refuses_a_source_that_is_replaced_meanwhile(out, tmp_path, monkeypatch):
    converted, shard = convert.write_converted, min(out.glob("*.safetensors"))
    monkeypatch.setattr(convert, "write_converted", lambda *args: (converted(*args), shard.touch())[0])
    assert "was written to during the export" in export(out, tmp_path / "dense").stderr
    assert not (tmp_path / "dense").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_refused_until_they_are_deleted(quick, out, tmp_path, change):
    dense = tmp_path / "dense"
    assert export(out, dense).exit_code == 0
    rankfold.run(quick())
    expected, shards = shard_bytes(out), [max(folder.glob("*.safetensors")) for folder in (dense, out)]
    for shard in shards:
        status = shard.stat()
        shard.write_bytes(CHANGES[change](shard.read_bytes()))
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        before = contents(tmp_path)
        for keep in (0.6, 0.5):
            with pytest.raises(rankfold.InputError, match=f"{shard.name} was edited .* delete it"):
                rankfold.run(quick(keep=keep, output=shard.parent))
        assert export(out, shard.parent).exit_code == 2
        assert contents(tmp_path) == before
    shard.unlink()
    rankfold.run(quick())
    assert shard_bytes(out) == expected


def test_a_change_after_an_interrupted_publication_is_refused_too(quick, out, monkeypatch):
    move_in = DiskFolder.move_in

    def stop_at_the_config(self, file, name):
        if name == "config.json":
            raise KeyboardInterrupt
        move_in(self, file, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskFolder, "move_in", stop_at_the_config)
        rankfold.run(quick(keep=0.5))
    max(out.glob("*.safetensors")).write_text("Mine.")
    with pytest.raises(rankfold.InputError, match="safetensors was edited"):
        rankfold.run(quick(keep=0.5))


def test_a_users_file_in_a_subfolder_of_ours_is_not_replaced(tmp_path):
    def publish(*names):
        with Output(str(tmp_path)).staging("key") as folder:
            (folder / "templates").mkdir()
            for name in names:
                (folder / "templates" / name).write_text("Ours.")

    publish("a")
    (tmp_path / "templates" / "b").write_text("Mine.")
    with pytest.raises(rankfold.InputError, match="templates/b"):
        publish("a", "b")
    assert [(tmp_path / "templates" / name).read_text() for name in "ab"] == ["Ours.", "Mine."]

    (tmp_path / "templates" / "b").unlink()
    publish()
    assert not (tmp_path / "templates").exists()


def test_unchanged_shards_are_not_read_again(quick, out, monkeypatch):
    rankfold.run(quick())
    monkeypatch.setattr(manifest, "_shard_checksums", {})
    monkeypatch.delattr(DiskFolder, "chunks")
    assert shard_bytes(out).keys() < Output(str(out)).check().keys()


@pytest.mark.parametrize("name", ["report.json", manifest.MANIFEST])
def test_a_report_or_manifest_cut_in_half_is_named(quick, out, name):
    (out / name).write_bytes(CHANGES["cut in half"]((out / name).read_bytes()))
    before = contents(out)
    with pytest.raises(rankfold.InputError, match=f"{name} .*damaged"):
        rankfold.run(quick())
    assert contents(out) == before


def test_a_released_output_gets_todays_runtime_and_nothing_else_is_done(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    job = as_it_ran(json.loads(Path("jobs.json").read_text())[0])
    out, published = Path(job["output"]), markers("store")
    wanted = rankfold_model.modelling_files(
        json.loads((out / "config.json").read_text())["rankfold"]["classes"]
    )
    assert {path.name: path.read_bytes() for path in out.glob("*.py")} != wanted
    written = {path: path.stat().st_ctime_ns for path in out.glob("*.safetensors")}

    report = (out / "report.json").read_bytes()
    (out / "report.json").write_bytes(report[:100])
    with pytest.raises(rankfold.InputError, match=r"report\.json was edited or damaged"):
        rankfold.run(job)
    (out / "report.json").write_bytes(report)

    for _ in range(2):
        rankfold.run(job)
        assert {name: (out / name).read_bytes() for name in wanted} == wanted
    assert written == {path: path.stat().st_ctime_ns for path in written}
    assert markers("store") == published


@pytest.mark.parametrize(
    "budget", [{}, {"keep": None, "size": "450kB", "targets": "all"}], ids=["keep", "size"]
)
def test_a_fix_to_the_runtime_repeats_no_fit_or_evaluation(quick, out, tmp_path, monkeypatch, budget):
    fields = quick(evaluation={"samples": 1}, **budget)
    rankfold.run(fields)
    published, read_bytes = markers(tmp_path / "out.store"), Path.read_bytes
    fixed = Path(rankfold_model.__file__)
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"# Fixed.\n" * (path == fixed))
    rankfold.run(fields)
    assert (out / fixed.name).read_text().endswith("# Fixed.\n")
    assert markers(tmp_path / "out.store") == published


def test_size_holds_with_forty_corpora(job, tmp_path):
    corpora = [str(write_corpus(tmp_path / f"corpus-{seed}.txt", 20, seed)) for seed in range(40)]
    fields = job(
        method="svd", keep=None, size="450kB", evaluation={"data": corpora, "length": 8, "samples": 1}
    )
    rankfold.run(fields)
    assert folder_bytes(tmp_path / "out") <= 450_000
    assert list(json.loads((tmp_path / "out" / "report.json").read_text())["perplexity"]) == corpora
    assert "from_pretrained" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("name", ["keep-0.6/model.safetensors", "README.md"])
def test_size_counts_what_stays_in_the_folder(job, out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_bytes(bytes(100_000))
    before = contents(out.parent)
    with pytest.raises(rankfold.InputError, match=rf"size: .* also holds {name.split('/')[0]} \(100 kB\)"):
        rankfold.run(job(method="svd", keep=None, size="450kB"))
    assert contents(out.parent) == before


def test_a_checkpoint_over_size_is_never_published(out):
    before = contents(out)
    with (
        pytest.raises(rankfold.InputError, match="over 1000"),
        Output(str(out), 1000).staging("key") as folder,
    ):
        (folder / "model.safetensors").write_bytes(bytes(990))
    assert contents(out) == before
