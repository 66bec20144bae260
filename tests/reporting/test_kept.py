"""Widths, channels, tables and sizes in the page, the card and the summary."""

import re

from rich.console import Console
from support.reports import ORIGIN, make_report, mixed_report, quality

from rankfold.reporting.card import render_card
from rankfold.reporting.figures import quality_rows, with_error
from rankfold.reporting.page import render_page
from rankfold.reporting.rank_map import RankMap
from rankfold.reporting.report import Matrix
from rankfold.reporting.terminal import summarise
from rankfold.reporting.warnings import warnings_of


def matrix(bytes_after, rank=None, **fields):
    return Matrix(
        shape=(100, 50), form="dense", rank=rank, bytes_before=10_000, bytes_after=bytes_after, **fields
    )


def documents(report):
    console = Console(width=300)
    with console.capture() as captured:
        console.print(summarise(report))
    page, card = render_page(report, [report], ORIGIN), render_card(report, ORIGIN, [], True, False)
    return page.decode(), card.decode(), captured.get()


def test_the_map_has_each_measure_and_the_tables():
    found = RankMap.of(
        {
            "h.0.attn.q": matrix(750, rank=10, bits=4),
            "h.0.mlp.up": matrix(750, bits=3, kept_shape=(40, 50), channels=(40, 100)),
            "h.1.attn.q": matrix(10_000),
            "h.1.mlp.up": matrix(3750, bits=6),
            "towers.0.wte": matrix(5000, bits=8, role="embedding"),
            "lm_head": matrix(2500, bits=4, role="head"),
        }
    )
    assert found.summary() == [
        ["matrix", "bytes", "bits", "rank", "channels"],
        ["attn.q", "54%", "4–16, mean 13.2", "10–50 of 50", ""],
        ["mlp.up", "22%", "3–6, mean 5.1", "full", "40–100 of 100"],
        ["embedding", "50%", "8", "full", ""],
        ["head", "25%", "4", "full", ""],
    ]
    assert {
        panel.title: [panel.cells[layer, name].text for layer in found.layers for name in panel.columns]
        for panel in found.panels()
    } == {
        "bytes kept, %": ["8", "8", "100", "38"],
        "bits": ["4", "3", "16", "6"],
        "rank": ["10", "full", "full", "full"],
        "channels": ["40", "all"],
    }


def test_all_three_places_give_widths_channels_and_errors():
    for text in documents(mixed_report()):
        words = " ".join(re.sub(r"<[^>]*>|\|", " ", text).split())
        for said in ("embedding and head 31% 5 full", "4032–4096 of 4096", "one standard error"):
            assert said in words
        assert "10.00 ± 0.40 11.00 ± 0.50 (1.100 ± 0.013)×" in words and "0.0990 ± 0.0044" in words


def test_a_report_may_hold_a_table_alone():
    report = mixed_report()
    report.matrices = {"model.embed_tokens": report.matrices["model.embed_tokens"]}
    assert all("embedding and head" in text for text in documents(report))


def test_a_report_without_widths_or_errors_claims_none():
    errors = dict.fromkeys(("dense_stderr", "compressed_stderr", "ratio_stderr", "kl_stderr"))
    report = make_report(job={"precision": "int4"}, perplexity={"web": quality(**errors)})
    assert next(quality_rows(report.perplexity["web"])) == ("perplexity", "10.00", "11.00", "1.100×")
    assert not [text for text in documents(report) if re.search("±|bits|standard error|None(?! fired)", text)]


def test_a_small_error_does_not_read_as_zero():
    assert with_error(1.0001, 0.00003, ".3f") == "1.000 ± 3e-05"
    assert with_error(1, 0, ".3f") == "1.000 ± 0"


def test_sizes_label_the_budgets_and_the_job_names_its_own():
    budgets = [mixed_report(size=size) for size in (2 * 10**9, 3 * 10**9)]
    page = render_page(budgets[0], budgets, ORIGIN).decode()
    assert re.findall(r"<th>(\d GB[^<]*)", page) == ["3 GB", "2 GB (this)"]
    for text in (page, documents(budgets[0])[1]):
        assert "for a size of 2 GB" in text and "size: 2000000000\n" in text and "keep" not in text


def test_auto_precision_is_only_told_to_ask_for_more():
    report = mixed_report(perplexity={"web": quality(3)})
    report.job["precision"] = "auto"
    remedies = warnings_of(report).remedies
    assert remedies[0] == "A higher `size`." and not re.search("precision|refine", " ".join(remedies))
