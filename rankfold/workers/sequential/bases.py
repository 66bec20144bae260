"""The dense model's bases for a layer. Workers take turns to read them, beside the computation."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from rankfold.models.structure import Group, Projection
from rankfold.workers.sequential.solve_tucker import is_tucker
from rankfold.workers.statistics import is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


class Bases:
    def __init__(self, worker: Worker, task: LayerTask) -> None:
        self._worker, self._task = worker, task
        groups = [group for group in task.groups if not (group.experts or is_tucker(task, group))]
        members = [member for group in groups for member in group.members]
        factored = [
            member for member in members if task.recipe.keeps_basis and task.choices[member.name].rank
        ]
        self._readers = {member: worker.group.owner(number) for number, member in enumerate(factored)}
        thread = ThreadPoolExecutor(1)
        self._reads: dict[Projection, Future[Tensor]] = {
            member: thread.submit(self._read, member)
            for member, reader in self._readers.items()
            if reader == worker.group.id
        }
        thread.shutdown(wait=False)

    def _read(self, member: Projection) -> Tensor:
        stored = self._worker.store.read(self._task.basis_key, member.name.__eq__).tensors[member.name]
        return stored[: self._task.choices[member.name].rank].clone()

    def take(self, group: Group) -> dict[Projection, Tensor]:
        """For each factored member, the first rows of `whitening.right_basis`, on every worker."""
        return {member: self._take(member) for member in group.members if member in self._readers}

    def _take(self, member: Projection) -> Tensor:
        device, rank = self._worker.device, self._task.choices[member.name].rank or 0
        if member in self._reads:
            basis = self._reads.pop(member).result().to(device)
        else:
            basis = torch.empty(
                rank, member.m if is_wide(member, self._task.recipe) else member.n, device=device
            )
        self._worker.group.broadcast(basis, self._readers[member])
        return basis
