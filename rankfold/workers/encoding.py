"""Writes a fitted matrix as the tensors and the spec of one of the runtime's forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from rankfold.methods import factors
from rankfold.methods.int8 import quantize_rows
from rankfold.methods.rounding import Rounded
from rankfold.methods.sizes import Encoding
from rankfold.methods.stacks import pick
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.runtime.rankfold_packing import pack_bits
from rankfold.models.structure import Group, Projection
from rankfold.storage.store import Artifact
from rankfold.workers.choice import Choice


@dataclass(frozen=True)
class Fitted:
    """What replaces part of a layer, with notes on each projection for the report."""

    weights: Weights = field(default_factory=lambda: Weights({}, {}))
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __or__(self, newer: "Fitted") -> "Fitted":
        notes = {name: self.notes.get(name, {}) | noted for name, noted in newer.notes.items()}
        return Fitted(self.weights | newer.weights, self.notes | notes)

    def noting(self, name: str, **notes: Any) -> "Fitted":
        return self | Fitted(notes={name: notes})

    @classmethod
    def joined(cls, slices: Sequence["Fitted"]) -> "Fitted":
        """A bank from its slices, in order, with the notes of the one that gave most trouble."""
        filled = [own.weights for own in slices if own.weights.tensors]
        if not filled:
            return cls()
        tensors = {
            name: torch.cat([own.tensors.pop(name) for own in filled]) for name in list(filled[0].tensors)
        }
        notes = (item for own in slices for item in own.notes.items())
        by_trouble = sorted(
            notes, key=lambda item: (item[1].get("guard_retries", 0), item[1]["damping"] or 0)
        )
        return cls(Weights(tensors, filled[0].forms), dict(by_trouble))

    def artifact(self) -> Artifact:
        return Artifact(self.weights.tensors, {"forms": self.weights.forms, "notes": self.notes})

    @classmethod
    def of(cls, artifact: Artifact) -> Self:
        return cls(Weights(artifact.tensors, artifact.facts["forms"]), artifact.facts["notes"])


@dataclass(frozen=True)
class StoredMatrix:
    """One matrix of a form."""

    spec: Spec
    tensors: Tensors


def integer_part(matrix: Rounded, bits: int) -> StoredMatrix:
    tensors = {"codes": pack_bits(matrix.codes, bits), "scales": matrix.scales, "zeros": matrix.zeros}
    return StoredMatrix(integer_spec(bits), tensors)


def _within(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Encoder:
    group: Group
    dtype: torch.dtype
    encoding: Encoding
    device: torch.device
    choices: Mapping[str, Choice] = field(default_factory=dict)

    def narrowing(self, member: Projection) -> Spec:
        return self.choices[member.name].narrowing if member.name in self.choices else {}

    def float_part(self, matrix: Tensor) -> StoredMatrix:
        return StoredMatrix({"type": "float"}, {"values": matrix.to(self.dtype)})

    def int8_part(self, matrix: Tensor, axis: int) -> StoredMatrix:
        codes, scales = quantize_rows(matrix.mT if axis else matrix, self.dtype)
        return StoredMatrix(
            {"type": "int8", "axis": axis}, {"codes": codes.mT if axis else codes, "scales": scales}
        )

    def mixed_part(self, matrix: Tensor, axis: int, chosen: Tensor) -> StoredMatrix:
        """The `chosen` indices of `axis` in int8."""
        if not chosen.any() or chosen.all():
            return self.int8_part(matrix, axis) if chosen.any() else self.float_part(matrix)
        count, split = int(chosen.sum(-1).max()), (~chosen).argsort(stable=True)
        rounded, exact = pick(matrix, axis - 2, split).split([count, chosen.shape[-1] - count], axis - 2)
        tensors = _within("rounded", self.int8_part(rounded, axis).tensors)
        tensors |= _within("exact", self.float_part(exact).tensors)
        return StoredMatrix(
            {"type": "mixed", "axis": axis, "count": count}, tensors | {"order": split.argsort().int()}
        )

    def sparse_part(self, matrix: Tensor, support: Tensor) -> StoredMatrix:
        tensors = {"values": matrix[support].to(self.dtype), "mask": pack_bits(support.flatten(), 1)}
        return StoredMatrix({"type": "sparse", "count": len(tensors["values"])}, tensors)

    def form(
        self, member: Projection, spec: Spec, parts: dict[str, StoredMatrix], **tensors: Tensor
    ) -> Fitted:
        tensors["weight"] = torch.empty(0, dtype=self.dtype, device=self.device)
        spec = spec | self.group.spec | self.narrowing(member)
        for name, part in parts.items():
            tensors |= _within(name, part.tensors)
            spec |= {} if part.spec["type"] == "float" else {name: part.spec}
        stored = {name: tensor.contiguous() for name, tensor in _within(member.name, tensors).items()}
        return Fitted(Weights(stored, {member.name: spec}))

    def dense(self, member: Projection, W: Tensor, changed: bool) -> Fitted:
        if self.encoding.rounding == "int8":
            return self.form(member, {"form": "dense"}, {"matrix": self.int8_part(W, 0)})
        if self.narrowing(member):
            return self.form(member, {"form": "dense"}, {"matrix": self.float_part(W)})
        if not changed:
            return Fitted()
        stored = (W.mT if member.transposed else W).to(self.dtype).contiguous()
        return Fitted(Weights({member.key: stored}, {}))

    def low_rank(self, member: Projection, left: StoredMatrix, right: StoredMatrix, rank: int) -> Fitted:
        return self.form(member, {"form": "low-rank", "rank": rank}, {"left": left, "right": right})

    def pivoted(self, member: Projection, rows: Tensor, mix: Tensor, order: Tensor) -> Fitted:
        parts = {"right": self.float_part(rows), "left": self.float_part(mix)}
        return self.form(member, {"form": "pivot", "rank": rows.shape[-2]}, parts, order=order.int())

    def factored(self, member: Projection, left: Tensor, right: Tensor) -> Fitted:
        if self.encoding.pivot:
            return self.pivoted(member, *factors.pivot(left, right))
        left, right = factors.balance(left, right, self.dtype)
        if self.encoding.rounding == "int8":
            return self.low_rank(member, self.int8_part(left, 0), self.int8_part(right, 1), right.shape[-2])
        return self.low_rank(member, self.float_part(left), self.float_part(right), right.shape[-2])
