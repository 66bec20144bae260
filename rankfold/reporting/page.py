"""`report.html`: one page that needs no network and no script."""

from collections.abc import Callable, Sequence

from rankfold.reporting import figures
from rankfold.reporting.charts import Chart, Line, Point, draw
from rankfold.reporting.public import Origin, public_job, with_public_names
from rankfold.reporting.rank_map import RankMap
from rankfold.reporting.rendering import render
from rankfold.reporting.report import Quality, Report
from rankfold.reporting.serving import serving_commands
from rankfold.reporting.verdict import verdict_of
from rankfold.reporting.warnings import guards, untouched_sentence, warnings_of

_LOGARITHMIC_RATIO = 20
# A value and its standard error.
_Measured = tuple[float | None, float | None]


def _drift_chart(report: Report) -> Chart:
    lines = (
        Line.numbered(number, name, [Point(layer, 100 * drift) for layer, drift in enumerate(quality.drift)])
        for number, (name, quality) in enumerate(report.perplexity.items())
        if quality.drift
    )
    return Chart("layer", "drift", tuple(lines), "{x:g}%", whole_x=True)


def _budget_charts(budgets: list[Report]) -> tuple[Chart, Chart]:
    """Perplexity and KL against size. Each line ends at the dense model."""
    dense_size = budgets[0].bytes.model_before
    unit, factor = ("GB", 1e9) if dense_size >= 1e9 else ("MB", 1e6)

    def points(values: Sequence[_Measured], dense: float) -> list[Point]:
        known = [
            Point(report.bytes.model_after / factor, value, error or 0)
            for report, (value, error) in zip(budgets, values, strict=True)
            if value is not None
        ]
        return known and [*known, Point(dense_size / factor, dense)]

    def lines(measure: Callable[[Quality], _Measured], dense: float) -> tuple[Line, ...]:
        return tuple(
            Line.numbered(number, name, found)
            for number, name in enumerate(budgets[0].perplexity)
            if (found := points([measure(report.perplexity[name]) for report in budgets], dense))
        )

    ratios, kls = lines(lambda q: (q.ratio, q.ratio_stderr), 1), lines(lambda q: (q.kl, q.kl_stderr), 0)
    if predicted := points([(report.predicted_kl, None) for report in budgets], 0):
        kls += (Line("predicted", tuple(sorted(predicted)), "#888888", "dashed"),)
    steep = any(point.y > _LOGARITHMIC_RATIO for line in ratios for point in line.points)
    size = f"whole model, {unit}"
    return (
        Chart(size, "perplexity ÷ dense", ratios, "{x:g}×", y_floor=None, logarithmic=steep),
        Chart(size, "KL, nats a token", kls),
    )


def render_page(report: Report, budgets: list[Report], origin: Origin, brief: bool = False) -> bytes:
    """`budgets` are the job's finished reports, this one included. A `brief` page has the figures alone."""
    report, job = with_public_names(report), public_job(report, origin)
    budgets = sorted(
        map(with_public_names, budgets), key=lambda other: (other.size, other.keep), reverse=True
    )
    return render(
        "report.html",
        report=report,
        budgets=budgets,
        origin=origin,
        brief=brief,
        job=job,
        verdict=verdict_of(report),
        commands=serving_commands(report, job["output"]),
        figures=figures,
        warnings=warnings_of(report),
        guards=guards(report),
        untouched=untouched_sentence(report.untouched, report.bytes.model_before),
        map=RankMap.of(report.matrices),
        draw=draw,
        drift_chart=_drift_chart(report),
        budget_charts=_budget_charts(budgets),
    )
