"""What `rankfold plan` says about a job. Sizes are in bytes."""

from pydantic import BaseModel


class PlannedOutput(BaseModel):
    output: str
    keep: float
    size: int | None = None  # this output's limit, if the job gave `size`
    targets: int
    tensors: int
    resident: int | None  # None where it depends on the data, as for a sparse core or bit widths
    cache_tokens: int | None  # of an ordinary KV cache that fit beside it on one GPU of `Forecast.card`
    folder: int  # an upper bound, with the tokenizer and every other file
    # The share of full rank that each precision leaves at these bytes; None where it cannot reach them.
    # Empty for the stock format, which truncates nothing.
    rank_by_precision: dict[str, float | None]


class Forecast(BaseModel):
    model: str
    layers: int
    matrices: int
    model_bytes: int
    quantised_bytes: int | None = None  # of a quantised source as stored; `model_bytes` counts its floats
    target_bytes: int
    untouched: dict[str, int]  # the bytes that are no target, by kind
    outputs: list[PlannedOutput]
    engines: list[str]  # that load the outputs
    card: int | None  # `cluster.device_memory`
    device: str
    workers: int
    assumed: str | None  # the hardware, where it is not this machine's
    device_memory: int  # this and the next four are for one worker
    least_device_memory: int
    host_memory: int
    least_host_memory: int
    scratch: int
    store: int
    network: int
    seconds: dict[str, float]
    problems: list[str]  # why this machine cannot run the job
