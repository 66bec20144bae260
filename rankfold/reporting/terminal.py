"""Results as text for a terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankfold.config.units import show_bytes, show_seconds
from rankfold.errors import plain
from rankfold.reporting.figures import all_rows, errors_sentence
from rankfold.reporting.forecast import Forecast
from rankfold.reporting.rank_map import RankMap
from rankfold.reporting.report import Report
from rankfold.reporting.warnings import untouched_sentence, warnings_of


def table(header: list[str], rows: Sequence[Sequence[str]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for position, title in enumerate(header):
        result.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(plain(cell)) for cell in row))  # here, so that the columns are measured right
    return result


def summarise(report: Report) -> RenderableType:
    found = warnings_of(report)
    times = ", ".join(f"{stage} {show_seconds(seconds)}" for stage, seconds in report.seconds.items())
    header, *kept = RankMap.of(report.matrices).summary()
    lines = [
        errors_sentence(report),
        untouched_sentence(report.untouched, report.bytes.model_before),
        f"Time: {times}",
        f"Report: {report.output.rstrip('/')}/report.html",
        *found.cautions,
    ]
    return Group(
        Text(f"Wrote {report.output}", style="bold"),
        table(header, kept),
        Text(),
        table(["", "before", "after", ""], all_rows(report)),
        *(Text(line) for line in lines if line),
        *(Text(loss, style="bold") for loss in found.losses),
        *([Text("What to try:")] if found.remedies else []),
        *(Text(f"- {remedy}") for remedy in found.remedies),
    )


def _rank(share: float | None) -> str:
    return "out of reach" if share is None else f"{share:.0%}"


def summarise_plan(plan: Forecast) -> RenderableType:
    sized = plan.outputs[0].size is not None
    outputs = [
        [
            output.output,
            show_bytes(output.size) if output.size else f"{output.keep:.4g}",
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
        Text(untouched_sentence(plan.untouched, plan.model_bytes)),
        *([Text(f"Assumes {plan.assumed}.")] if plan.assumed else []),
        Text("\nEach output's size, and the share of the rank that each precision would leave at that size:"),
        table(
            ["output", "size" if sized else "keep", "tensors", *plan.outputs[0].rank_by_precision], outputs
        ),
        *(
            []
            if sized
            else [Text("With `size` in place of `keep`, `auto` also chooses each matrix's bit width.")]
        ),
        Text(),
        table(["", "uses", "needs"], rows),
        Text(f"\nTime, roughly {show_seconds(sum(plan.seconds.values()))}: {times}"),
        *(Text(f"This machine cannot run it. {problem}") for problem in plan.problems),
    )
