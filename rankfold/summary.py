"""Results as text for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankfold.forecast import Forecast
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


def _rank(share: float | None) -> str:
    return "out of reach" if share is None else f"{share:.0%}"


def summarise_plan(plan: Forecast) -> RenderableType:
    outputs = [
        [
            output.output,
            f"{output.keep:.4g}",
            show_bytes(output.tensors),
            *map(_rank, output.rank_by_precision.values()),
        ]
        for output in plan.outputs
    ]
    needs = {
        "device memory, each worker": (plan.device_memory, plan.least_device_memory),
        "host memory, each worker": (plan.host_memory, plan.least_host_memory),
        "scratch disk, each worker": (plan.scratch, None),
        "store": (plan.store, None),
        "network traffic": (plan.network, None),
    }
    rows = [
        [name, show_bytes(used), show_bytes(least) if least else ""] for name, (used, least) in needs.items()
    ]
    times = ", ".join(f"{stage} {show_seconds(seconds)}" for stage, seconds in plan.seconds.items())
    return Group(
        Text(f"{plan.model}: {show_bytes(plan.model_bytes)} in {plan.layers} layers", style="bold"),
        Text(f"{plan.matrices} targets of {show_bytes(plan.target_bytes)}; {plan.workers} × {plan.device}"),
        *([Text(f"Assumes {plan.assumed}.")] if plan.assumed else []),
        Text("\nEach output's size, and the share of the rank that each precision would leave at that size:"),
        table(["output", "keep", "size", *plan.outputs[0].rank_by_precision], outputs),
        Text(),
        table(["", "uses", "needs"], rows),
        Text(f"\nTime, roughly {show_seconds(sum(plan.seconds.values()))}: {times}"),
        *(Text(f"This machine cannot run it. {problem}") for problem in plan.problems),
    )
