"""The `pack-quantized` layout of compressed-tensors: what it holds, its config, and a matrix's tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.names import Names, packed_shape
from rankfold.models.runtime.rankfold_experts import bank_names, is_bank
from rankfold.models.runtime.rankfold_matrices import GROUP, Spec, integer_bits
from rankfold.models.runtime.rankfold_packing import pack_bits, unpack_bits
from rankfold.models.runtime.rankfold_tables import is_table
from rankfold.models.streaming import fill_constants
from rankfold.models.structure import find_structure, stock_projection
from rankfold.models.tensor_files import Header
from rankfold.models.vllm_tables import takes_head

PARTS = ("codes", "scales", "zeros")


class UnpackableError(InputError):
    """It is worded for `rankfold export`. A job words its parts in its own way."""

    def __init__(self, problem: str, remedy: str | None = None, other: str = "export with --dense") -> None:
        super().__init__(f"{problem}; {remedy or 'use the output as it is'}, or {other}")
        self.problem, self.remedy = problem, remedy


def _holds(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not module.in_features % GROUP


def _own_widths(checkpoint: Checkpoint, model: PreTrainedModel, forms: dict[str, Spec]) -> dict[str, int]:
    widths: dict[str, int] = {}
    for name, spec in forms.items():
        bits = integer_bits(spec.get("matrix", {}))
        holds = (
            not stock_projection(model, name).n % GROUP
            if is_bank(spec)
            else _holds(model.get_submodule(name))
        )
        if is_table(spec):
            # vLLM takes no zero points in an embedding, and ties a head only to floats.
            if bits and holds and takes_head(checkpoint.blueprint, stock_projection(model, name).m, bits):
                widths[name] = bits
        elif spec["form"] != "dense" or not bits:
            raise UnpackableError(
                f"{name} is truncated or not in groups of integers, and compressed-tensors holds whole "
                "integer matrices only",
                "run the job with `format: compressed-tensors`",
            )
        elif not holds:
            raise UnpackableError(
                f"compressed-tensors needs Linear modules with inputs in groups of {GROUP}, "
                f"and {name} is not one",
                "exclude it from the job",
            )
        else:
            widths[name] = bits
    return widths


def packed_widths(checkpoint: Checkpoint, model: PreTrainedModel, forms: dict[str, Spec]) -> dict[str, int]:
    """The bits of each module that stays packed. Projections that vLLM joins all get the widest's."""
    widths = _own_widths(checkpoint, model, forms)
    if banks := [name for name, spec in forms.items() if is_bank(spec)]:
        # transformers reads all experts at one width and without zero points. A further bit replaces those.
        if widths[widest := max(banks, key=widths.__getitem__)] == 8:
            raise UnpackableError(
                f"{widest} has 8 bits and zero points, and transformers reads experts without zero points",
                "run the job with `format: compressed-tensors`",
            )
        widths |= dict.fromkeys(banks, widths[widest] + 1)
    for index, layout in enumerate(find_structure(checkpoint.blueprint).layouts):
        for group in layout.groups:
            names = [checkpoint.prefix(index) + member.name for member in group.members]
            if not (rounded := [name for name in names if name in widths]):
                continue
            if left := [name for name in names if name not in rounded]:
                raise UnpackableError(
                    f"{rounded[0]} is in integers and {left[0]} is not, but vLLM joins projections that read "
                    "the same input and needs one precision for them",
                    "target or exclude them together",
                )
            widths |= dict.fromkeys(names, max(widths[name] for name in names))
    return widths


