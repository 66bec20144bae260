"""The table of figures before and after, as the terminal, the page and the card all give it."""

from collections.abc import Iterator
from typing import NamedTuple

from rankfold.config.units import show_bytes
from rankfold.reporting.report import Quality, Report, Score, TaskQuality


class Row(NamedTuple):
    name: str
    before: str
    after: str
    change: str = ""


class Section(NamedTuple):
    """The rows of one corpus or task."""

    name: str
    note: str
    rows: list[Row]


def size_rows(report: Report) -> list[Row]:
    sizes = report.bytes
    pairs = {
        "targeted weights": (sizes.targets_before, sizes.targets_after),
        "whole model": (sizes.model_before, sizes.model_after),
    }
    if sizes.quantised_source:
        pairs = {f"{name} as floats": pair for name, pair in pairs.items()}
        pairs["whole model as stored"] = sizes.quantised_source, sizes.model_after
    if sizes.resident != sizes.model_after:
        pairs["in memory"] = sizes.source, sizes.resident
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


def _score_row(name: str, score: Score, is_accuracy: bool) -> Row:
    scale, form = (100, ".1f") if is_accuracy else (1, ".3f")

    def shown(value: float, error: float | None, sign: str = "") -> str:
        return with_error(scale * value, error and scale * error, sign + form)

    return Row(
        name + ", %" * is_accuracy,
        shown(score.dense, score.dense_stderr),
        shown(score.compressed, score.compressed_stderr),
        shown(score.change, score.change_stderr, "+"),
    )


def asked_how(items: int | None, chat: bool) -> str:
    count = "a group of tasks" if items is None else f"{items} item{'s' * (items != 1)}"
    return count + ", through the chat template" * chat


def task_section(name: str, task: TaskQuality) -> Section:
    rows = [_score_row(metric, score, metric in task.accuracies) for metric, score in task.scores.items()]
    return Section(name, asked_how(task.items, task.chat), rows)


def sections(report: Report) -> list[Section]:
    corpora = [Section(name, scored_on(own), [*quality_rows(own)]) for name, own in report.perplexity.items()]
    return corpora + [task_section(name, task) for name, task in report.tasks.items()]


def errors_sentence(report: Report) -> str:
    """Empty if no figure has an error."""
    units = ["windows"] * any(quality.ratio_stderr is not None for quality in report.perplexity.values())
    scores = (score for task in report.tasks.values() for score in task.scores.values())
    units += ["items"] * any(score.change_stderr is not None for score in scores)
    return f"± is one standard error, from the spread between {' or '.join(units)}." if units else ""


def budget_label(report: Report) -> str:
    """The value of the job's `size` or `keep` that this output answers."""
    return show_bytes(report.size) if report.size else f"{report.keep:g}"


def scored_on(quality: Quality) -> str:
    counts = {
        "rows with images": quality.image_rows,
        f"windows of {quality.length} tokens": quality.windows - quality.image_rows,
    }
    return " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
