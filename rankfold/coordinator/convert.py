"""`rankfold export`: a compressed checkpoint in another tool's layout, one layer at a time."""

from collections.abc import Callable

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.stock import Layout, restocked
from rankfold.models.writing import ShardWriter, to_json
from rankfold.progress import Progress
from rankfold.storage.output import Output


def convert(
    model: str, location: str, make_layout: Callable[[Checkpoint], Layout], trust_remote_code: bool
) -> int:
    """Returns the bytes of the tensors written."""
    checkpoint, output = Checkpoint(model, trust_remote_code), Output(location)
    if not checkpoint.blueprint.forms:
        raise InputError(f"{model} has no compressed module, so other tools load it as it is")
    if output.folder.exists("report.json"):
        raise InputError(f"{location} holds a job's result; name a new or empty folder")
    output.check()
    layout = make_layout(checkpoint)
    with Progress().bar("export", checkpoint.depth) as advance, output.staging("converted") as folder:
        shards = ShardWriter(folder, checkpoint, hub_names=True)
        for index, weights in checkpoint.layers(range(checkpoint.depth)):
            shards.write_layer(index, restocked(layout, index, weights))
            advance(f"layer {index}")
        shards.finish({"config.json": to_json(layout.config)})
    return shards.total_size
