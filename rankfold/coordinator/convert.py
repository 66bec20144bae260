"""`rankfold export`: a compressed checkpoint in another tool's layout, one layer at a time."""

from collections.abc import Callable

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import ExportFormat, converted
from rankfold.models.writing import ShardWriter, to_json, total_size
from rankfold.reporting.progress import Progress
from rankfold.storage.output import Output


def convert(
    model: str, location: str, make_format: Callable[[Checkpoint], ExportFormat], trust_remote_code: bool
) -> int:
    """Returns the bytes of the tensors written."""
    checkpoint, output = Checkpoint(model, trust_remote_code), Output(location)
    if not checkpoint.blueprint.forms:
        raise InputError(f"{model} has no compressed module, so other tools load it as it is")
    if output.folder.exists("report.json"):
        raise InputError(f"{location} holds a job's result; name a new or empty folder")
    output.check()
    export_format = make_format(checkpoint)
    with Progress().bar("export", checkpoint.depth) as advance, output.staging("converted") as folder:
        writer = ShardWriter(folder, checkpoint, hub_names=True)
        shards = [writer.write_outer(number) for number in range(writer.outer_count)]
        for index, weights in checkpoint.layers(range(checkpoint.depth)):
            shards.append(writer.write_layer(index, converted(export_format, index, weights)))
            advance(f"layer {index}")
        writer.finish(shards, {"config.json": to_json(export_format.config)})
    return total_size(shards)
