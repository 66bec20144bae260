"""The one time model, for `plan` and for the projection to many GPUs: a job's work over a device's rates."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from rankfold.methods.products import linear
from rankfold.planning.work import Kind, Term

# These run behind the computation, so they count only where they take longer than it does.
_BEHIND: tuple[Kind, ...] = ("read bytes", "written bytes", "cache bytes")


@dataclass(frozen=True)
class Rates:
    per_second: dict[Kind, float]  # for one worker; "eigh" is at width 4096
    eigh_power: float  # of the width
    disk_workers: float  # that a machine's disks serve at the full rate


# Single PyTorch kernels on one H100, taken without rankfold, but for those marked as assumed.
H100 = Rates(
    {
        # Together they give a forward pass on 16k tokens: 15.4 ms for LLaMA-7B's layer, 31.2 for Qwen3-32B's.
        "layer flops": 920e12,
        "layer values": 162e9,
        "token flops": 620e12,  # a packed Gram matrix of 16k × 4096 in 0.5 ms
        "float32 flops": 52e12,  # that Gram matrix, whole, in 10.5 ms
        "float64 flops": 26e12,  # a Cholesky factorisation at 11,008 in 17 ms
        "eigh": 1 / 0.125,
        "columns": 500e3,  # assumed
        "device bytes": 2.5e12,  # assumed: three quarters of the card's bandwidth
        "copied bytes": 8.3e9,  # pageable memory
        "cache bytes": 8.3e9,  # assumed: the host's own copy into pinned memory is no faster
        "collective bytes": 200e9,  # assumed, for NVLink
        "read bytes": 3e9,  # assumed
        "written bytes": 1.15e9,  # with a sync
    },
    eigh_power=2.43,  # 215 ms at 5120
    disk_workers=2,  # assumed
)
_GPUS_ON_A_NODE, _NETWORK_BYTES = 8, 25e9  # both assumed


def _cpu_rates(workers: int) -> Rates:
    """From one product timed on this machine, whose cores `workers` share. The ratios are an AMD EPYC's."""
    square, seconds = torch.ones(768, 768), []
    for _ in range(6):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    flops = 2 * 768**3 / min(seconds) / workers
    products: dict[Kind, float] = {
        "layer flops": 0.85 * flops,
        "layer values": flops / 250,
        "token flops": 0.8 * flops,
        "float32 flops": 0.5 * flops,
        "float64 flops": 0.2 * flops,
        "eigh": flops / (50 * 4096**3),
        "device bytes": flops / 15,
    }
    others: dict[Kind, float] = {
        "columns": 70e3,
        "collective bytes": 1e9,
        "read bytes": 2e9,
        "written bytes": 1e9,
    }
    return Rates(products | others | {"copied bytes": 2e9, "cache bytes": 2e9}, eigh_power=3, disk_workers=1)


def rates_for(device: str, workers: int, here: bool) -> Rates:
    """`here` says that the workers share this machine."""
    if device == "cpu":
        return _cpu_rates(workers if here else 1)
    nodes = -(-workers // _GPUS_ON_A_NODE)
    network: dict[Kind, float] = {"collective bytes": _NETWORK_BYTES} if nodes > 1 else {}
    return replace(H100, per_second=H100.per_second | network)


def seconds_by_cause(terms: Iterable[Term], rates: Rates, workers: int) -> dict[str, dict[str, float]]:
    """For each stage. Starting the workers is left out."""
    stages: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for term in terms:
        if term.kind != "collective bytes" or workers > 1:
            amount = term.amount * (term.width / 4096) ** rates.eigh_power if term.width else term.amount
            sharing = min(term.workers, rates.disk_workers) if term.kind in _BEHIND else term.workers
            stages[term.stage][term.kind] += amount / rates.per_second[term.kind] / sharing
    for causes in stages.values():
        behind = max(causes.pop(kind, 0) for kind in _BEHIND)
        causes["waiting for bytes"] = max(0, behind - sum(causes.values()))
    return {stage: dict(causes) for stage, causes in stages.items()}
