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
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.task import LayerTask
from rankfold.workers.unpacking import unpacked
from rankfold.workers.worker import Batch, Worker


@dataclass(frozen=True)
class _Return:
    """What a block returned when it last ran."""

    length: int  # of its tuple; 0 for a tensor
    like_hidden: bool  # in shape

    def around(self, output: Tensor) -> Any:
        return (output, *[None] * (self.length - 1)) if self.length else output


_Returns = dict[str, _Return]


class Stream:
    """One stream inside one layer. A block's output is kept once it is final, so it is computed once."""

    def __init__(
        self, worker: Worker, name: str, task: LayerTask, layer: nn.Module, returns: _Returns
    ) -> None:
        self.worker, self.name, self.task, self.layer = worker, name, task, layer
        self._returns = returns
        # The projections whose output is their block's.
        self._closers = {
            g.block: g.members[0].name
            for g in task.groups
            if g.members[0].residual and g.members[0].name != g.block
        }

    def hidden(self, batch: Batch) -> Tensor:
        return self.worker.cache.get((self.name, batch.sequences))

    def _block_key(self, block: str, batch: Batch) -> tuple[Any, ...]:
        return self.name, block, batch.sequences

    def _closer_key(self, block: str, batch: Batch) -> tuple[Any, ...]:
        return self.name, block, "last input", batch.sequences

    def _run(self, batch: Batch, stop_after: str | None = None, keep: bool = True) -> Tensor | None:
        cache, returns, hidden = self.worker.cache, self._returns, self.hidden(batch)

        def remembered(block: str, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            key, closer_key = self._block_key(block, batch), self._closer_key(block, batch)
            if closer_key in cache and block in returns and returns[block].like_hidden:
                closer = self.layer.get_submodule(self._closers[block])
                cache.put(key, closer(cache.pop(closer_key)).view_as(hidden))
            cache.drop(closer_key)
            if key in cache:
                return returns[block].around(cache.get(key))
            output = compute(*args, **kwargs)
            length = 0 if isinstance(output, Tensor) else len(output)
            returns[block] = _Return(length, first_tensor(output).shape == hidden.shape)
            if keep:
                cache.put(key, first_tensor(output))
            if block == stop_after:
                raise StopForward
            return output

        blocks = {name: self.layer.get_submodule(name) for name in self.task.layout.branches}
        for name, block in blocks.items():
            block.forward = partial(remembered, name, block.forward)
        try:
            with suppress(StopForward):
                return self.worker.model.run(self.task.index, self.layer, hidden)
            return None
        finally:
            for block in blocks.values():
                del block.forward

    def input_of(self, group: Group, batch: Batch, finish_block: bool = False) -> Tensor:
        """Runs as far as `group` and returns what it reads, as [tokens, n]."""
        finish_block = finish_block and group.closing and group.block in self.task.layout.branches
        later = self.task.groups[self.task.groups.index(group) + 1 :]
        finish_block &= not any(other.experts and other.block == group.block for other in later)
        seen = []

        def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0].flatten(0, -2))
            if not finish_block:
                if self._closers.get(group.block) == group.members[0].name:
                    # Once this projection is fitted, the rest of its block need not run again.
                    self.worker.cache.offer(self._closer_key(group.block, batch), args[0])
                raise StopForward

        with self.layer.get_submodule(group.members[0].name).register_forward_pre_hook(note):
            self._run(batch, stop_after=group.block)
        return seen[0]

    def around(self, group: Group, batch: Batch) -> tuple[Tensor, Tensor]:
        """What a group of one projection reads, and what it makes of that, less its bias."""
        module, seen = self.layer.get_submodule(group.members[0].name), []
        # A copy, as some layers add to it in place.
        with module.register_forward_hook(lambda module, args, y: seen.append(y.flatten(0, -2).clone())):
            x = self.input_of(group, batch, finish_block=True)
        y, bias = seen[0] if seen else module(x), module._parameters["bias"]
        return x, y if bias is None else y.sub_(bias)

    def call_of(self, name: str, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Runs as far as the named module and returns its arguments."""
        seen = []

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append((args, kwargs))
            raise StopForward

        with self.layer.get_submodule(name).register_forward_pre_hook(note, with_kwargs=True):
            self._run(batch)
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
        require_all(checks, f"the {self.name}'s output of layer {self.task.index}")

    def forget(self, batch: Batch) -> None:
        for block in self.task.layout.branches:
            self.worker.cache.drop(self._block_key(block, batch))
            self.worker.cache.drop(self._closer_key(block, batch))


class Streams:
    """Both streams inside one layer. They share the source's weights until the student's are replaced."""

    def __init__(self, worker: Worker, task: LayerTask, source: Weights) -> None:
        self.worker, self.task, self.source = worker, task, source
        teacher = worker.layer(task.index, source)
        self.placed = Weights(teacher.state_dict(), {})  # in the dtype that layers compute in
        self._students, returns = self.placed, _Returns()
        self.teacher = Stream(worker, "teacher", task, teacher, returns)
        self.student = Stream(worker, "student", task, self.build(Fitted()), returns)

    def _unpacked(self, fit: Fitted) -> Weights:
        return unpacked(fit.weights, self.task.layout.projections, self.worker.model.dtype)

    def build(self, fit: Fitted) -> nn.Module:
        """A new layer with everything that was installed, and `fit`."""
        return self.worker.model.layer(self.task.index, self._students | self._unpacked(fit))

    def install(self, fit: Fitted) -> None:
        """Gives the student fitted matrices, as they will be stored."""
        weights = self._unpacked(fit)
        again = not self._students.forms.keys().isdisjoint(weights.forms)
        self._students |= weights
        if self.task.recipe.student_inputs and again:
            self.student.layer = self.build(Fitted())
        elif self.task.recipe.student_inputs:
            self.worker.model.update(self.student.layer, weights)
