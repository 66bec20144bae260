"""The modules that replace a projection, built from the specs in `config.json`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .rankfold_experts import install_banks, is_bank
from .rankfold_matrices import FloatMatrix, Matrix, build_matrix, multiply, multiply_by_head
from .rankfold_matrices import Spec as Spec
from .rankfold_sharing import SharedInput
from .rankfold_tables import install_tables, is_table, table_specs

_FLOAT = {"type": "float"}
# Putting one output of the pivot form in its place takes about as long as this many multiplications.
_GATHER_COST = 512
_MANY_TOKENS = 512


def projection_shape(module: nn.Module) -> tuple[int, int] | None:
    """(outputs, inputs) of a stock projection; None for any other module."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


class Form(nn.Module):
    """A projection in two steps: its first matrix gives the latent, and the rest expands that."""

    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__()
        shape = projection_shape(original)
        if shape is None:
            raise ValueError(f"config.json compresses a {type(original).__name__}, which is no projection")
        # An MLP that has lost channels is narrower than its config says.
        self.out_features: int = spec.get("outputs", shape[0])
        self.in_features: int = spec.get("inputs", shape[1])
        self.spec = spec
        # A loader that knows nothing of this module stops at the wrong shape. Given no such key, it would
        # make up a random matrix and say nothing.
        self.weight = nn.Buffer(torch.empty(0, dtype=original.get_parameter("weight").dtype))
        self.bias: nn.Parameter | None
        bias = original._parameters["bias"]
        if bias is not None and "outputs" in spec:
            bias = nn.Parameter(bias.new_empty(self.out_features), bias.requires_grad)
        self.register_parameter("bias", bias)
        self.shared: SharedInput | None = None
        self.place = 0  # of its first matrix among those of `shared`

    def _matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return build_matrix(self.spec.get(name, _FLOAT), rows, columns, self.weight.dtype)

    def first(self) -> Matrix:
        raise NotImplementedError

    def latent(self, x: Tensor) -> Tensor:
        return self.first()(x) if self.shared is None else self.shared.product(self.place, x)

    def expand(self, latent: Tensor) -> Tensor:
        raise NotImplementedError

    def expand_by_head(self, latents: Tensor) -> Tensor:
        """[..., heads, rank] to [..., outputs]: each head's outputs come from a latent of its own."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        """The whole matrix, [outputs, inputs], without the bias."""
        return self.expand(self.first().dense().T).T.contiguous()

    def biased(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.biased(self.expand(self.latent(x)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.shared is not None:
            self.shared.moved()
        return self


class Dense(Form):
    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.matrix = self._matrix("matrix", self.out_features, self.in_features)

    def first(self) -> Matrix:
        return self.matrix

    def expand(self, latent: Tensor) -> Tensor:
        return latent.contiguous()


class LowRank(Form):
    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.right = self._matrix("right", spec["rank"], self.in_features)
        self.left = self._matrix("left", self.out_features, spec["rank"])

    def first(self) -> Matrix:
        return self.right

    def expand(self, latent: Tensor) -> Tensor:
        return self.left(latent)

    def expand_by_head(self, latents: Tensor) -> Tensor:
        return self.left.by_head(latents)


class Pivot(Form):
    """`right` gives r of the outputs, and `left` mixes those into the others."""

    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        self.right = self._matrix("right", spec["rank"], self.in_features)
        self.left = self._matrix("left", self.out_features - spec["rank"], spec["rank"])
        self.order = nn.Buffer(torch.empty(self.out_features, dtype=torch.int32))

    def first(self) -> Matrix:
        return self.right

    def expand(self, latent: Tensor) -> Tensor:
        rank = self.right.rows
        if latent.numel() >= _MANY_TOKENS * rank and rank * rank <= _GATHER_COST * self.out_features:
            # Ordering the matrix's rows once beats ordering every token's outputs.
            identity = torch.eye(rank, dtype=latent.dtype, device=latent.device)
            mix = self.left.dense()
            if not mix.is_meta:  # an offloaded matrix is there only while it is called
                return multiply(latent, torch.cat([identity, mix]).index_select(0, self.order))
        outputs = torch.cat([latent, self.left(latent)], -1)
        return outputs.gather(-1, self.order.long().expand_as(outputs))

    def expand_by_head(self, latents: Tensor) -> Tensor:
        *batch, heads, rank = latents.shape
        order = self.order.long()
        copied = latents.gather(-1, order.clamp_max(rank - 1).view(heads, -1).expand(*batch, -1, -1)).flatten(
            -2
        )
        if rank == self.out_features:
            return copied
        mixed = multiply_by_head(latents, self.left.dense().index_select(0, (order - rank).clamp_min(0)))
        return torch.where(order < rank, copied, mixed)


class Tucker(Form):
    """This projection's heads of a joint Q/K/V tensor. One of the group holds the two shared factors."""

    holder: tuple["Tucker"]  # in a tuple, so that torch does not save the holder's tensors twice

    def __init__(self, original: nn.Module, spec: Spec) -> None:
        super().__init__(original, spec)
        heads = self.out_features // spec["head_width"]
        self.core = self._matrix("core", heads * spec["head_rank"], spec["rank"])
        if spec["holds_factors"]:
            self.right = FloatMatrix(spec["rank"], self.in_features, self.weight.dtype)
            self.head = FloatMatrix(spec["head_width"], spec["head_rank"], self.weight.dtype)
        self.scales = nn.Buffer(self.weight.new_empty(self.out_features)) if spec["scaled"] else None

    def first(self) -> Matrix:
        return self.holder[0].right

    def widen(self, narrow: Tensor) -> Tensor:
        """The outputs from the core's, which has `head_rank` values for each head."""
        y = self.holder[0].head(narrow.unflatten(-1, (-1, self.spec["head_rank"]))).flatten(-2)
        return y if self.scales is None else y * self.scales

    def expand(self, latent: Tensor) -> Tensor:
        return self.widen(self.core(latent))

    def expand_by_head(self, latents: Tensor) -> Tensor:
        return self.widen(self.core.by_head(latents))


