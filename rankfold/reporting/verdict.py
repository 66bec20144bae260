"""What a result amounts to, in a sentence or two, and whether it passes `evaluation.max_kl`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rankfold.reporting.report import Report
from rankfold.reporting.warnings import accuracies, loops, warnings_of

# A model is close to its source up to this ratio of perplexities, and the KL that equals it.
_RATIO = 1.05
_KL = math.log(_RATIO)
_CLEAR_ERRORS = 2

Grade = Literal["close", "some", "much", "unmeasured"]
_HEADLINES: dict[Grade, str] = {
    "close": "Close to its source",
    "some": "Some quality is lost",
    "much": "Much quality is lost",
    "unmeasured": "Quality was not measured",
}


@dataclass(frozen=True)
class Verdict:
    """Plain text, which may hold the names of corpora and tasks."""

    grade: Grade
    failed: bool
    headline: str
    evidence: str


def _max_kl(report: Report) -> float | None:
    return (report.job["evaluation"] or {}).get("max_kl")


def gate_failure(report: Report) -> str | None:
    """Why the output fails `evaluation.max_kl`, if it does."""
    kls = {name: quality.kl for name, quality in report.perplexity.items() if quality.kl is not None}
    if (limit := _max_kl(report)) is None or not kls:
        return None
    name = max(kls, key=kls.__getitem__)
    return f"the KL on {name} is {kls[name]:.4g}, above the limit of {limit:g}" if kls[name] > limit else None


def _clear_falls(report: Report) -> dict[str, float]:
    """The accuracies that fell by more than their noise. Without a standard error, any fall counts."""
    return {
        name: -score.change
        for name, score in accuracies(report).items()
        if -score.change > _CLEAR_ERRORS * (score.change_stderr or 0)
    }


def _evidence(report: Report, ratio: float, kl: float | None) -> Iterator[str]:
    if report.perplexity:
        start = "Perplexity" if len(report.perplexity) == 1 else "At worst, perplexity"
        change = f"{ratio:.1f} times the source's" if ratio >= 2 else f"{abs(ratio - 1):.1%}"
        change += "" if ratio >= 2 else " higher" if ratio >= 1 else " lower"
        yield f"{start} is {change}" + ("." if kl is None else f" and the KL is {kl:.3g} nats a token.")
    if falls := _clear_falls(report):
        name = max(falls, key=falls.__getitem__)
        yield f"The largest clear fall in accuracy is {100 * falls[name]:.1f} points, on {name}."
    elif accuracies(report):
        yield "No accuracy fell by more than two standard errors."
    if loops(report):
        yield "It repeats itself where its source does not."


def verdict_of(report: Report) -> Verdict:
    qualities = report.perplexity.values()
    ratio = max((quality.ratio for quality in qualities), default=1)
    kl = max((quality.kl for quality in qualities if quality.kl is not None), default=None)
    grade: Grade = "close"
    if not report.perplexity and not report.tasks:
        grade = "unmeasured"
    elif warnings_of(report).losses:
        grade = "much"
    elif ratio > _RATIO or (kl or 0) > _KL or _clear_falls(report) or loops(report):
        grade = "some"
    share = report.bytes.model_after / report.bytes.source
    summary, sentences = f"{_HEADLINES[grade]}, at {share:.0%} of the size.", [*_evidence(report, ratio, kl)]
    if failure := gate_failure(report):
        return Verdict(grade, True, f"Failed its gate: {failure}.", " ".join([summary, *sentences]))
    if kl is not None and (limit := _max_kl(report)) is not None:
        sentences.append(f"It passes its gate, a KL of at most {limit:g}.")
    return Verdict(grade, False, summary, " ".join(sentences))
