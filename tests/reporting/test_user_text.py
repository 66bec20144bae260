"""A password is never shown or stored, and escape codes arrive as plain text."""

import logging
import random

import pytest
import typer
from support.reports import make_report, quality
from support.tiny import write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.cli.common import reported, show
from rankfold.errors import plain, without_passwords
from rankfold.reporting.card import render_card
from rankfold.reporting.page import render_page
from rankfold.reporting.public import Origin
from rankfold.reporting.report import Sample
from rankfold.reporting.terminal import summarise

CODES, SPELT = "a\x1b[2J\x9b\u202eb", r"a\x1b[2J\x9b\u202eb"
URL = "https://ada:hunter/2@x@host/path"


@pytest.mark.parametrize(
    "args",
    [
        *(["run", "job.yaml", f"{key}={URL}"] for key in ("output", "store", "model", "keep", "method")),
        ["run", "job.yaml", "output=s3://ada:hunter2@bucket/out"],
        ["run", "job.yaml", "cluster.address=ada:hunter2@head:6379"],
        ["run", "job.yaml", "cluster.address=ray://head:10001?token=hunter2"],
        ["run", "job.yaml", f"cluster.address=[{URL}"],
        ["run", "job.yaml", f"cluster.address:{URL}"],
        ["run", "job.yaml", f"calibration.data={{path: a.txt, label: '{URL}'}}"],
        ["run", "broken.yaml"],
        ["run", URL],
        ["export", "model", URL],
        ["status", "--address", URL],
    ],
    ids=" ".join,
)
def test_a_password_is_refused_and_not_repeated(job, tmp_path, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    write_job("job.yaml", job())
    (tmp_path / "broken.yaml").write_text(f"store: s3://{'a' * 60}:hunter2@bucket/x: y")
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == 2 and result.stderr.startswith("error: ")
    assert "hunter" not in result.output
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "args",
    [
        ["export", "a", "b", URL],
        [URL],
        [f"--{CODES}"],
        ["schema", URL + CODES],
    ],
)
def test_usage_errors_hide_passwords_and_escape_codes(args):
    result = CliRunner().invoke(app, args, color=True)
    assert result.exit_code == 2 and ("https://***@host/path" in result.stderr or r"a\x1b" in result.stderr)
    assert "hunter" not in result.output and "\x1b" not in result.output


def test_python_callers_see_no_password_either(job):
    with pytest.raises(ValueError, match="credentials go in the environment") as refusal:
        rankfold.Job(**job(store=URL))
    assert "hunter" not in str(refusal.value)


def test_any_password_is_hidden_and_other_text_stays():
    draw = random.Random(0)
    for _ in range(300):
        password = "".join(draw.choices("ab/:@+=%#?&'\"", k=draw.randrange(12)))
        assert without_passwords(f"at s3://ada:{password}@host/x now") == "at s3://***@host/x now"
    for text in (
        "ada@example.org",
        "s3://bucket/run@2",
        "http://head:8265/#/jobs",
        "/data/a@b:c",
        "C:/a/b@c",
    ):
        assert without_passwords(text) == text
    assert plain("größe 日本\tx\r\ny") == "größe 日本\tx\ny"


@pytest.mark.parametrize("kind", [rankfold.InputError, OSError])
def test_logs_and_errors_are_plain(capsys, kind):
    with pytest.raises(typer.Exit), reported():
        logging.getLogger("rankfold.data").warning("%s %s", CODES, URL)
        raise kind(f"{CODES} {URL}")
    assert capsys.readouterr().err.count(f"{SPELT} https://***@host/path") == 2


def test_escape_codes_are_text_in_the_terminal_card_and_page(capsys):
    report = make_report(
        job={"output": CODES},
        perplexity={CODES: quality(2)},
        samples=[Sample(prompt=CODES, dense=CODES, compressed=CODES)],
        commit="0123abcd",
    )
    origin = Origin(CODES, None, {})
    show(False, None, summarise(report))
    terminal = capsys.readouterr().out
    card = render_card(report, origin, [], True, False).decode()
    page = render_page(report, [report], origin).decode()
    for text in (terminal, card, page):
        assert r"a\x1b" in text and not set("\x1b\x9b\u202e") & set(text)
    assert f"Wrote {SPELT}" in terminal and f"<h1><bdi>{SPELT}</bdi>" in page
    assert "at commit 0123abcd" in card and "<code>0123abcd</code>" in page
