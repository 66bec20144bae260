"""Tries a layout of `rankfold export` on a shrunken copy of the model, and loads what comes out."""

import io
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils.versions import require_version

from rankfold.models.blueprint import Blueprint
from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.models.convert import ExportFormat, write_converted
from rankfold.models.pack_quantized import PARTS, UnpackableError
from rankfold.models.random_reference import Fault, Reference, blaming, random_reference, trial
from rankfold.models.runtime.rankfold_experts import is_bank
from rankfold.models.runtime.rankfold_forms import projection_shape
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix, Spec, integer_bits, integer_spec
from rankfold.models.runtime.rankfold_tables import is_table
from rankfold.models.structure import stock_projection
from rankfold.models.tables import Table, packed_table


def _save_rounded(reference: Reference, specs: dict[str, Spec], multiple: int, folder: Path) -> None:
    """Gives the modules of `specs` random integers, which every layout holds, where their width allows."""
    packed = Weights({}, {})
    for name, module in reference.model.named_modules():
        spec, shape = specs.get(name), projection_shape(module)
        if spec and shape and not shape[1] % multiple and ("matrix" in spec or not is_table(spec)):
            bits = integer_bits(spec.get("matrix", {})) or 4
            matrix = IntegerMatrix(*shape, torch.float32, bits).randomize()
            module.weight.copy_(matrix.dense().T if isinstance(module, Conv1D) else matrix.dense())
            if is_table(spec):
                packed |= packed_table(Table(name, *shape, None, name), spec["matrix"], matrix.state_dict())
            else:
                form = {"form": "dense", "matrix": integer_spec(bits)}
                packed |= Weights(matrix.state_dict(prefix=f"{name}.matrix."), {name: form})
    for name, spec in specs.items():
        if is_bank(spec) and not (bank := stock_projection(reference.model, name)).n % multiple:
            matrices = [IntegerMatrix(bank.m, bank.n, torch.float32).randomize() for _ in range(bank.experts)]
            bank.weight(reference.model.state_dict()).copy_(torch.stack([own.dense() for own in matrices]))
            stacks = {
                f"{name}.matrix.{part}": torch.stack([own.state_dict()[part] for own in matrices])
                for part in PARTS
            }
            packed |= Weights(
                stacks, {name: {"form": "dense", "matrix": integer_spec(4), "experts": bank.experts}}
            )
    reference.save(folder, packed.forms, packed.tensors)


def check_layout(blueprint: Blueprint, layout: type[ExportFormat]) -> None:
    """`blueprint` is the compressed model's. Without the layout's loader, there is nothing to try."""
    try:
        require_version(layout.loader)
    except ImportError:
        return
    # compressed-tensors draws progress bars of its own.
    with trial(), redirect_stderr(io.StringIO()), tempfile.TemporaryDirectory() as scratch:
        source, exported = Path(scratch, "source"), Path(scratch, "exported")
        source.mkdir()
        exported.mkdir()
        try:
            reference = random_reference(blueprint)
            with blaming("a shrunken copy does not load in that layout"):
                _save_rounded(reference, blueprint.forms, layout.width_multiple, source)
                checkpoint = Checkpoint(str(source), trust_remote_code=bool(blueprint.code))
                if not checkpoint.blueprint.forms:
                    return  # no target is wide enough in the copy
                write_converted(checkpoint, layout(checkpoint), exported, lambda _: None)
                reference.compare_loaded(type(reference.model), exported)
        except Fault as fault:
            raise UnpackableError(
                f"rankfold cannot export `{blueprint.config['model_type']}` with {layout.option}: {fault}",
                other="try the other layout",
            ) from None