def _check_loader(model: PreTrainedModel, widths: dict[str, int], names: Names) -> None:
    """Refuses what transformers cannot load in this layout. It takes the rounded weights out of `model`."""

    def refuse(reason: str) -> InputError:
        return UnpackableError(
            f"transformers cannot load {type(model).__name__} as compressed-tensors, because {reason}"
        )

    banks = [f"{name}.{bank}" for name, module in model.named_modules() for bank in bank_names(module) or ()]
    for name in (name for name, _ in model.named_modules() if name.endswith(".experts")):
        own = [bank for bank in banks if bank.startswith(f"{name}.")]
        if not own or any(len(names.parts[bank]) < len(model.get_parameter(bank)) for bank in own):
            raise refuse(f"it reads routed experts such as {name} only where each has tensors of its own")
        if any(bank not in widths for bank in own):
            raise refuse(f"routed experts such as {name} would have to be rounded too")
    if rearranged := next(
        (name for name in names.parts if names.converted(name) and name not in banks), None
    ):
        raise refuse(f"it joins or splits stored tensors to make {rearranged}, and cannot in that layout")
    for name in (name for name in widths if name not in banks and _holds(model.get_submodule(name))):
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
    mixtures = {name: banks for name, module in model.named_modules() if (banks := bank_names(module))}
    blocks = {name.rpartition(".")[0] for name in mixtures}
    for name, module in model.named_modules():
        is_router = name.rpartition(".")[0] in blocks and hasattr(module, "weight")
        if isinstance(module, nn.Linear) or is_router:
            # Tools know a module by the model's name, by the hub's, or by that in the language model alone.
            known = {key.removesuffix(".weight") for key in (name, *names.parts.get(f"{name}.weight", ()))}
            targets[widths.get(name, 0)] |= known | {key.replace("language_model.", "") for key in known}
    _check_loader(model, widths, names)
    ignored = targets.pop(0, set())
    if (
        len(targets) == 1 and checkpoint.head_name not in widths and not mixtures
    ):  # to vLLM, a head is no Linear
        targets = {bits: {"Linear"} for bits in targets}
    groups = [(sorted(targets[bits]), bits, False) for bits in sorted(targets)]
    if bits := widths.get(checkpoint.embedding_name, 0):  # some of vLLM's classes give it no name
        groups.append((["Embedding"], bits, True))
    for bits in {widths[f"{name}.{banks[0]}"] for name, banks in mixtures.items()}:
        groups.append(([r"re:.*\.experts\.\d+\..*"], bits, True))
    scheme = {"type": "int", "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {
                "targets": own,
                "weights": {"num_bits": bits, "symmetric": symmetric} | scheme,
            }
            for number, (own, bits, symmetric) in enumerate(groups)
        },
        "ignore": sorted(ignored),
    }


def _words(stream: Tensor) -> Tensor:
    return pad(stream, (0, -stream.shape[-1] % 4)).flatten().view(torch.int32).view(*stream.shape[:-1], -1)


def with_columns(matrix: Tensors, bits: int, columns: int, new_bits: int, new_columns: int) -> Tensors:
    """The same weights in codes of `new_bits`, followed by columns of zeros.

    A bank's zero points go into its codes.
    """
    if (bits, columns) == (new_bits, new_columns):
        return matrix
    groups, leading = (0, new_columns // GROUP - matrix["zeros"].shape[-1]), matrix["zeros"].shape[:-1]
    zeros, streams = pad(matrix["zeros"], groups), []
    runs = (tensor.flatten(0, -2).split(1024) for tensor in (matrix["codes"], zeros))
    for stream, own_zeros in zip(*runs, strict=True):
        codes = own_zeros.repeat_interleave(GROUP, 1)
        codes[:, :columns] = unpack_bits(stream, bits)[:, :columns]
        if len(leading) > 1:
            codes += (2 ** (new_bits - 1) - own_zeros).repeat_interleave(GROUP, 1)
        streams.append(pack_bits(codes, new_bits))
    return {
        "codes": torch.cat(streams).unflatten(0, leading),
        "scales": pad(matrix["scales"], groups),
        "zeros": zeros,
    }


def packed_tensors(name: str, matrix: Tensors, bits: int) -> Tensors:
    """The layout stores signed codes and zeros plus 2^(bits − 1) in one bit stream, as ours stand."""
    tensors = {f"{name}.weight_packed": _words(matrix["codes"]), f"{name}.weight_scale": matrix["scales"]}
    if matrix["scales"].ndim > 2:  # `published` parts a bank into its experts' matrices
        return tensors
    zeros = _words(pack_bits(matrix["zeros"].T, bits)).T
    return tensors | {
        f"{name}.weight_zero_point": zeros,
        f"{name}.weight_shape": packed_shape(matrix["scales"]),
    }


def packed_weights(weights: Weights) -> Tensors:
    """Of a job that chose only what the layout holds. Its embedding and experts have no zero points."""
    tensors = dict(weights.tensors)
    for name, spec in weights.forms.items():
        del tensors[f"{name}.weight"]
        matrix = {part: tensors.pop(f"{name}.matrix.{part}") for part in PARTS}
        tensors |= packed_tensors(name, matrix, integer_bits(spec["matrix"]) or 0)
        if spec["form"] == "embedding":
            del tensors[f"{name}.weight_zero_point"]
    return tensors
