"""The modules that replace a projection, built from the specs in `config.json`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .rankfold_matrices import FloatMatrix, Matrix, build_matrix

Spec = dict[str, Any]
_FLOAT = {"type": "float"}


def projection_shape(module: nn.Module) -> tuple[int, int] | None:
    """(outputs, inputs) of a stock projection; None for any other module."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


class SharedInput:
    """Computes a function of the input once, for several projections that are called with it in turn."""

    def __init__(self, compute: Callable[[Tensor], Tensor], readers: int) -> None:
        self.compute, self.readers = compute, readers
        self.held: tuple[Tensor, Tensor, int] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        held = self.held
        _, result, waiting = held if held is not None and held[0] is x else (x, self.compute(x), self.readers)
        self.held = (x, result, waiting - 1) if waiting > 1 else None
        return result


class Form(nn.Module):
    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__()
        shape = projection_shape(original)
        if shape is None:
            raise ValueError(f"config.json compresses a {type(original).__name__}, which is no projection")
        self.out_features, self.in_features = shape
        self.spec = spec
        # A loader that knows nothing of this module stops at the wrong shape. Given no such key, it would
        # make up a random matrix and say nothing.
        self.weight = nn.Buffer(torch.empty(0, dtype=original.get_parameter("weight").dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", original._parameters["bias"])

    def _matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return build_matrix(self.spec.get(name, _FLOAT), rows, columns, self.weight.dtype)

    def project(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(x)
        return y if self.bias is None else y + self.bias


class Dense(Form):
    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.matrix = self._matrix("matrix", self.out_features, self.in_features)

    def project(self, x: Tensor) -> Tensor:
        return self.matrix(x)


class LowRank(Form):
    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.right = self._matrix("right", spec["rank"], self.in_features)
        self.left = self._matrix("left", self.out_features, spec["rank"])

    def project(self, x: Tensor) -> Tensor:
        return self.left(self.right(x))


class Pivot(Form):
    """`right` gives r of the outputs, and `left` mixes those into the others."""

    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.right = self._matrix("right", spec["rank"], self.in_features)
        self.left = self._matrix("left", self.out_features - spec["rank"], spec["rank"])
        self.order = nn.Buffer(torch.empty(self.out_features, dtype=torch.int32))

    def project(self, x: Tensor) -> Tensor:
        latent = self.right(x)
        outputs = torch.cat([latent, self.left(latent)], -1)
        return outputs.gather(-1, self.order.long().expand_as(outputs))


class Tucker(Form):
    """This projection's heads of a joint Q/K/V tensor. One of the group holds the two shared factors."""

    shared: SharedInput
    holder: tuple["Tucker"]  # in a tuple, so that torch does not save the holder's tensors twice

    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        heads = self.out_features // spec["head_width"]
        self.core = self._matrix("core", heads * spec["head_rank"], spec["rank"])
        if spec["holds_factors"]:
            self.right = FloatMatrix(spec["rank"], self.in_features, self.weight.dtype)
            self.head = FloatMatrix(spec["head_width"], spec["head_rank"], self.weight.dtype)
        self.scales = nn.Buffer(self.weight.new_empty(self.out_features)) if spec["scaled"] else None

    def project(self, x: Tensor) -> Tensor:
        heads = self.core(self.shared(x)).unflatten(-1, (-1, self.spec["head_rank"]))
        y = self.holder[0].head(heads).flatten(-2)
        return y if self.scales is None else y * self.scales


_FORMS = {"dense": Dense, "low-rank": LowRank, "pivot": Pivot, "tucker": Tucker}


def install_forms(root: nn.Module, specs: dict[str, Spec]) -> None:
    """Replaces the named projections of `root` by compressed modules that are still empty."""
    tensors = defaultdict(list)
    for name, spec in specs.items():
        original = root.get_submodule(name)
        with torch.device(original.get_parameter("weight").device):
            form = _FORMS[spec["form"]](original, spec)
        root.set_submodule(name, form)
        if isinstance(form, Tucker):
            tensors[name.rpartition(".")[0], spec["group"]].append(form)
    for members in tensors.values():
        holder = next(member for member in members if member.spec["holds_factors"])
        shared = SharedInput(holder.right, len(members))
        for member in members:
            member.shared, member.holder = shared, (holder,)


def prepare_forms(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, Matrix) and not any(buffer.is_meta for buffer in module.buffers()):
            module.prepare()
