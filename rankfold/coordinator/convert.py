"""`rankfold export`: a compressed checkpoint in another tool's layout, one layer at a time."""

from collections.abc import Callable

from rankfold.config.job_file import checked
from rankfold.config.section import Location, PathText, Section
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import ExportFormat, converted
from rankfold.models.writing import ShardWriter, to_json, total_size
from rankfold.reporting.progress import Progress
from rankfold.storage.disk import naming_full_disk
from rankfold.storage.locations import check_apart
from rankfold.storage.output import CONVERTED, Output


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


def convert(
    model: str, location: str, make_format: Callable[[Checkpoint], ExportFormat], trust_remote_code: bool
) -> int:
    """Returns the bytes of the tensors written."""
    places = checked(_Places, {"model": model, "output": location})
    checkpoint, output = Checkpoint(places.model, trust_remote_code), Output(places.output)
    if not checkpoint.blueprint.forms:
        raise InputError(f"{model} has no compressed module, so other tools load it as it is")
    _check_output(output, checkpoint)
    export_format, times = make_format(checkpoint), _change_times(checkpoint)
    with (
        output.exclusive(),
        Progress().bar("export", checkpoint.depth) as advance,
        output.staging(CONVERTED) as folder,
        naming_full_disk(folder),
    ):
        _check_output(output, checkpoint)  # a job may have ended there before we had the lock
        writer = ShardWriter(folder, checkpoint, hub_names=True)
        shards = [writer.write_outer(number) for number in range(writer.outer_count)]
        for index, weights in checkpoint.layers(range(checkpoint.depth)):
            shards.append(writer.write_layer(index, converted(export_format, index, weights)))
            advance(f"layer {index}")
        writer.finish(shards, {"config.json": to_json(export_format.config)})
        if _change_times(checkpoint) != times:
            raise InputError(f"model: {model} was written to during the export; wait for its job to end")
    return total_size(shards)
