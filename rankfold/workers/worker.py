"""The state of one worker. None of it is durable: a replacement rebuilds it from the tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankfold.data.sequences import Extent
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.decoding import Decoding
from rankfold.models.streaming import StreamedModel
from rankfold.storage.store import Artifact, Store
from rankfold.workers.activations import Activations
from rankfold.workers.activity import Activity
from rankfold.workers.background import Background
from rankfold.workers.collectives import Collectives
from rankfold.workers.device_errors import device_errors
from rankfold.workers.finite import is_finite, require_all, require_finite_weights
from rankfold.workers.host import (
    Host,
    cap_device_memory,
    describe_host,
    release_memory,
    tune_allocator,
    without_tf32,
)
from rankfold.workers.rendezvous import Rendezvous, TcpRendezvous
from rankfold.workers.sums import Sums
from rankfold.workers.weights import Request, Supply, WeightReader

# The hidden states in the cache are named after the model that made them.
OWN, REFERENCE = "own", "reference"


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
        """This batch's slice of a [sequences, length] tensor."""
        return values[self.sequences.start : self.sequences.stop, : self.tokens.shape[1]]

    def key(self, index: int, side: str = OWN) -> tuple[str, int, range]:
        """The cache's name for this batch's input to layer `index`."""
        return side, index, self.sequences


class Worker:
    # `begin` sets these for a pass.
    limits: Limits
    batches: list[Batch]
    shape: torch.Size  # of all workers' tokens

    def __init__(
        self, device: str, store: str | None, scratch: str | None, device_memory: int | None = None
    ) -> None:
        self.device, self.scratch = torch.device(device), scratch
        if device == "cuda":  # by its index, as each thread has a current device of its own
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._lift_cap = cap_device_memory(device_memory) if device_memory and device == "cuda" else None
        self._store = None if store is None else Store(store)
        self.group, self.background = Collectives(self.device), Background()
        self.activity = Activity(self.group)
        self.reader = WeightReader(self.group)
        self.cache = Activations(self.device, 0, 0, scratch)
        self.models: dict[str, StreamedModel] = {}
        self._blueprints: dict[str, Any] = {}
        self._checkpoints: dict[str, str] = {}
        self._finite: set[tuple[str, int]] = set()  # the layers that were checked, by checkpoint
        self._rendezvous_server: dist.Store | None = None
        # For generation: the layers that stay on the device, and each batch's keys and values.
        self.resident: dict[int, nn.Module] = {}
        self.decodings: dict[int, Decoding] = {}

    def __call__(self, step: Callable[..., Any], *args: Any) -> Any:
        with device_errors(), torch.no_grad(), without_tf32(), self.activity:
            return step(self, *args)

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    @property
    def model(self) -> StreamedModel:
        return self.models[OWN]

    def host(self) -> Host:
        return describe_host(self.device, self.scratch)

    def store_holder(self) -> str | None:
        try:
            return self.store.holder()
        except OSError:
            return None

    def serve_rendezvous(self, address: str) -> TcpRendezvous:
        rendezvous, self._rendezvous_server = TcpRendezvous.serve(address)
        return rendezvous

    def join(self, rendezvous: Rendezvous, worker_id: int, nodes: Sequence[str], address: str) -> None:
        self.group.join(lambda: rendezvous.open(len(nodes), address), worker_id, nodes)

    def open(self, checkpoint: Checkpoint) -> bool:
        """Returns whether this worker can read its files."""
        self.reader.checkpoints[checkpoint.id] = checkpoint
        return checkpoint.is_visible()

    def prefetch(self, request: Request, supply: Supply | None) -> None:
        self.reader.prefetch(request, supply)

    def use_model(self, side: str, checkpoint: str, dtype: torch.dtype) -> None:
        """Building one takes a while, so passes over the same architecture share it."""
        blueprint, self._checkpoints[side] = self.reader.checkpoints[checkpoint].blueprint, checkpoint
        if self._blueprints.get(side) != (blueprint.config, blueprint.code, dtype):
            self.models[side] = StreamedModel(blueprint, self.device, dtype)
            self._blueprints[side] = blueprint.config, blueprint.code, dtype

    def begin(self, tokens: Tensor, extents: dict[int, Extent], shard: range, limits: Limits) -> None:
        """Starts a pass over this worker's shard of `tokens`."""
        self.cache.close()
        tune_allocator(limits.capped, limits.host_cache)
        self.limits, self.shape = limits, tokens.shape
        self.cache = Activations(self.device, limits.device_cache, limits.host_cache, self.scratch)
        self.batches = []
        for ragged, run in groupby(shard, extents.__contains__):
            rows, size = list(run), 1 if ragged else max(1, limits.micro_batch_tokens // tokens.shape[1])
            for start in rows[::size]:
                part, extent = range(start, min(start + size, rows[-1] + 1)), extents.get(start)
                own = tokens[part.start : part.stop, : extent.length if extent else None]
                self.batches.append(Batch(part, own.to(self.device, torch.long), extent))

    def end_stage(self) -> None:
        """Frees what the stage held, and waits until all that it published is in the store."""
        self._free()
        self.flush()

    def flush(self) -> None:
        self.background.flush()

    def _free(self) -> None:
        self.cache.close()
        self.resident.clear()
        self.decodings.clear()
        release_memory()

    def close(self) -> None:
        self.reader.close()
        self.background.close()
        self.models.clear()
        self._free()
        if self._lift_cap:
            self._lift_cap()

    def layer(self, index: int, weights: Weights, side: str = OWN) -> nn.Module:
        if self.limits.capped:
            release_memory()
        layer = self.models[side].layer(index, weights)
        if (place := (self._checkpoints[side], index)) not in self._finite:
            require_finite_weights(index, layer.state_dict())
            self._finite.add(place)
        return layer

    def publish(self, artifacts: Mapping[str, Tensors]) -> None:
        """Writes those that the store lacks, by key, while the next step computes."""

        def write() -> None:
            for key, tensors in artifacts.items():
                if not self.store.has(key):
                    self.store.write(key, Artifact(tensors))

        self.background.submit(write)

    def reduce_and_publish(self, sums: dict[str, Sums], index: int) -> None:
        """Adds up all workers' sums of a layer, by key. Each is added at another worker, which stores it."""
        own = {}
        for number, (key, part) in enumerate(sums.items(), index * len(sums)):
            self.group.reduce(part.flat, self.group.owner(number))
            if self.group.owns(number):
                own[key] = part
        require_all((is_finite(part.flat) for part in own.values()), f"a statistic of layer {index}")
        if own:
            self.publish(own)
