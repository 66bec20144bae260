"""A compressed checkpoint's layers in layouts that other tools already read."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.runtime.rankfold_forms import Form
from rankfold.models.runtime.rankfold_matrices import INT4_GROUP
from rankfold.models.runtime.rankfold_packing import pack_bits
from rankfold.models.streaming import StreamedModel


class ExportFormat(Protocol):
    config: dict[str, Any]

    def replace(self, index: int, weights: Weights) -> Tensors:
        """New tensors for the layer's compressed modules, but for their biases."""


class DenseFormat:
    """Every form multiplied out, so the checkpoint is as large as its source."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.blueprint.config
        self._model = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)

    def replace(self, index: int, weights: Weights) -> Tensors:
        tensors: Tensors = {}
        for name, form in self._model.layer(index, weights).named_modules():
            if isinstance(form, Form):
                W = form.dense().to(weights.tensors[f"{name}.weight"].dtype)
                transposed = isinstance(self._model.templates[index].get_submodule(name), Conv1D)
                tensors[f"{name}.weight"] = W.T if transposed else W
        return tensors


def _as_words(packed: Tensor) -> Tensor:
    """Pairs of 4-bit codes as int32 words of eight, lowest first."""
    return pad(packed, (0, -packed.shape[1] % 4)).contiguous().view(torch.int32)


class CompressedTensorsFormat:
    """The `pack-quantized` layout. It stores signed codes plus 8, which are ours as they stand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        model, forms = checkpoint.blueprint.skeleton(), checkpoint.blueprint.forms
        for name, spec in forms.items():
            module = model.get_submodule(name)
            if spec["form"] != "dense" or spec["matrix"]["type"] != "int4":
                raise InputError(
                    f"{name} is truncated or not in int4, and compressed-tensors holds whole int4 matrices "
                    "only; run the job with `precision: int4` and a budget that leaves full rank, "
                    "or export with --dense"
                )
            if not isinstance(module, nn.Linear) or module.in_features % INT4_GROUP:
                raise InputError(
                    f"compressed-tensors needs Linear modules with inputs in groups of {INT4_GROUP}, "
                    f"and {name} is not one; exclude it from the job, or export with --dense"
                )
        others = [
            n for n, module in model.named_modules() if isinstance(module, nn.Linear) and n not in forms
        ]
        weights = {
            "num_bits": 4,
            "type": "int",
            "symmetric": False,
            "strategy": "group",
            "group_size": INT4_GROUP,
        }
        self.config = checkpoint.blueprint.config | {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
                "ignore": others,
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


def converted(layout: ExportFormat, index: int, weights: Weights) -> Tensors:
    inside = tuple(f"{name}." for name in weights.forms)
    biases = {f"{name}.bias" for name in weights.forms}
    kept = {name: t for name, t in weights.tensors.items() if name in biases or not name.startswith(inside)}
    return kept | layout.replace(index, weights)
