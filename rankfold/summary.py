"""Results as text for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankfold.report import Report
from rankfold.units import show_bytes, show_seconds

_OVERLAP = 0.01


def table(header: list[str], rows: list[list[str]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for position, title in enumerate(header):
        result.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def warnings(report: Report) -> list[str]:
    found = [
        f"{quality.calibration_overlap:.0%} of {name} is also calibration text, so its perplexity flatters."
        for name, quality in report.perplexity.items()
        if quality.calibration_overlap >= _OVERLAP
    ]
    if report.guards_fired:
        found.append(f"The stability guard raised the damping of {report.guards_fired} matrices.")
    return found


def summarise(report: Report) -> RenderableType:
    sizes = report.bytes
    pairs = {
        "targeted weights": (sizes.targets_before, sizes.targets_after),
        "whole model": (sizes.model_before, sizes.model_after),
    }
    if sizes.resident != sizes.model_after:
        pairs["in memory"] = sizes.model_before, sizes.resident
    rows = [
        [name, show_bytes(old), show_bytes(new), f"{new / old:.1%}"] for name, (old, new) in pairs.items()
    ]
    rows += [
        [
            f"perplexity, {name}",
            f"{value.dense:.2f}",
            f"{value.compressed:.2f}",
            f"{value.compressed / value.dense:.2f}×",
        ]
        for name, value in report.perplexity.items()
    ]
    times = ", ".join(f"{stage} {show_seconds(seconds)}" for stage, seconds in report.seconds.items())
    lines = [Text(line) for line in (f"Time: {times}", *warnings(report))]
    return Group(
        Text(f"Wrote {report.output}", style="bold"), table(["", "before", "after", ""], rows), *lines
    )
