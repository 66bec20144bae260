"""How tensors move between workers: NCCL on GPUs, gloo on CPUs, and not at all for one worker.

Every worker must make the same calls in the same order. A collective cannot be left halfway, so after any
failure the whole group is ended and a new one is started.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from rankfold.errors import WorkerLostError
from rankfold.storage.store import Artifact
from rankfold.workers.rendezvous import PATIENCE
from rankfold.workers.transfers import as_bytes


def node_peers(nodes: Sequence[str], worker_id: int) -> list[int]:
    """The workers on the same node, itself included."""
    return [peer for peer, node in enumerate(nodes) if node == nodes[worker_id]]


class Collectives:
    def __init__(self, device: torch.device) -> None:
        """A group of one, until `join`."""
        self.device, self.id, self.size = device, 0, 1
        self.meetings, self.waiting = 0, False
        self._peers_on_node = [0]
        self._node_group: dist.ProcessGroup | None = None

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        self.meetings, self.waiting = self.meetings + 1, True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise WorkerLostError(f"a worker lost its peers: {str(error).splitlines()[0]}") from None
        finally:
            self.waiting = False

    def join(self, open_store: Callable[[], dist.Store], worker_id: int, nodes: Sequence[str]) -> None:
        """`nodes` names each worker's node."""
        cuda = self.device.type == "cuda"
        with self._meeting():
            dist.init_process_group(
                "nccl" if cuda else "gloo",
                store=open_store(),
                rank=worker_id,
                world_size=len(nodes),
                timeout=PATIENCE,
                device_id=self.device if cuda else None,
            )
            if len(set(nodes)) > 1:
                members = [node_peers(nodes, nodes.index(node)) for node in dict.fromkeys(nodes)]
                own, _ = dist.new_subgroups_by_enumeration(members, timeout=PATIENCE)
                self._node_group = cast(dist.ProcessGroup, own)  # every worker is on some node
        self.id, self.size, self._peers_on_node = worker_id, len(nodes), node_peers(nodes, worker_id)

    def owner(self, number: int) -> int:
        """The worker that takes the `number`th of a row of tasks."""
        return number % self.size

    def owns(self, number: int) -> bool:
        return self.owner(number) == self.id

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Leaves the sum in every worker's `tensor`."""
        if self.size > 1:
            with self._meeting():
                dist.all_reduce(tensor)
        return tensor

    def reduce(self, tensor: Tensor, owner: int) -> None:
        """Leaves the sum in the owner's `tensor`, and spoils the others'."""
        if self.size > 1:
            with self._meeting():
                dist.reduce(tensor, owner)

    def _broadcast(self, tensor: Tensor, owner: int, group: dist.ProcessGroup | None) -> None:
        if tensor.numel():
            with self._meeting():
                dist.broadcast(as_bytes(tensor), owner, group)  # NCCL lacks some dtypes

    def broadcast(self, tensor: Tensor, owner: int) -> None:
        """Fills every worker's `tensor`, which must be contiguous, with the owner's."""
        if self.size > 1:
            self._broadcast(tensor, owner, None)

    def gather(self, parts: Tensor) -> None:
        """Each worker has filled its own one of `parts`, [size, ...]. Afterwards it has them all."""
        if self.size > 1 and parts.numel():
            rows = as_bytes(parts).view(self.size, -1)
            with self._meeting():
                dist.all_gather(list(rows), rows[self.id])

    def gather_on_node(self, slices: Sequence[Tensor]) -> None:
        """Likewise among the workers of this node. Broadcasts need no second copy of a whole layer."""
        for peer, piece in zip(self._peers_on_node, slices, strict=True):
            self._broadcast(piece, peer, self._node_group)

    def _all_gather_bytes(self, own: bytes) -> list[bytes]:
        lengths = [len(own) * (peer == self.id) for peer in range(self.size)]
        bounds = [0, *accumulate(self.all_reduce(torch.tensor(lengths, device=self.device)).tolist())]
        padded = bytearray(bounds[self.id]) + own + bytes(bounds[-1] - bounds[self.id + 1])
        joined = self.all_reduce(torch.frombuffer(padded, dtype=torch.uint8).to(self.device)).cpu().numpy()
        return [joined[start:stop].tobytes() for start, stop in pairwise(bounds)]

    def exchange(self, own: Artifact) -> list[Artifact]:
        """Every worker's artifact, with its tensors on the device. They may differ in names and shapes."""
        if self.size == 1:
            return [own]
        # JSON, because unpickling would run whatever reaches the group's sockets.
        shapes = {name: [str(t.dtype).removeprefix("torch."), t.shape] for name, t in own.tensors.items()}
        gathered = []
        for peer, header in enumerate(self._all_gather_bytes(json.dumps([shapes, own.facts]).encode())):
            shapes, facts = json.loads(header)
            tensors = {
                name: own.tensors[name].contiguous()
                if peer == self.id
                else torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
                for name, (dtype, shape) in shapes.items()
            }
            for tensor in tensors.values():
                self.broadcast(tensor, peer)
            gathered.append(Artifact(tensors, facts))
        return gathered
