"""Calibrate: sums a dense layer's statistics over all sequences. `workers/statistics.py` lists them."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.methods.products import sums_of_squares
from rankfold.models.checkpoint import Tensors
from rankfold.models.structure import Group, Projection
from rankfold.workers.stages import sweep
from rankfold.workers.stages.sweep import GradientKind
from rankfold.workers.statistics import is_curvature, is_wide, statistics_shapes
from rankfold.workers.sums import Sums, weighted
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


def calibrate_layer(worker: Worker, task: LayerTask, kinds: list[GradientKind], groups: list[Group]) -> None:
    """Part of the backward sweep, or of the forward one where the method needs no gradients."""
    layer = worker.layer(task.index, worker.reader.take())
    observer = StatisticsObserver(worker, groups, task.recipe, layer)
    if kinds:
        sweep.backward(worker, task.index, layer, kinds, observer)
    else:
        sweep.forward(worker, task.index, layer, observer=observer)
    worker.reduce_and_publish(
        {task.statistics_keys[name]: own for name, own in observer.sums.items()}, task.index
    )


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
        curvature = is_curvature(kind, self.recipe)
        flat = [gradient.flatten(0, -2) for gradient in gradients]
        for (group, member), g, pulled_back in zip(self.members, flat[::2], flat[1::2], strict=True):
            sums, wide = self.sums[group.name], is_wide(member, self.recipe)
            if curvature:
                by_channel, by_token = sums_of_squares(g, 0, 1)
                sums.add(f"{member.name}.C_diagonal", by_channel)
                self.squared_gradients[group.name] = self.squared_gradients.get(group.name, 0) + by_token
                sums.add_gram(f"{member.name}.{'C' if wide else 'M'}", g if wide else pulled_back)
            if kind == "label" and self.recipe.allocation == "first-order":
                pair = (self._y(member), g) if wide else (pulled_back, self._x(member))
                sums.add_outer(f"{member.name}.G", *pair)

    def finish_batch(self, batch: Batch) -> None:
        for group in self.groups:
            sums, x = self.sums[group.name], self._x(group.members[0])
            weights = None
            if self.recipe.token_weights:
                weights = self.squared_gradients[group.name].sqrt()
                batch.part_of(sums["token_weights"]).copy_(weights.view_as(batch.tokens))
            sums.add("tokens", len(x))
            sums.add("weight", len(x) if weights is None else weights.sum())
            if self.recipe.input_metric:
                self._add_input_moments(group, weighted(x, weights), weights)
        self.inputs, self.outputs, self.squared_gradients = {}, {}, {}

    def _add_input_moments(self, group: Group, x: Tensor, weights: Tensor | None) -> None:
        sums = self.sums[group.name]
        wide = [member for member in group.members if is_wide(member, self.recipe)]
        if len(wide) < len(group.members):
            sums.add_gram("R", x)
        if wide:
            sums.add("R_diagonal", *sums_of_squares(x, 0))
        for member in wide:
            sums.add_gram(f"{member.name}.M", weighted(self._y(member), weights))
