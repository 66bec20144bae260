"""The table of figures before and after, as the terminal, the page and the card all give it."""

from collections.abc import Iterator
from typing import NamedTuple

from rankfold.config.units import show_bytes
from rankfold.reporting.report import Quality, Report


class Row(NamedTuple):
    name: str
    before: str
    after: str
    change: str = ""


def size_rows(report: Report) -> list[Row]:
    sizes = report.bytes
    pairs = {
        "targeted weights": (sizes.targets_before, sizes.targets_after),
        "whole model": (sizes.model_before, sizes.model_after),
    }
    if sizes.resident != sizes.model_after:
        pairs["in memory"] = sizes.model_before, sizes.resident
    return [
        Row(name, show_bytes(old), show_bytes(new), f"{new / old:.1%}") for name, (old, new) in pairs.items()
    ]


def quality_rows(quality: Quality) -> Iterator[Row]:
    dense, compressed = quality.dense, quality.compressed
    yield Row("perplexity", f"{dense:.2f}", f"{compressed:.2f}", f"{compressed / dense:.2f}×")
    if quality.kl is not None:
        yield Row("KL", "", f"{quality.kl:#.3g}")
    if quality.top1_agreement is not None:
        yield Row("top-1 agreement", "", f"{quality.top1_agreement:.1%}")
    if (before := quality.dense_accuracy) is not None and (after := quality.accuracy) is not None:
        yield Row("accuracy", f"{before:.1%}", f"{after:.1%}", f"{100 * (after - before):+.1f} pt")


def all_rows(report: Report) -> list[Row]:
    return size_rows(report) + [
        row._replace(name=f"{row.name}, {corpus}")
        for corpus, quality in report.perplexity.items()
        for row in quality_rows(quality)
    ]


def scored_on(quality: Quality) -> str:
    counts = {
        "rows with images": quality.image_rows,
        f"windows of {quality.length} tokens": quality.windows - quality.image_rows,
    }
    return " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
