"""A compressed checkpoint in layouts that other tools already read. Every weight keeps its value."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Part, Tensors, Weights
from rankfold.models.pack_quantized import (
    PARTS,
    packed_tensors,
    packed_widths,
    quantization_config,
    with_columns,
)
from rankfold.models.runtime.rankfold_experts import Bank, is_bank
from rankfold.models.runtime.rankfold_forms import Form
from rankfold.models.runtime.rankfold_matrices import GROUP, build_matrix, integer_bits
from rankfold.models.runtime.rankfold_tables import table_specs
from rankfold.models.streaming import StreamedModel
from rankfold.models.structure import Projection, stock_projection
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


def _padded(rows: Tensor, count: int, chunks: int, axis: int = 0) -> Tensor:
    """With zeros after each of its `chunks` equal runs of rows, to make `count` rows in all."""
    if rows.shape[axis] == count:
        return rows
    runs = rows.unflatten(axis, (chunks, -1))
    missing = (0, 0) * (rows.ndim - axis - 1) + (0, (count - rows.shape[axis]) // chunks)
    return pad(runs, missing).flatten(axis, axis + 1)


def _whole_bias(member: Projection, weights: Weights) -> Tensors:
    if (bias := weights.tensors.get(member.bias)) is None:
        return {}
    return {member.bias: _padded(bias, member.m, weights.forms[member.name].get("chunks", 1), bias.ndim - 1)}


class DenseFormat(ExportFormat):
    """Every form multiplied out, so the checkpoint is as large as its source."""

    option, loader, width_multiple = "--dense", "transformers", 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.blueprint.config
        self._model = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)

    def replace(self, index: int, weights: Weights) -> Tensors:
        tensors, layer = Tensors(), self._model.layer(index, weights)
        for name, spec in weights.forms.items():
            member, form = stock_projection(self._model.templates[index], name), layer.get_submodule(name)
            assert isinstance(form, Form | Bank)
            W = form.dense().to(weights.tensors[f"{name}.weight"].dtype)
            W = pad(_padded(W, member.m, spec.get("chunks", 1), W.ndim - 2), (0, member.n - W.shape[-1]))
            tensors |= {member.key: W.mT if member.transposed else W} | _whole_bias(member, weights)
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
        widened = [name for name, bits in widths.items() if bits != integer_bits(forms[name]["matrix"])]
        causes = {
            "becomes floats": [name for name in table_specs(forms) if name not in widths],
            "gets the bit width of the projections that vLLM joins it with": [
                name for name in widened if not is_bank(forms[name])
            ],
            "gets the widest experts' bit width, and one more bit in place of zero points": [
                name for name in widened if is_bank(forms[name])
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
            member = dataclasses.replace(stock_projection(self._model, full_name), name=name)
            bits, rows = self._widths[full_name], (member.m, spec.get("chunks", 1), int(member.experts > 0))
            matrix = {part: _padded(weights.tensors[f"{name}.matrix.{part}"], *rows) for part in PARTS}
            own = integer_bits(spec["matrix"]) or 0, spec.get("inputs", member.n)
            tensors |= packed_tensors(name, with_columns(matrix, *own, bits, member.n), bits)
            tensors |= _whole_bias(member, weights)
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
