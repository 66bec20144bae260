"""Writes each output's card and page, where they are missing or out of date."""

import json
from functools import cache, partial
from pathlib import Path

from rankfold.models.checkpoint import Checkpoint
from rankfold.reporting.card import render_card
from rankfold.reporting.page import render_page
from rankfold.reporting.public import Origin
from rankfold.reporting.report import Report
from rankfold.storage.hashing import artifact_key, file_digest
from rankfold.storage.output import CARD, PAGE, Output

_MANIFEST_ENTRY = 300  # bytes that recording the page adds


@cache
def _layout() -> list[str]:
    """A release that changes the documents writes them again."""
    here = Path(__file__).parent
    return [file_digest(path) for path in sorted([*here.glob("*.py"), *here.glob("templates/*")])]


def _card(output: Output, report: Report, origin: Origin, sees_images: bool) -> bytes:
    has_code = "auto_map" in json.loads(output.folder.read("config.json"))
    return render_card(report, origin, output.folder.names(), has_code, sees_images)


def _page(output: Output, report: Report, budgets: list[Report], origin: Origin) -> bytes:
    page, folder = render_page(report, budgets, origin), output.folder
    if size := report.job["size"]:
        replaced = len(folder.read(PAGE)) if folder.exists(PAGE) else 0
        if folder.size() - replaced + len(page) + _MANIFEST_ENTRY > size:
            return render_page(report, budgets, origin, brief=True)
    return page


def write_documents(reports: list[Report], source: Checkpoint) -> None:
    """`reports` are those of one job's finished budgets. Every page compares them all."""
    if not reports:
        return
    origin, figures = Origin.of(source.source), [report.model_dump() for report in reports]
    inputs = artifact_key("documents", reports=figures, origin=repr(origin), layout=_layout())
    for report in reports:
        output = Output(report.output)
        output.write_document(CARD, inputs, partial(_card, output, report, origin, source.blueprint.sees))
        output.write_document(PAGE, inputs, partial(_page, output, report, reports, origin))
