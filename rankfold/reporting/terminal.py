"""Results as text for a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from rankfold.config.units import show_bytes, show_seconds
from rankfold.reporting.figures import Row, Section, errors_sentence, sections, size_rows
from rankfold.reporting.forecast import Forecast
from rankfold.reporting.public import with_public_names
from rankfold.reporting.rank_map import RankMap
from rankfold.reporting.report import Report
from rankfold.reporting.serving import serving_commands
from rankfold.reporting.terminal_tables import sectioned_table, table, unbroken
from rankfold.reporting.verdict import verdict_of
from rankfold.reporting.warnings import untouched_sentence, warnings_of


def summarise(report: Report) -> RenderableType:
    found, verdict = warnings_of(with_public_names(report)), verdict_of(with_public_names(report))
    times = ", ".join(f"{stage} {show_seconds(seconds)}" for stage, seconds in report.seconds.items())
    header, *kept = RankMap.of(report.matrices).summary()
    lines = [
        errors_sentence(report),
        untouched_sentence(report.untouched, report.bytes.model_before),
        f"Time: {times}",
        *found.cautions,
    ]
    return Group(
        Text.assemble((verdict.headline, "bold"), f" {verdict.evidence}".rstrip()),
        unbroken(f"Wrote {report.output}"),
        unbroken(f"Report: {report.output.rstrip('/')}/report.html"),
        *(unbroken(f"Serve: {command}") for command in serving_commands(report, report.output)),
        Text(),
        sectioned_table(Row("", "before", "after"), [Section("", "", size_rows(report)), *sections(report)]),
        Text(),
        table(header, kept),
        Text(),
        *(Text(line) for line in lines if line),
        *(Text(loss, style="bold") for loss in found.losses),
        *([Text("What to try:")] if found.remedies else []),
        *(Text(f"- {remedy}") for remedy in found.remedies),
    )


def _rank(share: float | None) -> str:
    return "out of reach" if share is None else f"{share:.0%}"


def _serving(plan: Forecast) -> Iterator[str]:
    yield f"\nLoads in {'; '.join(plan.engines)}."
    if not plan.card:
        yield "Set `cluster.device_memory` to see how much KV cache fits beside it on your GPU."
    for output in (output for output in plan.outputs if plan.card and output.cache_tokens is not None):
        room = f"a KV cache of about {output.cache_tokens:,} tokens" if output.cache_tokens else "no KV cache"
        yield f"A GPU of {show_bytes(plan.card or 0)} has room for {room} beside {output.output}."


def summarise_plan(plan: Forecast) -> RenderableType:
    sized = plan.outputs[0].size is not None
    stored = f"quantised to {show_bytes(plan.quantised_bytes)}; as floats, " if plan.quantised_bytes else ""
    outputs = [
        [
            output.output,
            show_bytes(output.size) if output.size else f"{output.keep:.4g}",
            show_bytes(output.tensors),
            *map(_rank, output.rank_by_precision.values()),
        ]
        for output in plan.outputs
    ]
    ranks = ", and the share of the rank that each precision would leave at that size"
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
        Text(f"{plan.model}: {stored}{show_bytes(plan.model_bytes)} in {plan.layers} layers", style="bold"),
        Text(f"{plan.matrices} targets of {show_bytes(plan.target_bytes)}; {plan.workers} × {plan.device}"),
        Text(untouched_sentence(plan.untouched, plan.model_bytes)),
        *([Text(f"Assumes {plan.assumed}.")] if plan.assumed else []),
        Text("\nEach output's size" + ranks * bool(plan.outputs[0].rank_by_precision) + ":"),
        table(
            ["output", "size" if sized else "keep", "tensors", *plan.outputs[0].rank_by_precision], outputs
        ),
        *(
            []
            if sized
            else [Text("With `size` in place of `keep`, `auto` also chooses each matrix's bit width.")]
        ),
        *map(Text, _serving(plan)),
        Text(),
        table(["", "uses", "needs"], rows),
        Text(f"\nTime, roughly {show_seconds(sum(plan.seconds.values()))}: {times}"),
        *(Text(f"This machine cannot run it. {problem}") for problem in plan.problems),
    )
