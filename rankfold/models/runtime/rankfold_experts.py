"""Routed experts. A bank is one projection of all of a layer's experts, in one form, rank and bit width.

Its tensors are those of a single matrix, with a first axis for the experts. The tokens are sorted by expert,
so each chosen expert runs once and the others are not touched.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .rankfold_matrices import Int8Matrix, IntegerMatrix, Matrix, RepackedMatrix, Spec, build_matrix

# How many rows each expert takes of a tensor that is sorted by expert. Those with none are left out.
Counts = dict[int, int]


def is_bank(spec: Spec) -> bool:
    return "experts" in spec


def _of_experts(stack: Tensor, experts: Iterable[int]) -> list[Tensor]:
    # Indexing would give each expert a gradient as large as the whole stack.
    each: Any = stack.unbind() if stack.requires_grad and torch.is_grad_enabled() else stack
    return [each[expert] for expert in experts]


def _by_expert(products: Sequence[Callable[[Tensor], Tensor]], x: Tensor, counts: Counts) -> Tensor:
    parts = zip(products, x.split(list(counts.values())), strict=True)
    return torch.cat([product(own) for product, own in parts])


class Stack(RepackedMatrix):
    """`count` matrices that are stored like `kind`."""

    replaced, derived = IntegerMatrix.replaced, IntegerMatrix.derived

    def __init__(self, kind: Matrix, count: int) -> None:
        super().__init__(kind.rows, kind.columns)
        self.kind, self.count = (kind,), count  # in a tuple, so that torch does not save it
        for name, one in kind.named_parameters(recurse=False):
            self.register_parameter(name, nn.Parameter(torch.empty(count, *one.shape, dtype=one.dtype)))
        for name, buffer in kind.named_buffers(recurse=False):
            self.register_buffer(name, torch.empty(count, *buffer.shape, dtype=buffer.dtype))
        for name, part in kind.named_children():
            assert isinstance(part, Matrix)
            self.add_module(name, Stack(part, count))

    def matrices(self, experts: Iterable[int] | None = None) -> list[Any]:
        """Views, so nothing is held twice."""
        (kind,), experts = self.kind, range(self.count) if experts is None else list(experts)
        views = [object.__new__(type(kind)) for _ in experts]
        # As plain attributes, which are found before the module's own tables.
        own: dict[str, Any] = {
            name: [None] * len(views) if stack is None else _of_experts(stack, experts)
            for name, stack in (self._parameters | self._buffers).items()
        }
        own |= {name: part.matrices(experts) for name, part in self.named_children()}  # type: ignore[operator]
        for place, view in enumerate(views):
            view.__dict__.update(kind.__dict__, **{name: values[place] for name, values in own.items()})
        return views

    def _stacked(self, tensors_of: Callable[[Any], dict[str, Tensor]]) -> dict[str, Tensor]:
        stacks: dict[str, Tensor] = {}
        for expert, matrix in enumerate(self.matrices()):
            for name, tensor in tensors_of(matrix).items():
                if not expert:
                    stacks[name] = tensor.new_empty(self.count, *tensor.shape)
                stacks[name][expert] = tensor
        return stacks

    def _repacked(self) -> dict[str, Tensor]:
        return self._stacked(IntegerMatrix._repacked) if isinstance(self.kind[0], IntegerMatrix) else {}

    def stored(self) -> dict[str, Tensor]:
        return self._stacked(IntegerMatrix.stored)

    def prepare(self) -> None:
        super().prepare()
        if isinstance(self.kind[0], Int8Matrix) and not self.matrices([0])[0]._aligned():
            self.codes: Tensor = self.codes.clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._moved(fn, recurse, self._buffers["grid"])

    def dense(self) -> Tensor:
        return self._stacked(lambda matrix: {"values": matrix.dense()})["values"]

    def forward(self, x: Tensor, counts: Counts) -> Tensor:  # type: ignore[override]
        return _by_expert([matrix.forward for matrix in self.matrices(counts)], x, counts)


class Bank(nn.Module):
    """In the dense, the low-rank or the pivot form. Its bias stays with `Experts`."""

    def __init__(self, m: int, n: int, dtype: torch.dtype, spec: Spec) -> None:
        super().__init__()
        m, n, rank = spec.get("outputs", m), spec.get("inputs", n), spec.get("rank", 0)
        self.spec, self.weight = spec, nn.Buffer(torch.empty(0, dtype=dtype))
        pivots = rank * (spec["form"] == "pivot")
        shapes = {"right": (rank, n), "left": (m - pivots, rank)} if rank else {"matrix": (m, n)}
        for name, shape in shapes.items():
            with torch.device("meta"):
                kind = build_matrix(spec.get(name, {"type": "float"}), *shape, dtype)
            self.add_module(name, Stack(kind, spec["experts"]))
        self.order = nn.Buffer(torch.empty(spec["experts"], m, dtype=torch.int32)) if pivots else None

    def dense(self) -> Tensor:
        """[experts, outputs, inputs]."""
        first, *left = (stack.dense() for stack in self.children())  # type: ignore[operator]
        whole = left[0] @ first if left else first
        if self.order is None:
            return whole
        return torch.cat([first, whole], 1).take_along_dim(self.order.long()[..., None], 1)

    def forward(self, x: Tensor, counts: Counts, experts: Tensor) -> Tensor:
        """`experts` has each row's."""
        first, *left = self.children()
        latent = first(x, counts)
        y = left[0](latent, counts) if left else latent
        return y if self.order is None else torch.cat([latent, y], 1).gather(1, self.order[experts].long())


