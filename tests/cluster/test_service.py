import subprocess
import sys

import pytest
from support.processes import PATIENCE, loopback_only
from support.tiny import logits_of, save_model, write_corpus, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.reporting.position import Position


def test_a_submitted_job_survives_a_cancel_and_a_lost_node(job, tmp_path):
    if loopback_only() is None:
        pytest.skip("cannot make a network namespace, and a Ray dashboard must not run outside one")
    text = write_corpus(tmp_path / "a $(touch ran) ; é.txt")
    fields = job(model=save_model(tmp_path / "model", num_hidden_layers=12))
    fields["calibration"]["data"] = str(text)
    (expected,) = rankfold.run(fields | {"output": str(tmp_path / "unbroken")})
    fields["calibration"]["data"] = text.name
    write_job(tmp_path / "job.yaml", fields | {"cluster": {"workers": 2, "timeout": 10}})

    command = [*loopback_only(), sys.executable, "-m", "support.two_nodes"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.rglob("ran"))
    reference, found = (logits_of(rankfold.load(path)) for path in (expected.output, tmp_path / "out"))
    assert (reference - found).norm() < 0.05 * reference.norm()


@pytest.mark.parametrize("field", ["output", "store"])
def test_submit_refuses_a_relative_place(job, tmp_path, field):
    path = write_job(tmp_path / "job.yaml", job(**{field: "results"}))
    result = CliRunner().invoke(app, ["submit", path, "--address", "http://127.0.0.1:8265"])
    assert result.exit_code == 2
    assert f"{field}: `results` is relative" in result.stderr


def test_the_last_position_is_read_back_from_a_log():
    positions = [
        Position.after("evaluate dense", None, 0, 64, 1, 0),
        Position.after("fit", "layer 3", 4, 64, 8, 30),
    ]
    assert positions[1].left == "0:07:30"
    for count in (1, 2):
        assert (
            Position.last_in("".join(f"noise\n{one}\n" for one in positions[:count])) == positions[count - 1]
        )
    assert Position.last_in("noise") is None
