"""People publish output folders, so the page and the card name no private path and no cluster."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from rankfold.config.job import Job
from rankfold.models.files import ModelFiles
from rankfold.reporting.report import Report

log = logging.getLogger(__name__)

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Origin:
    """The source model."""

    name: str
    hub_id: str | None
    licence: dict[str, Any]  # as its own card states it

    @classmethod
    def of(cls, source: ModelFiles) -> "Origin":
        cached = re.search(r"/models--([\w.-]+)/snapshots/[0-9a-f]+$", source.folder.as_posix())
        hub_id = source.name if source.on_hub else cached and cached[1].replace("--", "/")
        return cls(hub_id or source.folder.name, hub_id, _licence(source))

    @classmethod
    def of_output(cls, output: ModelFiles, report: Report) -> "Origin":
        """From what an output's own card says of it."""
        hub_id = _front_matter(output).get("base_model")
        hub_id = hub_id if isinstance(hub_id, str) else None
        return cls(hub_id or PurePosixPath(report.job["model"]).name, hub_id, _licence(output))


def _licence(source: ModelFiles) -> dict[str, Any]:
    stated = _front_matter(source)
    return {key: stated[key] for key in _LICENCE_KEYS if stated.get(key)}


def _front_matter(source: ModelFiles) -> dict[str, Any]:
    card = source.folder / "README.md"
    try:
        if source.on_hub and not card.exists():
            card = Path(huggingface_hub.hf_hub_download(source.name, card.name, revision=source.folder.name))
        return huggingface_hub.metadata_load(card) or {}
    except Exception as error:  # a model needs no card, and the hub's client raises many classes
        log.debug("no licence id from %s: %s", card, error)
        return {}


def _short(name: str) -> str:
    return PurePosixPath(name).name if name.startswith(("/", "~", "./", "../")) else name


def _short_data(data: Any) -> Any:
    if isinstance(data, list):
        return [_short_data(item) for item in data]
    if isinstance(data, dict):
        return data | {key: _short(data[key]) for key in ("path", "label", "images") if key in data}
    return _short(data)


def public_job(report: Report, origin: Origin) -> dict[str, Any]:
    """A job file for this one output, without its defaults."""
    job = Job.model_validate(report.job | {"size": report.size}).model_dump(
        mode="json", exclude_defaults=True, exclude={"cluster", "store"}
    )
    job |= {"model": origin.name, "output": PurePosixPath(report.output).name or "out"}
    if "keep" in job:
        job["keep"] = report.keep
    for section in (job["calibration"], job.get("evaluation") or {}):
        for key in section.keys() & {"data", "tasks", "task_data"}:
            section[key] = _short_data(section[key])
    return job


def with_public_names(report: Report) -> Report:
    """Corpora go by their file names, which are numbered where they clash."""
    counts = Counter(map(_short, report.perplexity))
    named = {
        _short(name) + (f" ({number})" if counts[_short(name)] > 1 else ""): quality
        for number, (name, quality) in enumerate(report.perplexity.items(), 1)
    }
    return report.model_copy(update={"perplexity": named})
