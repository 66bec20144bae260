"""`rankfold export`: a compressed checkpoint in another tool's layout, one layer at a time."""

import logging

from rankfold.config.job_file import checked
from rankfold.config.section import Location, PathText, Section
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import DenseFormat, ExportFormat, write_converted
from rankfold.models.layout_check import check_layout
from rankfold.reporting.documents import export_documents
from rankfold.reporting.progress import Progress
from rankfold.storage.disk import naming_full_disk
from rankfold.storage.locations import check_apart
from rankfold.storage.output import CONVERTED, Output

log = logging.getLogger(__name__)


class _Places(Section):
    model: PathText
    output: Location


def _check_output(output: Output, checkpoint: Checkpoint) -> None:
    location = output.folder.location
    if output.is_job_result():
        raise InputError(f"output: {location} holds a job's result; name a new or empty folder")
    check_apart("output", location, "model", [checkpoint.source.folder, *checkpoint.files])
    output.check()


def _change_times(checkpoint: Checkpoint) -> list[int]:
    return [path.stat().st_ctime_ns for path in checkpoint.files]


def convert(model: str, location: str, layout: type[ExportFormat], trust_remote_code: bool) -> int:
    """Returns the bytes of the tensors written."""
    places = checked(_Places, {"model": model, "output": location})
    checkpoint, output = Checkpoint(places.model, trust_remote_code), Output(places.output)
    if not (checkpoint.blueprint.forms or checkpoint.quantised_bytes):
        raise InputError(f"{model} has no compressed module, so other tools load it as it is")
    if checkpoint.quantised_bytes and layout is not DenseFormat:
        raise InputError(f"{model} is a quantised checkpoint already; only --dense converts it")
    _check_output(output, checkpoint)
    export_format, times = layout(checkpoint), _change_times(checkpoint)
    check_layout(checkpoint.blueprint, layout)
    for cause in export_format.growth():
        log.warning("the export is larger than the model: %s", cause)
    with (
        output.exclusive(),
        Progress().bar("export", checkpoint.depth) as advance,
        output.staging(CONVERTED) as folder,
        naming_full_disk(folder),
    ):
        _check_output(output, checkpoint)  # a job may have ended there before we had the lock
        size = write_converted(checkpoint, export_format, folder, advance)
        names, option = [path.name for path in folder.iterdir()], layout.option.removeprefix("--")
        for name, content in export_documents(checkpoint, option, places.output, size, names).items():
            (folder / name).write_bytes(content)
        if _change_times(checkpoint) != times:
            raise InputError(f"model: {model} was written to during the export; wait for its job to end")
    return size
