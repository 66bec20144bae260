"""`README.md`: the model card, with the front matter that the Hugging Face hub reads."""

import json
from typing import Any

from rankfold.reporting.figures import errors_sentence, sections, size_rows
from rankfold.reporting.public import Origin, public_job, with_public_names
from rankfold.reporting.rank_map import RankMap
from rankfold.reporting.rendering import render
from rankfold.reporting.report import Report
from rankfold.reporting.serving import serving_commands
from rankfold.reporting.verdict import verdict_of
from rankfold.reporting.warnings import untouched_sentence, warnings_of

_LICENCE_FILES = ("licen", "copying", "notice", "use_policy")


def _front_matter(report: Report, origin: Origin, sees_images: bool) -> dict[str, Any]:
    # The hub refuses a `base_model` that is not one of its ids.
    matter: dict[str, Any] = {"base_model": origin.hub_id} if origin.hub_id else {}
    rounded = any(matrix.bits for matrix in report.matrices.values())
    if origin.hub_id and (rounded or report.job["precision"] not in ("source", "auto")):
        matter["base_model_relation"] = "quantized"
    return {
        **matter,
        **origin.licence,
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if sees_images else "text-generation",
        "tags": ["rankfold", "compressed"],
    }


def render_card(
    report: Report, origin: Origin, files: list[str], has_code: bool, sees_images: bool, brief: bool = False
) -> bytes:
    """`files` are the output's. A `brief` card leaves out all that grows with the number of corpora."""
    report = with_public_names(report)
    job = public_job(report, origin)
    return render(
        "card.md",
        report=report,
        origin=origin,
        job=job,
        front_matter=_front_matter(report, origin, sees_images),
        brief=brief,
        verdict=verdict_of(report),
        commands=serving_commands(report, job["output"]),
        sizes=size_rows(report),
        sections=[] if brief else sections(report),
        errors=errors_sentence(report),
        kept=RankMap.of(report.matrices).summary(),
        warnings=warnings_of(report),
        untouched=untouched_sentence(report.untouched, report.bytes.model_before),
        folder=json.dumps(job["output"], ensure_ascii=False),
        model_class="AutoModelForImageTextToText" if sees_images else "AutoModelForCausalLM",
        reader="processor" if sees_images else "tokenizer",
        has_code=has_code,
        needs_rankfold=not report.export
        and report.job.get("format") == "compressed-tensors"
        and any(matrix.bits and matrix.role == "embedding" for matrix in report.matrices.values()),
        licence_files=[name for name in files if name.lower().startswith(_LICENCE_FILES)],
    )
