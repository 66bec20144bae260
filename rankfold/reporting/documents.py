"""Writes each output's `report.json`, card and page.

Under `size` they share the room that the weights leave, in that order, and each is shortened until it fits.
So the evaluation never changes the weights.
"""

import json
import logging
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from rankfold.models.checkpoint import Checkpoint
from rankfold.reporting.card import render_card
from rankfold.reporting.page import render_page
from rankfold.reporting.public import Origin
from rankfold.reporting.report import Report
from rankfold.storage.hashing import artifact_key, file_digest
from rankfold.storage.output import CARD, DOCUMENTS, PAGE, REPORT, Output

log = logging.getLogger(__name__)

# About what a card and a page take, with samples of the greatest length.
DOCUMENT_BYTES = 21_000
# What the page's map adds for a matrix, and its charts for a list of up to three sizes on two corpora.
_PER_MATRIX, _COMPARISON = 100, 22_000


def document_bytes(matrices: int, compares_budgets: bool) -> int:
    """The room that a card and a page need, short of many corpora or a long list of guards."""
    return DOCUMENT_BYTES + _PER_MATRIX * matrices + _COMPARISON * compares_budgets


@cache
def _layout() -> list[str]:
    """A release that changes the documents writes them again."""
    here = Path(__file__).parent
    return [file_digest(path) for path in sorted([*here.glob("*.py"), *here.glob("templates/*")])]


def _output_of(report: Report) -> Output:
    return Output(report.output, report.size)


def read_report(output: Output) -> Report:
    try:
        return Report.model_validate_json(output.folder.read(REPORT))
    except ValueError:
        raise output.changed(REPORT) from None


def _report_json(report: Report, room: float) -> bytes:
    indented = report.model_dump_json(indent=2).encode() + b"\n"
    if len(indented) + document_bytes(len(report.matrices), isinstance(report.job["size"], list)) <= room:
        return indented
    if len(content := report.model_dump_json().encode()) <= room:
        return content
    left_out = "samples and drift"
    content = report.model_dump_json(exclude={"samples": True, "perplexity": {"__all__": {"drift"}}}).encode()
    if len(content) > room:
        left_out = "evaluation"
        content = report.model_dump_json(exclude={"samples", "perplexity", "tasks"}).encode()
    log.warning("`size` leaves no room for the %s in %s; `rankfold run --json` prints all", left_out, REPORT)
    return content


def write_report(report: Report) -> None:
    output = _output_of(report)
    content = _report_json(report, output.room_for(REPORT, *DOCUMENTS))
    if len(content) > output.room_for(REPORT):
        output.remove_documents()
    output.update({REPORT: content})


def _first_that_fits(output: Output, name: str, versions: Iterable[bytes]) -> bytes | None:
    room = output.room_for(name)
    content = next((version for version in versions if len(version) <= room), None)
    if content is None:
        log.warning("`size` leaves no room for %s; evaluate on fewer corpora to get it", name)
    return content


def _card(output: Output, report: Report, origin: Origin, sees_images: bool) -> bytes | None:
    has_code = "auto_map" in json.loads(output.folder.read("config.json"))
    if output.limit:
        output.remove_documents([PAGE])  # it is written next, in the room that the card leaves
    render = partial(render_card, report, origin, output.folder.names(), has_code, sees_images)
    return _first_that_fits(output, CARD, map(render, (False, True)))


def _page(output: Output, report: Report, budgets: list[Report], origin: Origin) -> bytes | None:
    return _first_that_fits(output, PAGE, map(partial(render_page, report, budgets, origin), (False, True)))


def write_documents(reports: list[Report], source: Checkpoint) -> None:
    """`reports` are those of one job's finished budgets. Every page compares them all."""
    if not reports:
        return
    origin, figures = Origin.of(source.source), [report.model_dump() for report in reports]
    inputs = artifact_key("documents", reports=figures, origin=repr(origin), layout=_layout())
    for report in reports:
        output = _output_of(report)
        output.write_document(CARD, inputs, partial(_card, output, report, origin, source.blueprint.sees))
        output.write_document(PAGE, inputs, partial(_page, output, report, reports, origin))
        if output.limit:
            output.check_size(output.size())


def export_documents(
    model: Checkpoint, layout: str, location: str, size: int, files: list[str]
) -> dict[str, bytes]:
    """For the export of `model` to `location`: its tensors take `size`. Empty without the job's report."""
    try:
        report = Report.model_validate_json((model.source.folder / REPORT).read_bytes())
    except (OSError, ValueError):
        log.warning("the export has no card and no report, as the model has no readable %s", REPORT)
        return {}
    sizes, origin = report.bytes, Origin.of_output(model.source, report)
    report.export, report.output = layout, location
    sizes.targets_after += size - sizes.model_after
    sizes.model_after = sizes.resident = size
    return {
        REPORT: _report_json(report, float("inf")),
        CARD: render_card(report, origin, files, bool(model.blueprint.code), model.blueprint.sees),
        PAGE: render_page(report, [report], origin),
    }
