"""The `pack-quantized` layout of compressed-tensors: what it holds, its config, and a matrix's tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Tensors
from rankfold.models.names import Names
from rankfold.models.runtime.rankfold_matrices import GROUP, integer_bits
from rankfold.models.runtime.rankfold_packing import pack_bits, unpack_bits
from rankfold.models.runtime.rankfold_tables import is_table
from rankfold.models.streaming import fill_constants
from rankfold.models.structure import find_structure
from rankfold.models.tensor_files import Header


def _holds(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not module.in_features % GROUP


def _own_widths(checkpoint: Checkpoint, model: PreTrainedModel) -> dict[str, int]:
    widths: dict[str, int] = {}
    for name, spec in checkpoint.blueprint.forms.items():
        module, bits = model.get_submodule(name), integer_bits(spec.get("matrix", {}))
        if is_table(spec):
            # vLLM takes no zero points in an embedding, and ties a head only to floats.
            widths |= {name: bits} if bits and _holds(module) else {}
        elif spec["form"] != "dense" or not bits:
            raise InputError(
                f"{name} is truncated or not in groups of integers, and compressed-tensors holds whole "
                "integer matrices only; run the job with `precision: int4` and a budget that leaves full "
                "rank, or export with --dense"
            )
        elif not _holds(module):
            raise InputError(
                f"compressed-tensors needs Linear modules with inputs in groups of {GROUP}, "
                f"and {name} is not one; exclude it from the job, or export with --dense"
            )
        else:
            widths[name] = bits
    return widths


def packed_widths(checkpoint: Checkpoint, model: PreTrainedModel) -> dict[str, int]:
    """The bits of each module that stays packed. Projections that vLLM joins all get the widest's."""
    widths = _own_widths(checkpoint, model)
    for index, layout in enumerate(find_structure(checkpoint.blueprint).layouts):
        for group in layout.groups:
            names = [checkpoint.prefix(index) + member.name for member in group.members]
            if not (rounded := [name for name in names if name in widths]):
                continue
            if left := [name for name in names if name not in rounded]:
                raise InputError(
                    f"{rounded[0]} is in integers and {left[0]} is not, but vLLM joins projections that read "
                    "the same input and needs one precision for them; target or exclude them together, "
                    "or export with --dense"
                )
            widths |= dict.fromkeys(names, max(widths[name] for name in names))
    return widths


def _check_loader(model: PreTrainedModel, widths: dict[str, int], names: Names) -> None:
    """Refuses what transformers cannot load in this layout. It takes the rounded weights out of `model`."""

    def refuse(reason: str) -> InputError:
        return InputError(
            f"transformers cannot load {type(model).__name__} as compressed-tensors, because {reason}; "
            "use the job's output as it is, or export with --dense"
        )

    if experts := next((name for name, _ in model.named_modules() if name.endswith(".experts")), None):
        raise refuse(f"routed experts such as {experts} would have to be rounded too, and are no targets")
    if rearranged := next(filter(names.converted, names.parts), None):
        raise refuse(f"it joins or splits stored tensors to make {rearranged}, and cannot in that layout")
    for name in widths:
        del model.get_submodule(name).weight
    try:
        fill_constants(model, torch.device("cpu"))
    except AttributeError:
        raise refuse("it initialises the float weights of projections, which that layout lacks") from None


def quantization_config(checkpoint: Checkpoint, widths: dict[str, int]) -> dict[str, Any]:
    model = checkpoint.blueprint.skeleton()
    published = checkpoint.names.published(model.state_dict())
    names = Names(model, {key: Header("F32", tuple(like.shape)) for key, like in published.items()})
    targets: dict[int, set[str]] = defaultdict(set)  # by width, with 0 for floats
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            # Tools know a module by the model's name, by the hub's, or by that in the language model alone.
            known = {key.removesuffix(".weight") for key in (name, *names.parts.get(f"{name}.weight", ()))}
            targets[widths.get(name, 0)] |= known | {key.replace("language_model.", "") for key in known}
    _check_loader(model, widths, names)
    ignored = targets.pop(0, set())
    if len(targets) == 1 and checkpoint.head_name not in widths:  # to vLLM, a head is no Linear
        targets = {bits: {"Linear"} for bits in targets}
    scheme = {"type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": sorted(targets[bits]), "weights": {"num_bits": bits} | scheme}
            for number, bits in enumerate(sorted(targets))
        },
        "ignore": sorted(ignored),
    }


def _words(stream: Tensor) -> Tensor:
    return pad(stream, (0, -stream.shape[1] % 4)).flatten().view(torch.int32).view(len(stream), -1)


def with_columns(matrix: Tensors, bits: int, columns: int, new_bits: int, new_columns: int) -> Tensors:
    """The same weights in codes of `new_bits`, followed by columns of zeros."""
    if (bits, columns) == (new_bits, new_columns):
        return matrix
    groups = (0, new_columns // GROUP - matrix["zeros"].shape[1])
    zeros, streams = pad(matrix["zeros"], groups), []
    for stream, own_zeros in zip(matrix["codes"].split(1024), zeros.split(1024), strict=True):
        codes = own_zeros.repeat_interleave(GROUP, 1)
        codes[:, :columns] = unpack_bits(stream, bits)[:, :columns]
        streams.append(pack_bits(codes, new_bits))
    return {"codes": torch.cat(streams), "scales": pad(matrix["scales"], groups), "zeros": zeros}


def packed_tensors(name: str, matrix: Tensors, bits: int) -> Tensors:
    """The layout stores signed codes and zeros plus 2^(bits − 1) in one bit stream, as ours stand."""
    rows, groups = matrix["scales"].shape
    return {
        f"{name}.weight_packed": _words(matrix["codes"]),
        f"{name}.weight_scale": matrix["scales"],
        f"{name}.weight_zero_point": _words(pack_bits(matrix["zeros"].T, bits)).T,
        f"{name}.weight_shape": torch.tensor([rows, groups * GROUP]),
    }
