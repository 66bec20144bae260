"""The verdict and the serving command that open the page, the card and the summary."""

import html
import re
import shlex

import pytest
from support.reports import ORIGIN, make_report, quality

from rankfold.cli.common import show
from rankfold.reporting.card import render_card
from rankfold.reporting.page import render_page
from rankfold.reporting.report import Sample, Score, TaskQuality
from rankfold.reporting.serving import serving_commands
from rankfold.reporting.terminal import summarise
from rankfold.reporting.verdict import verdict_of

CLOSE = {"web": quality(1.02, kl=0.02)}
LOOP = Sample(prompt="", dense="", compressed="", compressed_repeats=True)


def task(after, error, metric="acc", name="quiz"):
    score = Score(
        dense=0.6, compressed=after, dense_stderr=0.022, compressed_stderr=0.023, change_stderr=error
    )
    return {name: TaskQuality(items=500, chat=True, scores={metric: score})}


@pytest.fixture
def summary(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(report):
        show(False, None, summarise(report))
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    ("fields", "grade", "said"),
    [
        ({}, "close", "Perplexity is 2.0% higher and the KL is 0.02 nats"),
        ({"perplexity": {"web": quality(0.99, kl=0.06)}}, "some", "1.0% lower"),
        ({"perplexity": CLOSE | {"code": quality(1.2, kl=0.01)}}, "some", "At worst, perplexity is 20.0%"),
        ({"perplexity": {"web": quality(3)}}, "much", "3.0 times the source's"),
        ({"perplexity": {}}, "unmeasured", ""),
        ({"samples": [LOOP]}, "some", "repeats itself"),
        ({"tasks": task(0.58, 0.015)}, "close", "No accuracy fell"),
        ({"tasks": task(0.45, 0.1)}, "close", "No accuracy fell"),
        ({"tasks": task(0.56, 0.015)}, "some", "4.0 points, on quiz (acc)"),
        ({"tasks": task(0.5, 0.02, "exact_match,strict")}, "much", "10.0 points"),
        ({"tasks": task(0.3, 0.01, "bits_per_byte")}, "close", "nats a token."),
    ],
)
def test_the_verdict_follows_the_worst_figure(fields, grade, said):
    verdict = verdict_of(make_report(**{"perplexity": CLOSE} | fields))
    assert (verdict.grade, verdict.failed) == (grade, False) and said in verdict.evidence


def test_the_gate_is_on_the_worst_corpus():
    corpora = CLOSE | {"code": quality(1.02, kl=0.04)}
    passed, failed = (
        verdict_of(make_report(job={"evaluation": {"max_kl": limit}}, perplexity=corpora))
        for limit in (0.04, 0.03)
    )
    assert not passed.failed and "passes its gate" in passed.evidence
    assert failed.failed and failed.headline.endswith("on code is 0.04, above the limit of 0.03.")


def test_all_three_places_open_with_the_verdict_and_the_command_and_give_the_tasks(summary):
    report = make_report(perplexity=CLOSE, tasks=task(0.56, 0.015, name="<b>quiz"))
    page, card = render_page(report, [report], ORIGIN), render_card(report, ORIGIN, [], True, False)
    assert b"<b>quiz" not in page + card
    for text in (page.decode(), card.decode(), summary(report)):
        words = html.unescape(" ".join(re.sub(r"<[^b][^>]*>|\|", " ", text).split()))
        order = ["Some quality is lost, at", "transformers serve ./out --trust-remote-code", "whole model"]
        assert sorted(order, key=words.index) == order
        assert "acc, % 60.0 ± 2.2 56.0 ± 2.3 -4.0 ± 1.5" in words
        assert "500 items, through the chat template" in words


@pytest.mark.parametrize(
    ("folder", "path"),
    [("out/model", "./out/model"), ("-x", "./-x"), ("/a b/$(id); 'c'", "/a b/$(id); 'c'")],
)
def test_the_folder_stays_one_local_path(folder, path):
    for command in serving_commands(make_report(), folder):
        assert shlex.split(command)[1:3] == ["serve", path]


def test_a_stock_checkpoint_needs_no_trust_and_one_on_s3_is_fetched():
    report = make_report()
    report.job["format"] = "compressed-tensors"
    assert serving_commands(report, "s3://b/small/") == [
        "aws s3 sync s3://b/small/ ./small && vllm serve ./small"
    ]


def test_long_paths_break_no_line_of_the_summary(summary):
    long = "/data" + "/a-long-folder" * 9
    short, wide = (
        summary(make_report(job={"output": folder}, perplexity={f"{folder}/web.txt": quality()}))
        for folder in ("/data", long)
    )
    assert wide == short.replace("/data", long)
    assert f"serve {long} --trust-remote-code\n" in wide
    assert max(map(len, short.splitlines())) <= 80
