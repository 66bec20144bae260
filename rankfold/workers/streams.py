"""The sequential pass carries two hidden streams through each layer: the teacher's and the student's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from rankfold.models.checkpoint import Weights
from rankfold.models.streaming import StopForward, first_tensor
from rankfold.models.structure import Group
from rankfold.workers.encoding import Fitted
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker, is_finite


class Stream:
    """One stream inside one layer. A block's output is kept once it is final, so it is computed once."""

    def __init__(self, worker: Worker, name: str, task: LayerTask, layer: nn.Module) -> None:
        self.worker, self.name, self.task, self.layer = worker, name, task, layer

    def hidden(self, batch: Batch) -> Tensor:
        return self.worker.cache.get((self.name, batch.sequences))

    def _block_key(self, block: str, batch: Batch) -> tuple[Any, ...]:
        return self.name, block, batch.sequences

    def _run(self, batch: Batch, stop_after: str | None = None, keep: bool = True) -> Tensor | None:
        cache, lengths = self.worker.cache, self.worker.kept.setdefault("output lengths", {})

        def remembered(block: str, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            key = self._block_key(block, batch)
            if key in cache:
                return (cache.get(key), *[None] * (lengths[block] - 1)) if lengths[block] else cache.get(key)
            output = compute(*args, **kwargs)
            if keep:
                lengths[block] = 0 if isinstance(output, Tensor) else len(output)
                cache.put(key, first_tensor(output))
            if block == stop_after:
                raise StopForward
            return output

        blocks = {name: self.layer.get_submodule(name) for name in self.task.layout.branches}
        for name, block in blocks.items():
            block.forward = partial(remembered, name, block.forward)
        try:
            with suppress(StopForward):
                return self.worker.model.run(self.task.index, self.layer, self.hidden(batch))
            return None
        finally:
            for block in blocks.values():
                del block.forward

    def input_of(self, group: Group, batch: Batch, finish_block: bool = False) -> Tensor:
        """Runs as far as `group` and returns what it reads, as [tokens, n]."""
        finish_block = finish_block and group.closing and group.block in self.task.layout.branches
        seen = []

        def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0].flatten(0, -2))
            if not finish_block:
                raise StopForward

        with self.layer.get_submodule(group.members[0].name).register_forward_pre_hook(note):
            self._run(batch, stop_after=group.block)
        return seen[0]

    def residual_before(self, group: Group, batch: Batch) -> Tensor:
        """The residual stream that the group's block adds to. Call it after `input_of`."""
        branches = self.task.layout.residual_branches
        total = self.hidden(batch).flatten(0, -2).float()
        for block in branches[: branches.index(group.block)]:
            total = total + self.worker.cache.get(self._block_key(block, batch)).view_as(total)
        return total

    def advance(self) -> None:
        """Moves the stream to the next layer's input."""
        checks = []
        for batch in self.worker.batches:
            output = self._run(batch, keep=False)
            assert output is not None
            checks.append(is_finite(output))
            self.worker.cache.put((self.name, batch.sequences), output)
            self.forget(batch)
        self.worker.require_finite(checks, f"the {self.name}'s output of layer {self.task.index}")

    def forget(self, batch: Batch) -> None:
        for block in self.task.layout.branches:
            self.worker.cache.drop(self._block_key(block, batch))


@dataclass
class OpenLayer:
    task: LayerTask
    source: Weights
    placed: Weights  # the source on the device, shared by teacher and student
    teacher: Stream
    student: Stream
    fitted: Fitted

    def build(self, worker: Worker, fitted: Fitted) -> nn.Module:
        return worker.model.layer(self.task.index, self.placed | fitted.weights)


def opened(worker: Worker) -> OpenLayer:
    return worker.kept["layer"]


def split_streams(worker: Worker, teacher: bool) -> None:
    for batch in worker.batches:
        hidden = worker.cache.pop(worker.hidden_key(0, batch.sequences))
        for name in ("teacher", "student") if teacher else ("student",):
            worker.cache.put((name, batch.sequences), hidden)


def open_layer(worker: Worker, task: LayerTask, weights: Weights) -> None:
    teacher = worker.layer(task.index, weights)
    placed = Weights(teacher.state_dict(), {})
    student = Stream(worker, "student", task, worker.model.layer(task.index, placed))
    worker.kept["layer"] = OpenLayer(
        task, weights, placed, Stream(worker, "teacher", task, teacher), student, Fitted()
    )


def install(worker: Worker, *fits: Fitted) -> None:
    """Puts fitted matrices into the student, as they will be stored."""
    layer = opened(worker)
    for fitted in fits:
        layer.fitted |= fitted
    if layer.task.recipe.student_inputs:
        layer.student.layer = layer.build(worker, layer.fitted)


def install_stored(worker: Worker, key: str) -> None:
    install(worker, Fitted.of(worker.store.read(key)))


def publish(worker: Worker, key: str) -> None:
    layer = opened(worker)
    layer.task.publish(worker, key, layer.fitted)


def advance_teacher(worker: Worker) -> None:
    opened(worker).teacher.advance()


def close_layer(worker: Worker, advance: bool) -> None:
    if advance:
        opened(worker).student.advance()
    worker.kept.clear()
