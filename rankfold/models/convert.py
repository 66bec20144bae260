"""A compressed checkpoint in layouts that other tools already read. Every weight keeps its value."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Part, Tensors, Weights
from rankfold.models.pack_quantized import (
    PARTS,
    packed_tensors,
    packed_widths,
    quantization_config,
    with_columns,
)
from rankfold.models.runtime.rankfold_forms import Form, projection_shape
from rankfold.models.runtime.rankfold_matrices import GROUP, build_matrix, integer_bits
from rankfold.models.runtime.rankfold_tables import table_specs
from rankfold.models.streaming import StreamedModel
from rankfold.models.writing import ShardWriter, to_json, total_size


class ExportFormat(Protocol):
    option: ClassVar[str]
    loader: ClassVar[str]  # the package that reads it in transformers, as a requirement
    width_multiple: ClassVar[int]  # of a compressed module's inputs
    config: dict[str, Any]

    def __init__(self, checkpoint: Checkpoint) -> None: ...

    def replace(self, index: int, weights: Weights) -> Tensors:
        """New tensors for the layer's compressed modules. A bias that is left out stays as it is."""

    def growth(self) -> list[str]:
        """What makes the export larger than a user would expect."""
        return []

    def table(self, checkpoint: Checkpoint, name: str, matrix: Tensors) -> Tensors:
        """New tensors for a packed table: its floats, unless a layout has better."""
        weight = f"{name}.weight"
        rows, columns = checkpoint.blueprint.skeleton().get_parameter(weight).shape
        with torch.device("meta"):
            packed = build_matrix(checkpoint.blueprint.forms[name]["matrix"], rows, columns, checkpoint.dtype)
        packed.load_state_dict(matrix, assign=True)
        return {checkpoint.tied.get(weight, weight): packed.dense()}


def _padded(rows: Tensor, count: int, chunks: int) -> Tensor:
    """With zeros after each of its `chunks` equal runs of rows, to make `count` rows in all."""
    if len(rows) == count:
        return rows
    whole = rows.new_zeros(chunks, count // chunks, *rows.shape[1:])
    whole[:, : len(rows) // chunks] = rows.unflatten(0, (chunks, -1))
    return whole.flatten(0, 1)


class DenseFormat(ExportFormat):
    """Every form multiplied out, so the checkpoint is as large as its source."""

    option, loader, width_multiple = "--dense", "transformers", 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.blueprint.config
        self._model = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)

    def replace(self, index: int, weights: Weights) -> Tensors:
        tensors: Tensors = {}
        for name, form in self._model.layer(index, weights).named_modules():
            if isinstance(form, Form):
                stock, chunks = self._model.templates[index].get_submodule(name), form.spec.get("chunks", 1)
                m, n = projection_shape(stock) or (0, 0)
                W = form.dense().to(weights.tensors[f"{name}.weight"].dtype)
                W = pad(_padded(W, m, chunks), (0, n - form.in_features))
                tensors[f"{name}.weight"] = W.T if isinstance(stock, Conv1D) else W
                if form.bias is not None:
                    tensors[f"{name}.bias"] = _padded(weights.tensors[f"{name}.bias"], m, chunks)
        return tensors


class CompressedTensorsFormat(ExportFormat):
    """Integer matrices stay packed. Dropped channels come back as zeros, and an embedding as floats."""

    option, loader, width_multiple = "--compressed-tensors", "compressed-tensors>=0.21", GROUP

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._model = checkpoint, checkpoint.blueprint.skeleton()
        self._widths = packed_widths(checkpoint, self._model, checkpoint.blueprint.forms)
        if not self._widths:
            raise InputError("no module would stay in integers in that layout; export with --dense")
        quantization = quantization_config(checkpoint, self._widths)
        self.config = checkpoint.blueprint.config | {"quantization_config": quantization}

    def growth(self) -> list[str]:
        forms, widths = self._checkpoint.blueprint.forms, self._widths
        causes = {
            "becomes floats": [name for name in table_specs(forms) if name not in widths],
            "gets the bit width of the projections that vLLM joins it with": [
                name for name, bits in widths.items() if bits != integer_bits(forms[name]["matrix"])
            ],
            "gets its dropped channels back, as zeros": [
                name for name, spec in forms.items() if "outputs" in spec or "inputs" in spec
            ],
        }
        return [
            f"{names[0]} {what}" + (f" ({len(names)} modules in all)" if len(names) > 1 else "")
            for what, names in causes.items()
            if names
        ]

    def replace(self, index: int, weights: Weights) -> Tensors:
        tensors: Tensors = {}
        for name, spec in weights.forms.items():
            full_name = self._checkpoint.prefix(index) + name
            m, n = self._model.get_parameter(f"{full_name}.weight").shape
            bits, chunks = self._widths[full_name], spec.get("chunks", 1)
            matrix = {part: _padded(weights.tensors[f"{name}.matrix.{part}"], m, chunks) for part in PARTS}
            matrix = with_columns(matrix, integer_bits(spec["matrix"]) or 0, spec.get("inputs", n), bits, n)
            tensors |= packed_tensors(name, matrix, bits)
            if f"{name}.bias" in weights.tensors:
                tensors[f"{name}.bias"] = _padded(weights.tensors[f"{name}.bias"], m, chunks)
        return tensors

    def table(self, checkpoint: Checkpoint, name: str, matrix: Tensors) -> Tensors:
        if name in self._widths:
            return packed_tensors(name, matrix, self._widths[name])
        return super().table(checkpoint, name, matrix)


def _converted(layout: ExportFormat, index: int, weights: Weights) -> Tensors:
    inside = tuple(f"{name}." for name in weights.forms)
    biases = {f"{name}.bias" for name in weights.forms}
    kept = {name: t for name, t in weights.tensors.items() if name in biases or not name.startswith(inside)}
    return kept | layout.replace(index, weights)


def _tables(checkpoint: Checkpoint, layout: ExportFormat, names: list[str]) -> Weights:
    """In place of the packed tables among `names`."""
    tensors: Tensors = {}
    for name in table_specs(checkpoint.blueprint.forms):
        if f"{name}.matrix.codes" in names:
            prefix = f"{name}.matrix."
            stored = checkpoint.load(Part(checkpoint.id, tuple(prefix + part for part in PARTS), prefix))
            tensors |= layout.table(checkpoint, name, stored.tensors)
    return Weights(tensors, {})


def write_converted(
    checkpoint: Checkpoint, layout: ExportFormat, folder: Path, advance: Callable[[str], None]
) -> int:
    """Returns the bytes of the tensors written."""
    writer = ShardWriter(folder, checkpoint, hub_names=True)
    shards = [
        writer.write_outer(number, _tables(checkpoint, layout, writer.outer_names(number)))
        for number in range(writer.outer_count)
    ]
    for index, weights in checkpoint.layers(range(checkpoint.depth)):
        shards.append(writer.write_layer(index, _converted(layout, index, weights)))
        advance(f"layer {index}")
    writer.finish(shards, {"config.json": to_json(layout.config)})
    return total_size(shards)
