"""What the report says of each target, from the form that it was stored in."""

import torch

from rankfold.methods.sizes import Encoding
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_kernel import GROUP, TILE_ROWS
from rankfold.models.runtime.rankfold_matrices import integer_bits
from rankfold.models.structure import Projection
from rankfold.models.tables import Table
from rankfold.reporting.report import Matrix
from rankfold.workers.choice import Choice
from rankfold.workers.shards import Written
from rankfold.workers.table_statistics import roles


def _bits(spec: Spec) -> int | None:
    part = spec.get("matrix") or spec.get("right") or {}
    return 8 if part.get("type") == "int8" else integer_bits(part)


def describe(name: str, member: Projection, choice: Choice, layer: Written, value_bytes: int) -> Matrix:
    own = [
        size
        for key, size in layer.shard.sizes.items()
        if f"{key}.".startswith(f"{name}.") and key != f"{name}.bias"
    ]
    spec = layer.fitted.weights.forms.get(member.name, {})
    kept, chunks = (spec.get("outputs", member.m), spec.get("inputs", member.n)), spec.get("chunks", 1)
    channels = (kept[0] // chunks, member.m // chunks) if "outputs" in spec else (kept[1], member.n)
    if choice.rows is not None and choice.interleaved:
        channels = kept[0] // 2, member.m // 2
    narrowed = kept != (member.m, member.n)
    return Matrix(
        shape=(member.m, member.n),
        form=spec.get("form", "dense"),
        rank=spec.get("rank"),
        bits=_bits(spec),
        kept_shape=kept if narrowed else None,
        channels=channels if narrowed else None,
        experts=member.experts or None,
        bytes_before=member.values * value_bytes,
        bytes_after=sum(own),
        **layer.fitted.notes.get(member.name, {}),
    )


def describe_table(table: Table, choice: Choice, value_bytes: int) -> Matrix:
    return Matrix(
        shape=(table.rows, table.columns),
        form="dense",
        rank=None,
        bits=choice.bits or None,
        role=" and ".join(roles(table)),
        bytes_before=table.rows * table.columns * value_bytes,
        bytes_after=choice.size,
    )


def _widening(m: int, n: int, bits: int) -> int:
    """In the kernel's layout a code takes one nibble or two, and 64 nibbles have a scale and an offset.
    A CPU has a slightly smaller layout for tall matrices."""
    groups, planes = -(-n // GROUP), 1 + (bits > 4)
    loaded = -(-m // TILE_ROWS) * TILE_ROWS * groups * planes * (GROUP // 2 + 4) + m * groups
    return loaded - Encoding(2).dense(m, n, bits)


def growth_in_memory(matrix: Matrix, spec: Spec, dtype: torch.dtype) -> int:
    """The bytes that a loaded matrix takes beyond its stored ones."""
    m, n = matrix.kept_shape or matrix.shape
    if "core" in spec:  # a sparse core is held dense
        return (
            m // spec["head_width"] * spec["head_rank"] * spec["rank"] - spec["core"]["count"]
        ) * dtype.itemsize
    bits = integer_bits(spec.get("matrix") or spec.get("right") or {})
    if not bits or dtype != torch.bfloat16 or matrix.role == "embedding":
        return 0
    return (matrix.experts or 1) * (
        _widening(m, matrix.rank, bits) + _widening(matrix.rank, n, bits)
        if matrix.rank
        else _widening(m, n, bits)
    )
