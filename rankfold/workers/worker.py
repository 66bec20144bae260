"""The state of one worker. None of it is durable: a replacement rebuilds it from the tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from rankfold.data.sequences import Extent
from rankfold.errors import DeviceMemoryError, InputError, RankfoldError
from rankfold.models.blueprint import Blueprint
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.streaming import StreamedModel
from rankfold.storage.store import Artifact, Store
from rankfold.workers.activations import Activations
from rankfold.workers.fast_linear import FastLinear
from rankfold.workers.host import Host, describe_host, release_memory, tune_allocator


@dataclass(frozen=True)
class Limits:
    micro_batch_tokens: int
    logit_rows: int
    device_cache: int
    host_cache: int
    capped: bool  # whether host memory is scarce


@dataclass(frozen=True)
class Batch:
    sequences: range  # their places among all workers' sequences
    tokens: Tensor
    extent: Extent | None = None  # of a row with images, which is a batch of its own and so has no padding

    @property
    def start(self) -> int:
        """The first position whose prediction counts."""
        return self.extent.start if self.extent else 0

    def part_of(self, values: Tensor) -> Tensor:
        """Its own of the values for all workers' tokens."""
        return values[self.sequences.start : self.sequences.stop, : self.tokens.shape[1]]


def is_finite(tensor: Tensor) -> Tensor:
    """One pass and no copy: a NaN or an infinity reaches the extremes."""
    return torch.stack(torch.aminmax(tensor)).isfinite().all()


class Worker:
    model: StreamedModel
    limits: Limits
    batches: list[Batch]
    shape: torch.Size  # of all workers' tokens
    stream = "hidden"  # names the states in the cache, where two models pass over the same shard

    def __init__(self, device: str, store: str | None, scratch: str | None) -> None:
        self.device, self.scratch = torch.device(device), scratch
        self._store = None if store is None else Store(store)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._host: Host | None = None
        self._built: tuple[Blueprint, torch.dtype, StreamedModel] | None = None
        self.cache = Activations(self.device, 0, 0, scratch)
        # What one step leaves for a later one, such as sums that await their reduction.
        self.kept: dict[Any, Any] = {}

    def __call__(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch.no_grad(), FastLinear():
                return step(self, *args)
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(str(error).splitlines()[0]) from None

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    def host(self) -> Host:
        """As it was before any work: pages that a worker has touched since then are not lost to it."""
        self._host = self._host or describe_host(self.device, self.scratch)
        return self._host

    def store_holder(self) -> str | None:
        try:
            return self.store.holder()
        except OSError:
            return None

    def begin(
        self,
        blueprint: Blueprint,
        dtype: torch.dtype,
        tokens: Tensor,
        extents: dict[int, Extent],
        shard: range,
        limits: Limits,
    ) -> None:
        """Starts a pass over this worker's shard of `tokens`."""
        self.reset()
        if self._built is None or self._built[:2] != (blueprint, dtype):
            self._built = blueprint, dtype, StreamedModel(blueprint, self.device, dtype)
        self.model = self._built[2]
        tune_allocator(limits.capped)
        self.limits, self.shape, self.stream = limits, tokens.shape, Worker.stream
        self.cache = Activations(self.device, limits.device_cache, limits.host_cache, self.scratch)
        self.batches = []
        for ragged, run in groupby(shard, extents.__contains__):
            rows, size = list(run), 1 if ragged else max(1, limits.micro_batch_tokens // tokens.shape[1])
            for start in rows[::size]:
                part, extent = range(start, min(start + size, rows[-1] + 1)), extents.get(start)
                own = tokens[part.start : part.stop, : extent.length if extent else None]
                self.batches.append(Batch(part, own.to(self.device, torch.long), extent))

    def hidden_key(self, index: int, sequences: range) -> tuple[str, int, range]:
        """Of a layer's input in the cache."""
        return self.stream, index, sequences

    def load_outer(self, tensors: Tensors) -> None:
        self.model.load_outer(tensors)

    def reset(self) -> None:
        self.cache.close()
        self.kept.clear()
        release_memory()
        self.flush()

    def layer(self, index: int, weights: Weights) -> nn.Module:
        if self.limits.capped:
            release_memory()
        layer = self.model.layer(index, weights)
        self.require_finite_weights(index, layer.state_dict())
        return layer

    def require_finite_weights(self, index: int, tensors: Tensors) -> None:
        checks = {name: is_finite(t) for name, t in tensors.items() if t.is_floating_point() and t.numel()}
        for name, finite in checks.items():
            if not finite:
                raise InputError(f"model: layer {index} has a NaN or an infinity in {name}; fetch it again")

    def require_finite(self, checks: list[Tensor], what: str) -> None:
        """Takes the results of `is_finite`, so that the device is waited for only once."""
        if checks and not torch.stack(checks).all():
            raise RankfoldError(f"{what} holds a NaN or an infinity")

    def take(self, key: Any) -> Any:
        return self.kept.pop(key)

    def publish(self, key: str, artifact: Artifact) -> None:
        """Writes while the next step computes. At most one artifact waits in memory."""
        self.flush()
        self._writing = self._writer.submit(self.store.write, key, artifact)

    def publish_sums(self, key: str, what: str, sums: Tensors) -> None:
        self.require_finite([is_finite(total) for total in sums.values()], f"a statistic of {what}")
        self.publish(key, Artifact(sums))

    def flush(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def add_up(self, *parts: Tensors) -> Tensors:
        """Adds partial sums in the order given, so that a run repeats bit for bit."""
        total: Tensors = {}
        for part in parts:
            for name, tensor in part.items():
                tensor = tensor.to(self.device)
                total[name] = total[name] + tensor if name in total else tensor
        return total

    def add_up_slice(self, number: int, count: int, *parts: Tensors) -> Tensors:
        return self.add_up(
            *({name: t.tensor_split(count)[number] for name, t in part.items()} for part in parts)
        )

    def joined(self, slices: Sequence[Tensors]) -> Tensors:
        """The whole of what `add_up_slice` gave. A lone slice is not copied."""
        pieces = ((name, [piece[name].to(self.device) for piece in slices]) for name in slices[0])
        return {name: torch.cat(own) if len(own) > 1 else own[0] for name, own in pieces}