def takes_every_token(stock: nn.Module) -> bool:
    """Outside transformers' interface, each expert gets all the tokens, scaled by their routing weights."""
    return not hasattr(stock, "_apply_gate")


def bank_names(module: nn.Module) -> tuple[str, str] | None:
    """The first and the last projection of stock experts; None for any other module."""
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    if any(getattr(module._parameters.get(name), "ndim", 0) != 3 for name in names):
        return None
    if takes_every_token(module):
        known = len(inspect.signature(module.forward).parameters) == 1 and hasattr(module, "act_fn")
    else:
        known = not getattr(module, "has_post_expert_norm", False)
    plain = {name.removesuffix("_bias") for name in module.state_dict()} == set(names)
    return names if known and plain else None


def routing_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """From a call of experts: their input, and then any indices of experts and their weights."""
    hidden, *others = *args, *kwargs.values()
    return hidden.flatten(0, -2), *sorted(others, key=torch.is_floating_point)


class Experts(nn.Module):
    """Takes the place of stock experts, and shares their tensors until `compress` replaces a bank."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        if (names := bank_names(stock)) is None:
            raise ValueError(f"config.json compresses a {type(stock).__name__}, which holds no known experts")
        self.first, self.last = names
        self.num_experts = len(stock.get_parameter(self.last))
        self.transposed: bool = getattr(stock, "is_transposed", True)
        self._parameters.update(stock._parameters)
        self.stock: tuple[Any] = (copy(stock),)  # for its activation
        self.stock[0]._parameters = {}

    @classmethod
    def of(cls, module: nn.Module) -> "Experts":
        return module if isinstance(module, Experts) else cls(module)

    def compress(self, name: str, spec: Spec) -> None:
        weight, bias = self.get_parameter(name), self._parameters.get(f"{name}_bias")
        _, m, n = (weight.mT if self.transposed else weight).shape
        del self._parameters[name]
        with torch.device(weight.device):
            self.add_module(name, Bank(m, n, weight.dtype, spec))
        if bias is not None and "outputs" in spec:
            narrow = bias.new_empty(self.num_experts, spec["outputs"])
            self._parameters[f"{name}_bias"] = nn.Parameter(narrow, bias.requires_grad)

    def activate(self, y: Tensor) -> Tensor:
        (stock,) = self.stock
        if takes_every_token(stock):
            gate, up = y.chunk(2, -1)
            return up * stock.act_fn(gate)
        return stock._apply_gate(y) if stock.has_gate else stock.act_fn(y)

    def project(self, name: str, x: Tensor, counts: Counts, experts: Tensor) -> Tensor:
        bank, bias = getattr(self, name), self._parameters.get(f"{name}_bias")
        if isinstance(bank, Tensor):
            weights = _of_experts(bank.mT if self.transposed else bank, counts)
            y = _by_expert([lambda own, W=W: linear(own, W) for W in weights], x, counts)
        else:
            y = bank(x, counts, experts)
        return y if bias is None else y + bias[experts].to(y.dtype)

    def _outputs(self, x: Tensor, experts: Tensor) -> Tensor:
        """Of rows that are sorted by expert. This is the one place that waits for the device."""
        sizes = experts.new_zeros(self.num_experts).scatter_add_(0, experts, torch.ones_like(experts))
        counts = {expert: size for expert, size in enumerate(sizes.tolist()) if size} or {0: 0}
        hidden = self.activate(self.project(self.first, x, counts, experts))
        return self.project(self.last, hidden, counts, experts)

    # Its shapes follow the routing.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x, *routing = routing_of(args, kwargs)
        if not routing:
            rows = x.any(1).nonzero()[:, 0]
            y = self._outputs(x[rows], rows // (len(x) // self.num_experts))
            return y.new_zeros(x.shape).index_copy(0, rows, y)
        index, weights = routing
        experts, order = index.flatten().long().sort(stable=True)
        y = self._outputs(x.index_select(0, order // index.shape[-1]), experts)
        # Back in the tokens' order, as adding rows by index is not repeatable on a GPU.
        y = y.index_select(0, order.argsort()) * weights.reshape(-1, 1)
        return y.view(len(x), -1, y.shape[1]).sum(1).to(x.dtype)


def install_banks(root: nn.Module, specs: dict[str, Spec]) -> None:
    for name, spec in specs.items():
        if is_bank(spec):
            owner, _, bank = name.rpartition(".")
            root.set_submodule(owner, experts := Experts.of(root.get_submodule(owner)))
            experts.compress(bank, spec)
