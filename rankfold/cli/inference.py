"""Commands that run a checkpoint on the workers."""

from typing import Annotated

import typer

from rankfold.cli.common import Address, AsJson, Device, Memory, Model, Trust, Workers, reported, show


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(help="Text to score; may be given several times.")],
    length: Annotated[int | None, typer.Option(min=2, help="Default: 2048, or the model's context.")] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Score the first N windows. Default: all.")
    ] = None,
    workers: Workers = None,
    address: Address = None,
    device: Device = "auto",
    memory: Memory = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Measure a checkpoint's perplexity, one layer at a time."""
    with reported():
        from rankfold.job import Cluster
        from rankfold.jobfile import checked

        cluster = checked(
            Cluster, {"workers": workers, "address": address, "device": device, "memory": memory}
        )

        from rankfold.coordinator.evaluate import evaluate_checkpoint
        from rankfold.summary import table

        scores = evaluate_checkpoint(model, data, length, samples, cluster, trust_remote_code)
        rows = [[name, f"{value:.4f}"] for name, value in scores.items()]
        show(as_json, {"perplexity": scores}, table(["data", "perplexity"], rows))
