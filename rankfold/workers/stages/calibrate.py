"""Calibrate: sums a dense layer's statistics over all sequences. `workers/statistics.py` lists them."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.models.checkpoint import Tensors
from rankfold.models.structure import Group, Projection
from rankfold.workers.experts.calibrate import BankObserver
from rankfold.workers.stages import sweep
from rankfold.workers.statistics import (
    GradientKind,
    add_gradient_sums,
    add_input_sums,
    is_wide,
    statistics_shapes,
)
from rankfold.workers.sums import Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


def calibrate_layer(worker: Worker, task: LayerTask, kinds: list[GradientKind], groups: list[Group]) -> None:
    """Part of the backward sweep, or of the forward one where the method needs no gradients."""
    layer = worker.layer(task.index, worker.reader.take())
    plain = StatisticsObserver(worker, [group for group in groups if not group.experts], task.recipe, layer)
    banks = [
        BankObserver(worker, task, mixture, own, layer)
        for mixture in task.layout.mixtures
        if (own := [group for group in groups if group.members[0] in (mixture.first, mixture.last)])
    ]
    if kinds:
        sweep.backward(worker, task.index, layer, kinds, sweep.Observers(plain, *banks))
    else:
        sweep.forward(worker, task.index, layer, observer=sweep.Observers(plain, *banks))
    sums = plain.sums | {name: own for observer in banks for name, own in observer.routing_sums().items()}
    worker.reduce_and_publish({task.statistics_keys[name]: own for name, own in sums.items()}, task.index)
    for observer in banks:
        observer.publish()


class StatisticsObserver:
    def __init__(self, worker: Worker, groups: Sequence[Group], recipe: Recipe, layer: nn.Module) -> None:
        self.groups, self.recipe = groups, recipe
        self.sums = {g.name: Sums(statistics_shapes(g, recipe, worker.shape), worker.device) for g in groups}
        self.members = [(group, member) for group in groups for member in group.members]
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}
        self.biases: dict[str, Tensor | None] = {}
        self.squared_gradients: Tensors = {}  # for each group and token
        for _, member in self.members:
            module = layer.get_submodule(member.name)
            self.biases[member.name] = module._parameters["bias"]
            # A view of its own gives each projection's input gradient before its siblings' are added.
            module.register_forward_pre_hook(lambda module, args: args[0].view_as(args[0]))
            module.register_forward_hook(partial(self._note, member.name))

    def _note(self, name: str, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self.inputs[name], self.outputs[name] = args[0], output

    def _x(self, member: Projection) -> Tensor:
        return self.inputs[member.name].detach().flatten(0, -2)

    def _y(self, member: Projection) -> Tensor:
        y, bias = self.outputs[member.name].detach().flatten(0, -2), self.biases[member.name]
        return y if bias is None else y - bias

    def watched(self) -> list[Tensor]:
        return [side[member.name] for _, member in self.members for side in (self.outputs, self.inputs)]

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None:
        flat = [gradient.flatten(0, -2) for gradient in gradients]
        for (group, member), g, pulled_back in zip(self.members, flat[::2], flat[1::2], strict=True):
            narrow = (g, self._y(member)) if is_wide(member, self.recipe) else (pulled_back, self._x(member))
            squares = add_gradient_sums(self.sums[group.name], member, self.recipe, kind, g, *narrow)
            if squares is not None:
                self.squared_gradients[group.name] = self.squared_gradients.get(group.name, 0) + squares

    def finish_batch(self, batch: Batch) -> None:
        for group in self.groups:
            sums, x = self.sums[group.name], self._x(group.members[0])
            weights = None
            if self.recipe.token_weights:
                weights = self.squared_gradients[group.name].sqrt()
                batch.part_of(sums["token_weights"]).copy_(weights.view_as(batch.tokens))
            add_input_sums(sums, group, self.recipe, x, self._y, weights)
        self.inputs, self.outputs, self.squared_gradients = {}, {}, {}
