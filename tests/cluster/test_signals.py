"""Real processes and real signals. Killing is in test_chaos.py."""

import json
import os
import signal

import pytest
from support.processes import Command, markers, wait_until_gone
from support.tiny import save_model, shard_bytes, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=12)


def has(store, kind):
    return lambda: any(key.startswith(kind) for key in markers(store))


def test_ctrl_c_stops_cleanly_and_a_second_run_is_refused_meanwhile(job, deep, tmp_path):
    path, store = write_job(tmp_path / "job.yaml", job(model=deep)), tmp_path / "out.store"
    # A shell's background job inherits an ignored SIGINT.
    with Command(
        tmp_path / "log", "run", path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as command:
        command.until(has(store, "statistics"), "a statistic")
        command.process.send_signal(signal.SIGSTOP)
        second = CliRunner().invoke(app, ["run", path])
        assert second.exit_code == 2
        assert f"in use by process {command.process.pid}" in second.stderr
        assert CliRunner().invoke(app, ["clean", path]).exit_code == 2
        command.process.send_signal(signal.SIGINT)
        command.process.send_signal(signal.SIGCONT)
        command.finish(status=1)
    assert "the same command resumes" in command.log
    assert "last step: calibrate: finished layer" in command.log
    status = json.loads(CliRunner().invoke(app, ["status", path, "--json"]).stdout)
    assert (status["state"], status["stage"], status["workers"]) == ("stopped", "calibrate", 1)

    published = markers(store)
    rankfold.run(path)
    rankfold.run(job(model=deep, output=tmp_path / "unbroken"))
    assert published.items() <= markers(store).items()
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "unbroken")


def test_a_stopped_worker_is_replaced_and_sigterm_leaves_no_process(job, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=8)
    fields = job(model=model, cluster={"workers": 2, "device": "cpu", "timeout": 8})
    store = tmp_path / "out.store"
    with Command(tmp_path / "log", "run", write_job(tmp_path / "job.yaml", fields)) as command:
        command.until(has(store, "statistics"), "a statistic")
        family, stopped = command.family(), command.workers()[1]
        os.kill(stopped, signal.SIGSTOP)
        command.until(has(store, "fitted"), "a fitted layer")
        assert "worker 1 has not answered" in command.log
        assert command.workers()[1] != stopped
        family += command.family()
        command.process.terminate()
        command.finish(status=1)
    assert "the same command resumes" in command.log
    wait_until_gone(family)
