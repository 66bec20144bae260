"""Loops in the greedy samples, and the room that samples take."""

import pytest
from support.reports import ORIGIN, make_report, mixed_report, quality

from rankfold.reporting.card import render_card
from rankfold.reporting.documents import document_bytes
from rankfold.reporting.page import render_page
from rankfold.reporting.report import Sample
from rankfold.reporting.samples import SAMPLE_BYTES, clipped, repeats_itself
from rankfold.reporting.warnings import warnings_of

NEW = list(range(100, 228))


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([], False),
        (NEW, False),
        ([7] * 35, False),
        ([7] * 36, True),
        (NEW[:60] * 2, True),
        (NEW[:80] + [1, 2, 3] * 16, True),
        ([token for number in range(6) for token in (number, *NEW[:15])], True),  # a numbered list
        (NEW[:100] + NEW[:25], False),  # one sentence is quoted
    ],
)
def test_what_counts_as_a_loop(tokens, loops):
    assert repeats_itself(tokens) == loops


def test_only_a_loop_of_the_compressed_model_alone_is_warned_of():
    samples = [
        Sample(prompt="", dense="", compressed="", dense_repeats=dense, compressed_repeats=compressed)
        for dense, compressed in [(True, True), (True, False), (False, False), (False, True)]
    ]
    assert warnings_of(make_report(samples=samples[:3])).cautions == []
    (caution,) = warnings_of(make_report(samples=samples)).cautions
    assert "repeats itself in 1 of 4 greedy samples" in caution


@pytest.mark.parametrize("token", ["word ", "'", "\x1b", "日", "\n"])
def test_any_text_stays_within_its_bytes(token):
    def sizes(text):
        report = make_report(perplexity={}, samples=[Sample(prompt="", dense="", compressed=text)])
        return len(report.model_dump_json().encode()), len(render_page(report, [report], ORIGIN))

    growth = max(full - empty for full, empty in zip(sizes(clipped(token * 2000)), sizes(""), strict=True))
    assert SAMPLE_BYTES - 6 < growth <= SAMPLE_BYTES
    assert clipped(token * 100) == token * 100


@pytest.mark.parametrize(("layers", "sizes", "corpora"), [(2, 1, "a"), (30, 3, "ab")])
def test_the_documents_fit_the_room_that_is_expected_of_them(layers, sizes, corpora):
    text = clipped("word " * 2000)
    fields = {
        "samples": [Sample(prompt="Why do the seasons change?", dense=text, compressed=text)] * 3,
        "perplexity": {name: quality(layers=layers) for name in corpora},
    }
    budgets = [mixed_report(layers, n * 10**9, n / 10, **fields) for n in range(1, sizes + 1)]
    used = len(render_page(budgets[0], budgets, ORIGIN) + render_card(budgets[0], ORIGIN, [], True, False))
    assert 0.85 < used / document_bytes(len(budgets[0].matrices), sizes > 1) <= 1
