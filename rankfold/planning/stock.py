"""What `format: compressed-tensors` can hold of a model."""

from collections.abc import Mapping
from dataclasses import replace

from rankfold.errors import InputError
from rankfold.methods.sizes import GROUP
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import CompressedTensorsFormat
from rankfold.models.layout_check import check_layout
from rankfold.models.pack_quantized import UnpackableError, packed_widths, quantization_config
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.structure import Projection
from rankfold.models.tables import Table
from rankfold.models.vllm_tables import takes_embedding, takes_head


def holds_table(checkpoint: Checkpoint, table: Table, bits: int) -> bool:
    embedding = not table.embedding or takes_embedding(checkpoint.blueprint, bits)
    head = not table.head or takes_head(checkpoint.blueprint, table.rows, bits)
    return embedding and head and not table.columns % GROUP


def untie(checkpoint: Checkpoint, tables: list[Table]) -> tuple[Checkpoint, list[Table]]:
    """vLLM ties only floats, and two packed tables are smaller than one of floats."""
    tied = next((table for table in tables if table.embedding and table.head), None)
    if not (tied and tied.embedding and tied.head):
        return checkpoint, tables
    halves = replace(tied, name=tied.embedding, head=None), replace(tied, name=tied.head, embedding=None)
    return checkpoint.untied(), list(halves)


def check_stock(checkpoint: Checkpoint, matrices: Mapping[str, Projection], tables: list[Table]) -> None:
    """Refuses, before any work, what `rankfold export` would refuse afterwards."""
    whole: Spec = {"form": "dense", "matrix": integer_spec(4)}
    forms = {
        name: whole | {"experts": own.experts} if own.experts else whole for name, own in matrices.items()
    }
    forms |= {table.name: {"form": "head", "matrix": integer_spec(4)} for table in tables if table.head}
    try:
        quantization_config(checkpoint, packed_widths(checkpoint, checkpoint.blueprint.skeleton(), forms))
        check_layout(replace(checkpoint.blueprint, forms=forms), CompressedTensorsFormat)
    except UnpackableError as error:
        remedy = f"{error.remedy}, or " if error.remedy else ""
        raise InputError(f"format: {error.problem}; {remedy}use `format: rankfold`") from None
