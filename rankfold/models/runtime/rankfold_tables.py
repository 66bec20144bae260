"""The embedding and the head as integer matrices, which stay packed in memory.

Both keep their stock class, so a subclass that scales its output still does. Their `weight` has no columns:
it tells a model's code the type and the device, transformers ties it as usual, and a loader that knows
nothing of this file stops at its shape.
"""

from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .rankfold_matrices import IntegerMatrix, SlicedProduct, Spec, integer_bits, kernel_for


def is_table(spec: Spec) -> bool:
    return spec.get("form") in ("embedding", "head")


def table_specs(specs: dict[str, Spec]) -> dict[str, Spec]:
    return {name: spec for name, spec in specs.items() if is_table(spec)}


class TableMatrix(IntegerMatrix):
    """Called on token ids, it gives their rows."""

    derived = (*IntegerMatrix.derived, "places")
    places: Tensor | None
    is_head = False  # an embedding alone has no use for the kernel, and stays as it is stored

    def _repacked(self) -> dict[str, Tensor]:
        tensors = super()._repacked() if self.is_head else {}
        places = kernel_for(tensors["ready"]).code_places(tensors["grid"]) if tensors else None
        return tensors if places is None else tensors | {"places": places}

    def _places(self) -> Tensor | None:
        return self.places

    def _decoded_product(self, x: Tensor) -> Tensor:
        return SlicedProduct.apply(x, self)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return super().forward(x)
        parts = [self.decode(ids) for ids in x.flatten().split(self.run_rows)]
        return torch.cat(parts).view(*x.shape, self.columns)


class PackedEmbedding(nn.Embedding):
    matrix: TableMatrix

    def forward(self, input: Tensor) -> Tensor:
        return self.matrix(input)


class PackedHead(nn.Linear):
    holder: tuple[nn.Module]  # itself or the embedding; in a tuple, so that torch saves the matrix once

    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = self.holder[0].matrix
        # A `device_map` may put a tied pair apart. An offloaded matrix fetches its input itself.
        x = input if matrix.zeros.is_meta else input.to(matrix.zeros.device)
        y = matrix(x).to(input.device)
        return y if self.bias is None else y + self.bias.to(y.dtype)


@cache
def _packed_class(stock: type, form: str) -> type:
    """Where `stock` calls the `forward` of torch's class, it reaches ours."""
    packed = PackedHead if form == "head" else PackedEmbedding
    return packed if issubclass(packed, stock) else type(f"Packed{stock.__name__}", (stock, packed), {})


def _packed(original: Any, spec: Spec) -> Any:
    stock: Any = type(original)
    if not issubclass(stock, nn.Linear if spec["form"] == "head" else nn.Embedding):
        raise ValueError(f"config.json takes a {stock.__name__} for the {spec['form']}")
    module: Any = object.__new__(_packed_class(stock, spec["form"]))
    module.__dict__ = {key: copy(v) if isinstance(v, dict | set) else v for key, v in vars(original).items()}
    weight = original.get_parameter("weight")
    rows, columns = weight.shape
    module.weight = nn.Parameter(weight.new_empty(rows, 0), requires_grad=False)
    if bits := integer_bits(spec.get("matrix", {})):
        with torch.device(weight.device):
            module.matrix = TableMatrix(rows, columns, weight.dtype, bits)
    return module


def install_tables(root: nn.Module, specs: dict[str, Spec]) -> None:
    """Replaces the named embedding and head by packed ones that are still empty."""
    modules = {}
    for name, spec in specs.items():
        modules[spec["form"]] = _packed(root.get_submodule(name), spec)
        root.set_submodule(name, modules[spec["form"]])
    if head := modules.get("head"):
        holder = head if hasattr(head, "matrix") else modules["embedding"]
        head.holder, holder.matrix.is_head = (holder,), True
        if holder is not head:
            head.weight = holder.weight
