"""Integer weights as floats, for passes over many tokens. The runtime would unpack them for every batch."""

import torch

from rankfold.models.checkpoint import Weights
from rankfold.models.runtime.rankfold_experts import Stack
from rankfold.models.runtime.rankfold_matrices import build_matrix, integer_bits
from rankfold.models.structure import Projection


def unpacked(weights: Weights, members: list[Projection], dtype: torch.dtype) -> Weights:
    """The same layer, with floats in `dtype` in place of each grouped integer matrix of `members`."""
    tensors, forms = dict(weights.tensors), dict(weights.forms)
    for member in members:
        spec = forms.get(member.name, {})
        for part in ("matrix", "left", "right"):
            if integer_bits(spec.get(part, {})):
                stored = {
                    name: tensors.pop(f"{member.name}.{part}.{name}") for name in ("codes", "scales", "zeros")
                }
                columns = spec["rank"] if part == "left" else spec.get("inputs", member.n)
                with torch.device("meta"):
                    matrix = build_matrix(spec[part], stored["codes"].shape[-2], columns, dtype)
                    matrix = Stack(matrix, member.experts) if member.experts else matrix
                matrix.load_state_dict(stored | {"scales": stored["scales"].to(dtype)}, assign=True)
                tensors[f"{member.name}.{part}.values"] = matrix.dense().contiguous()
                forms[member.name] = {key: value for key, value in forms[member.name].items() if key != part}
    return Weights(tensors, forms)
