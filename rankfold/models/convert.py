"""A compressed checkpoint's layers in layouts that other tools already read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.names import Names
from rankfold.models.runtime.rankfold_forms import Form, Spec, projection_shape
from rankfold.models.runtime.rankfold_matrices import GROUP, integer_spec
from rankfold.models.runtime.rankfold_packing import pack_bits
from rankfold.models.streaming import StreamedModel, fill_constants
from rankfold.models.structure import find_structure
from rankfold.models.tensor_files import Header
from rankfold.models.writing import ShardWriter, format_of, to_json, total_size


class ExportFormat(Protocol):
    option: ClassVar[str]
    loader: ClassVar[str]  # the package that reads it
    width_multiple: ClassVar[int]  # of a compressed module's inputs
    config: dict[str, Any]

    def __init__(self, checkpoint: Checkpoint) -> None: ...

    def replace(self, index: int, weights: Weights) -> Tensors:
        """New tensors for the layer's compressed modules. A bias that is left out stays as it is."""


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


def _as_words(packed: Tensor) -> Tensor:
    """Pairs of 4-bit codes as int32 words of eight, lowest first."""
    return pad(packed, (0, -packed.shape[1] % 4)).contiguous().view(torch.int32)


def _check_matrices(model: PreTrainedModel, forms: dict[str, Spec]) -> None:
    for name, spec in forms.items():
        module = model.get_submodule(name)
        if format_of(spec) > 1:
            raise InputError(
                f"{name} has a bit width other than 4, has lost channels or is a packed embedding or head, "
                "and this export holds none of those; run the job with `precision: int4`, "
                "or export with --dense"
            )
        if spec["form"] != "dense" or spec.get("matrix") != integer_spec(4):
            raise InputError(
                f"{name} is truncated or not in int4, and compressed-tensors holds whole int4 matrices "
                "only; run the job with `precision: int4` and a budget that leaves full rank, "
                "or export with --dense"
            )
        if not isinstance(module, nn.Linear) or module.in_features % GROUP:
            raise InputError(
                f"compressed-tensors needs Linear modules with inputs in groups of {GROUP}, "
                f"and {name} is not one; exclude it from the job, or export with --dense"
            )


def _check_groups(checkpoint: Checkpoint) -> None:
    for index, layout in enumerate(find_structure(checkpoint.blueprint).layouts):
        for group in layout.groups:
            names = [checkpoint.prefix(index) + member.name for member in group.members]
            rounded = [name for name in names if name in checkpoint.blueprint.forms]
            if rounded and (left := [name for name in names if name not in rounded]):
                raise InputError(
                    f"{rounded[0]} is in int4 and {left[0]} is not, but vLLM joins projections that read the "
                    "same input and needs one precision for them; target or exclude them together, "
                    "or export with --dense"
                )


def _check_loader(model: PreTrainedModel, forms: dict[str, Spec], names: Names) -> None:
    """Refuses what transformers cannot load in this layout. It takes the rounded weights out of `model`."""

    def refuse(reason: str) -> InputError:
        return InputError(
            f"transformers cannot load {type(model).__name__} as compressed-tensors, because {reason}; "
            "use the job's output as it is, or export with --dense"
        )

    if experts := next((name for name, _ in model.named_modules() if name.endswith(".experts")), None):
        raise refuse(f"routed experts such as {experts} would have to be in int4 too, and are no targets")
    if rearranged := next(filter(names.converted, names.parts), None):
        raise refuse(f"it joins or splits stored tensors to make {rearranged}, and cannot in that layout")
    for name in forms:
        del model.get_submodule(name).weight
    try:
        fill_constants(model, torch.device("cpu"))
    except AttributeError:
        raise refuse("it initialises the float weights of projections, which that layout lacks") from None


class CompressedTensorsFormat(ExportFormat):
    """The `pack-quantized` layout. It stores signed codes plus 8, which are ours as they stand."""

    option, loader, width_multiple = "--compressed-tensors", "compressed_tensors", GROUP

    def __init__(self, checkpoint: Checkpoint) -> None:
        model, forms = checkpoint.blueprint.skeleton(), checkpoint.blueprint.forms
        _check_matrices(model, forms)
        _check_groups(checkpoint)
        published = checkpoint.names.published(model.state_dict())
        names = Names(model, {key: Header("F32", tuple(like.shape)) for key, like in published.items()})
        # Tools know a module by the model's name, by the hub's, or by that in the language model alone.
        others = {
            known
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and name not in forms
            for key in (name, *names.parts.get(f"{name}.weight", ()))
            for known in (
                key.removesuffix(".weight"),
                key.removesuffix(".weight").replace("language_model.", ""),
            )
        }
        _check_loader(model, forms, names)
        weights = {
            "num_bits": 4,
            "type": "int",
            "symmetric": False,
            "strategy": "group",
            "group_size": GROUP,
        }
        self.config = checkpoint.blueprint.config | {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
                "ignore": sorted(others),
            }
        }

    def replace(self, index: int, weights: Weights) -> Tensors:
        tensors: Tensors = {}
        for name in weights.forms:
            codes, scales, zeros = (
                weights.tensors[f"{name}.matrix.{part}"] for part in ("codes", "scales", "zeros")
            )
            tensors |= {
                f"{name}.weight_packed": _as_words(codes),
                f"{name}.weight_scale": scales,
                f"{name}.weight_zero_point": _as_words(pack_bits(zeros.T, 4)).T,
                f"{name}.weight_shape": torch.tensor([len(codes), 2 * codes.shape[1]]),
            }
        return tensors


def _converted(layout: ExportFormat, index: int, weights: Weights) -> Tensors:
    inside = tuple(f"{name}." for name in weights.forms)
    biases = {f"{name}.bias" for name in weights.forms}
    kept = {name: t for name, t in weights.tensors.items() if name in biases or not name.startswith(inside)}
    return kept | layout.replace(index, weights)


def write_converted(
    checkpoint: Checkpoint, layout: ExportFormat, folder: Path, advance: Callable[[str], None]
) -> int:
    """Returns the bytes of the tensors written."""
    writer = ShardWriter(folder, checkpoint, hub_names=True)
    shards = [writer.write_outer(number) for number in range(writer.outer_count)]
    for index, weights in checkpoint.layers(range(checkpoint.depth)):
        shards.append(writer.write_layer(index, _converted(layout, index, weights)))
        advance(f"layer {index}")
    writer.finish(shards, {"config.json": to_json(layout.config)})
    return total_size(shards)
