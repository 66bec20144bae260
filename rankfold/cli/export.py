"""The command that writes a compressed checkpoint in another tool's layout."""

from typing import Annotated

import typer

from rankfold.cli.common import Model, Trust, import_libraries, reported
from rankfold.config.units import show_bytes
from rankfold.errors import InputError, displayable


def export(
    model: Model,
    out: Annotated[str, typer.Argument(help="A new or empty folder.", show_default=False)],
    dense: Annotated[
        bool, typer.Option("--dense", help="A stock checkpoint, as large as the source.")
    ] = False,
    compressed_tensors: Annotated[
        bool,
        typer.Option(
            "--compressed-tensors", help="Whole integer matrices, for transformers and vLLM. The default."
        ),
    ] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint that tools load without rankfold's modelling files."""
    with reported():
        if dense and compressed_tensors:
            raise InputError("give --dense or --compressed-tensors, not both")

        import_libraries()
        from rankfold.coordinator.convert import convert
        from rankfold.models.convert import CompressedTensorsFormat, DenseFormat

        size = convert(model, out, DenseFormat if dense else CompressedTensorsFormat, trust_remote_code)
        typer.echo(displayable(f"Wrote {out} ({show_bytes(size)})"))