_FORMS = {"dense": Dense, "low-rank": LowRank, "pivot": Pivot, "tucker": Tucker}


class DenseLinear(Dense, nn.Linear): ...  # type: ignore[misc]


class LowRankLinear(LowRank, nn.Linear): ...  # type: ignore[misc]


class PivotLinear(Pivot, nn.Linear): ...  # type: ignore[misc]


class TuckerLinear(Tucker, nn.Linear): ...  # type: ignore[misc]


_LINEAR: dict[type, Any] = {
    cls.__bases__[0]: cls for cls in (DenseLinear, LowRankLinear, PivotLinear, TuckerLinear)
}


def pass_as_linear(root: nn.Module) -> None:
    """peft adapts only a Linear. Forms are not born so, as vLLM replaces every Linear by its own."""
    for module in root.modules():
        if type(module) in _LINEAR:
            module.__class__ = _LINEAR[type(module)]
            module._is_hf_initialized = True  # type: ignore[assignment]  # it has no matrix to initialise


def _connect(block: nn.Module, members: list[Form]) -> None:
    tuckers = [member for member in members if isinstance(member, Tucker)]
    for tucker in tuckers:
        tucker.holder = (next(other for other in tuckers if other.spec["holds_factors"]),)
    if len(members) > 1:
        matrices = list(dict.fromkeys(member.first() for member in members))
        shared = SharedInput(block, matrices)
        for member in members:
            member.shared, member.place = shared, matrices.index(member.first())


def install_forms(root: nn.Module, specs: dict[str, Spec]) -> None:
    """Replaces the named modules of `root` by compressed ones that are still empty."""
    install_tables(root, table_specs(specs))
    install_banks(root, specs)
    groups = defaultdict(list)
    for name, spec in specs.items():
        if is_table(spec) or is_bank(spec):
            continue
        original = root.get_submodule(name)
        with torch.device(original.get_parameter("weight").device):
            form = _FORMS[spec["form"]](original, spec)
        root.set_submodule(name, form)
        if "group" in spec:
            groups[name.rpartition(".")[0], spec["group"]].append(form)
    for (block, _), members in groups.items():
        _connect(root.get_submodule(block), members)


def prepare_forms(root: nn.Module) -> None:
    """Lays the loaded tensors out for speed."""
    for module in root.modules():
        if isinstance(module, Matrix) and not any(buffer.is_meta for buffer in module.buffers()):
            module.prepare()
    for module in root.modules():
        if isinstance(module, Form) and module.shared is not None:
            module.shared.prepare()
