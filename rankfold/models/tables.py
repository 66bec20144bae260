"""The embedding and the head as targets: which can be packed, their rows, and their stored form."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import nn

from rankfold.models.blueprint import Blueprint, shared_skeleton
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.random_reference import Fault, Reference, blaming, random_reference, trial
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix, Spec, integer_spec
from rankfold.models.self_check import check_saved


@dataclass(frozen=True)
class Table:
    name: str  # of the module whose `weight` is stored
    rows: int
    columns: int
    # The modules that use it. A tied table has both.
    embedding: str | None
    head: str | None


def packed_table(table: Table, matrix_spec: Spec, tensors: Tensors) -> Weights:
    """Under full names, from the `codes`, `scales` and `zeros` of its matrix."""
    # A tied matrix goes with the embedding, which a model without a head has too.
    holder = table.embedding or table.name
    stored = {f"{holder}.matrix.{name}": tensor for name, tensor in tensors.items()}
    stored |= {f"{name}.weight": tensors["scales"].new_empty(table.rows, 0) for name in (holder, table.name)}
    forms: dict[str, Spec] = {
        name: {"form": form} | ({"matrix": matrix_spec} if name == holder else {})
        for form, name in (("embedding", table.embedding), ("head", table.head))
        if name
    }
    return Weights(stored, forms)


def _candidates(model: nn.Module, embedding: str, head: str) -> list[Table]:
    """Those that are matrices of torch's own modules, and are tied to each other or to nothing."""
    ties: dict[str, str] = model.all_tied_weights_keys  # type: ignore[assignment]
    roles: dict[str, dict[str, str]] = {}
    for role, name, kind in (("embedding", embedding, nn.Embedding), ("head", head, nn.Linear)):
        module = model.get_submodule(name)
        if isinstance(module, kind) and not getattr(module, "max_norm", None):
            roles.setdefault(ties.get(f"{name}.weight", f"{name}.weight"), {})[role] = name
    tables = []
    for stored, users in roles.items():
        if len(users) == 1 + list(ties.values()).count(stored):
            rows, columns = model.get_parameter(stored).shape
            name = stored.removesuffix(".weight")
            tables.append(Table(name, rows, columns, users.get("embedding"), users.get("head")))
    return tables


def _runs_packed(reference: Reference, tables: list[Table]) -> bool:
    """Gives `tables` random codes, and compares the whole model with its packed export."""
    packed = Weights({}, {})
    for table in tables:
        matrix = IntegerMatrix(table.rows, table.columns, torch.float32).randomize()
        reference.model.get_parameter(f"{table.name}.weight").copy_(matrix.dense())
        packed |= packed_table(table, integer_spec(4), matrix.state_dict())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with blaming("it does not run with its tables packed"):
                reference.save(Path(scratch), packed.forms, packed.tensors)
                check_saved(reference, Path(scratch))
        except Fault:
            return False
    return True


@cache
def _sound(config: str, code: tuple[tuple[str, bytes], ...], embedding: str, head: str) -> set[str]:
    """The names of the tables that a shrunken copy can do without in floats."""
    with trial():
        try:
            reference = random_reference(Blueprint(json.loads(config), dict(code), {}))
        except Fault:
            return set()
        tables = _candidates(reference.model, embedding, head)
        if tables and not _runs_packed(reference, tables):
            tables = [table for table in tables if len(tables) > 1 and _runs_packed(reference, [table])]
    return {table.name for table in tables}


def find_tables(checkpoint: Checkpoint) -> list[Table]:
    """Those that can be packed, the embedding first. A model's code may read a table's floats itself."""
    blueprint, names = checkpoint.blueprint, (checkpoint.embedding_name, checkpoint.head_name)
    sound = _sound(json.dumps(blueprint.config), tuple(blueprint.code.items()), *names)
    model = shared_skeleton(blueprint)
    # Files that hold a tied pair with different values make a model that the trial has not seen.
    untied = {first for copy, first in model.all_tied_weights_keys.items() if copy not in checkpoint.tied}
    return [
        table
        for table in _candidates(model, *names)
        if table.name in sound
        and f"{table.name}.weight" not in untied | checkpoint.converted
        and table.name not in blueprint.forms
    ]
