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


def with_error(value: float, error: float | None, form: str) -> str:
    """`form` is the value's format. The error gets as many decimals, or more if it would read as zero."""
    text = format(value, form)
    if error is None:
        return text
    shown = f"{error:.{len(text.partition('.')[2])}f}"
    return f"{text} ± {shown if float(shown) and 'e' not in text else format(error, '.1g')}"


def perplexities(quality: Quality) -> tuple[str, str]:
    """The dense model's and the compressed one's."""
    return (
        with_error(quality.dense, quality.dense_stderr, ".2f"),
        with_error(quality.compressed, quality.compressed_stderr, ".2f"),
    )


def quality_rows(quality: Quality) -> Iterator[Row]:
    ratio = with_error(quality.ratio, quality.ratio_stderr, ".3f")
    yield Row(
        "perplexity", *perplexities(quality), f"{ratio}×" if quality.ratio_stderr is None else f"({ratio})×"
    )
    if quality.kl is not None:
        yield Row("KL", "", with_error(quality.kl, quality.kl_stderr, "#.3g"))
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


def errors_sentence(report: Report) -> str:
    """Empty if no figure has an error."""
    if all(quality.ratio_stderr is None for quality in report.perplexity.values()):
        return ""
    return "± is one standard error, from the spread between windows; the ratio's is paired by window."


def budget_label(report: Report) -> str:
    """The value of the job's `size` or `keep` that this output answers."""
    return show_bytes(report.size) if report.size else f"{report.keep:g}"


def scored_on(quality: Quality) -> str:
    counts = {
        "rows with images": quality.image_rows,
        f"windows of {quality.length} tokens": quality.windows - quality.image_rows,
    }
    return " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
