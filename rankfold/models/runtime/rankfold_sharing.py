"""Projections that read the same tensor run their first matrices as one matmul.

The model's code still calls them one by one. The first call computes the product for all, and the others
find theirs waiting. Products are kept only during one call of the enclosing block, and only while autograd
is off, so none outlives the weights or the input it came from. They are kept in one pair with that input, so
threads that share a model may displace each other's products but never receive them.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .rankfold_matrices import Matrix


class Stack:
    """Matrices one above the other. Their tensors become views of the stack's, so nothing is held twice."""

    def __init__(self, matrices: dict[int, Matrix]) -> None:
        members = list(matrices.values())
        self.places, self.rows = list(matrices), [member.rows for member in members]
        with torch.device("meta"):
            self.matrix = members[0].blank(sum(self.rows))
        self._views: list[tuple[Matrix, str, Tensor, Tensor]] = []
        for name, axis in members[0].row_tensors().items():
            parts = [getattr(member, name) for member in members]
            whole = torch.cat([part.detach() for part in parts], axis)
            trained = isinstance(parts[0], nn.Parameter)
            setattr(self.matrix, name, nn.Parameter(whole, requires_grad=False) if trained else whole)
            views = whole.split([part.shape[axis] for part in parts], axis)
            for member, part, view in zip(members, parts, views, strict=True):
                if trained:
                    part.data = view  # an optimiser may hold the parameter
                else:
                    setattr(member, name, view)
                self._views.append((member, name, getattr(member, name), view))

    def intact(self) -> bool:
        """Whether the members still use the stack's memory. A compiled graph cannot see addresses."""
        compiling = torch.compiler.is_compiling()
        for member, name, tensor, view in self._views:
            if getattr(member, name) is not tensor or not (compiling or tensor.data_ptr() == view.data_ptr()):
                return False
        return True


class SharedInput:
    def __init__(self, block: nn.Module, matrices: list[Matrix]) -> None:
        self.matrices = matrices
        self.stack: Stack | None = None
        self._prepared = False
        self._held: tuple[Tensor | None, dict[int, Tensor]] | None = None  # None outside the block
        block.register_forward_pre_hook(self._enter)
        block.register_forward_hook(self._leave, always_call=True)
        block.register_load_state_dict_post_hook(self._loaded)

    def __getstate__(self) -> dict[str, Any]:
        # Copies of the members would not be views of a copy of the stack.
        return self.__dict__ | {"stack": None}

    def prepare(self) -> None:
        """Stacks the largest set of matrices that are stored alike."""
        self._prepared = True
        if self.stack is not None and self.stack.intact():
            return
        kinds: dict[Any, dict[int, Matrix]] = defaultdict(dict)
        for place, matrix in enumerate(self.matrices):
            tensors = {name: getattr(matrix, name) for name in matrix.row_tensors()}
            if tensors and not any(tensor.is_meta for tensor in tensors.values()):
                kind = tuple((name, t.dtype, t.device) for name, t in tensors.items())
                kinds[matrix.bits, matrix.columns, kind][place] = matrix
        alike = max(kinds.values(), key=len, default={})
        self.stack = Stack(alike) if len(alike) > 1 else None

    def moved(self) -> None:
        """Called as `.to()` finishes with each member. The stack is built again once all have arrived."""
        if self.stack is not None and not self.stack.intact():
            self.stack = None
        if self._prepared and len({(t.device, t.dtype) for t in self._float_tensors()}) == 1:
            self.prepare()

    def _float_tensors(self) -> list[Tensor]:
        tensors = [t for matrix in self.matrices for t in (*matrix.parameters(), *matrix.buffers())]
        return [tensor for tensor in tensors if tensor.is_floating_point()]

    def _loaded(self, *_: Any) -> None:
        if self._prepared:
            self.prepare()

    def _enter(self, *_: Any) -> None:
        self._leave()  # an interrupt skips the hook
        if not torch.is_grad_enabled():
            self._held, stack = (None, {}), self.stack
            if stack is not None and not stack.intact():
                self.stack = None

    def _leave(self, *_: Any) -> None:
        if self._held is not None:
            self._held = None

    def product(self, place: int, x: Tensor) -> Tensor:
        held, stack = self._held, self.stack
        if held is None or torch.is_grad_enabled():
            return self.matrices[place](x)
        if held[0] is not x:
            held = self._held = x, {}
        products = held[1]
        if place not in products:
            if stack is not None and place in stack.places:
                products.update(zip(stack.places, stack.matrix(x).split(stack.rows, -1), strict=True))
            else:
                products[place] = self.matrices[place](x)
        return products[place]
