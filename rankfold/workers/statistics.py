"""The narrow-side statistics of a group of projections: how they are summed, and how they are read.

| Name           | Tall matrix            | Wide matrix |
|----------------|------------------------|-------------|
| `R`            | Σ w xxᵀ, for the group |             |
| `R_diagonal`   |                        | Σ w x²      |
| `*.C`          |                        | Σ ggᵀ       |
| `*.C_diagonal` | Σ g²                   | Σ g²        |
| `*.M`          | Σ (Wᵀg)(Wᵀg)ᵀ          | Σ w yyᵀ     |
| `*.G`          | Σ (Wᵀg_label) xᵀ       | Σ y g_labelᵀ |
"""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.methods.products import symmetric_product, unpack_gram
from rankfold.methods.whitening import Damping, Metric, far_moment
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.structure import Group, Projection
from rankfold.workers.sums import Sums, weighted
from rankfold.workers.sweep import Stream
from rankfold.workers.worker import Batch, Worker


def has_gap(projection: Projection, recipe: Recipe) -> bool:
    return projection.residual and recipe.residual_gap


def is_wide(projection: Projection, recipe: Recipe) -> bool:
    """A target with the residual gap leaves W's column space, so it needs the full C whatever its shape."""
    return projection.m < projection.n or has_gap(projection, recipe)


def input_damping(recipe: Recipe) -> Damping:
    return Damping(recipe.input_damping, recipe.damping == "channel")


def output_damping(recipe: Recipe) -> Damping:
    return Damping(recipe.output_damping, recipe.damping == "channel")


class StatisticsObserver:
    def __init__(
        self, groups: Sequence[Group], recipe: Recipe, worker: Worker, layer: nn.Module, stored: Weights
    ) -> None:
        self.groups, self.recipe, self.shape = groups, recipe, worker.shape
        self.totals = {group.name: Sums() for group in groups}
        self.members = [(group, member) for group in groups for member in group.members]
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}
        self.biases: dict[str, Tensor | None] = {}
        self.squared_gradients = Sums()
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

    def add_gradients(self, stream: Stream, gradients: Sequence[Tensor]) -> None:
        curvature = stream == "probe" or self.recipe.output_metric == "label"
        flat = [gradient.flatten(0, -2) for gradient in gradients]
        for (group, member), g, pulled_back in zip(self.members, flat[::2], flat[1::2], strict=True):
            sums, wide = self.totals[group.name], is_wide(member, self.recipe)
            if curvature:
                squares = g.float().square()
                sums.add(f"{member.name}.C_diagonal", squares.sum(0))
                self.squared_gradients.add(group.name, squares.sum(1))
                sums.add_gram(f"{member.name}.{'C' if wide else 'M'}", g if wide else pulled_back)
            if stream == "label" and self.recipe.allocation == "first-order":
                pair = (self._y(member), g) if wide else (pulled_back, self._x(member))
                sums.add_outer(f"{member.name}.G", *pair)

    def finish_batch(self, batch: Batch) -> None:
        for group in self.groups:
            sums, x = self.totals[group.name], self._x(group.members[0])
            ones, weights = x.new_ones(len(x), dtype=torch.float32), None
            if self.recipe.token_weights:
                weights = self.squared_gradients[group.name].sqrt()
                if "token_weights" not in sums:
                    sums["token_weights"] = weights.new_zeros(self.shape)
                batch.part_of(sums["token_weights"]).copy_(weights.view_as(batch.tokens))
            sums.add_count("tokens", ones)
            sums.add_count("weight", ones if weights is None else weights)
            if self.recipe.input_metric:
                self._add_input_moments(group, weighted(x, weights), weights)
        self.inputs, self.outputs, self.squared_gradients = {}, {}, Sums()

    def _add_input_moments(self, group: Group, x: Tensor, weights: Tensor | None) -> None:
        sums = self.totals[group.name]
        wide = [member for member in group.members if is_wide(member, self.recipe)]
        if len(wide) < len(group.members):
            sums.add_gram("R", x)
        if wide:
            sums.add("R_diagonal", x.float().square().sum(0))
        for member in wide:
            sums.add_gram(f"{member.name}.M", weighted(self._y(member), weights))

    def sums(self) -> dict[str, Tensors]:
        return {name: dict(sums) for name, sums in self.totals.items()}


class Statistics:
    """A group's stored sums as damped float64 metrics. Each is read only when it is asked for."""

    def __init__(self, worker: Worker, key: str, recipe: Recipe) -> None:
        self.worker, self.key, self.recipe = worker, key, recipe
        self._shared: Metric | None = None  # R's, which serves every tall matrix of the group

    def read(self, name: str) -> Tensor:
        return self.worker.store.read(self.key, name.__eq__).tensors[name].to(self.worker.device)

    @cached_property
    def _tokens(self) -> float:
        return float(self.read("tokens"))

    @cached_property
    def _input_count(self) -> float:
        # No token has weight where nothing downstream depends on the group.
        return float(self.read("weight")) or 1.0

    @property
    def _output_count(self) -> float:
        random = self.recipe.output_metric != "label" and self.recipe.probes != "exact"
        return self._tokens * (int(self.recipe.probes) if random else 1)

    def output_gram(self, member: Projection) -> Tensor:
        return unpack_gram(self.read(f"{member.name}.C"), member.m).div_(self._output_count)

    def output_diagonal(self, member: Projection) -> Tensor:
        return self.read(f"{member.name}.C_diagonal").double() / self._output_count

    def damped_output_diagonal(self, member: Projection) -> Tensor:
        diagonal = self.output_diagonal(member)
        return diagonal + output_damping(self.recipe).ridge(diagonal)

    def near(self, member: Projection) -> Metric:
        """The narrow side's own metric: C for a wide matrix, R for a tall one."""
        if not is_wide(member, self.recipe):
            return self._input_metric(member.n)
        if self.recipe.output_metric == "none":
            return Metric()
        return Metric.of(partial(self.output_gram, member), output_damping(self.recipe))

    def _input_metric(self, width: int) -> Metric:
        def gram() -> Tensor:
            return unpack_gram(self.read("R"), width).div_(self._input_count)

        if self._shared is None:
            self._shared = (
                Metric.of(gram, input_damping(self.recipe)) if self.recipe.input_metric else Metric()
            )
        return self._shared

    def far(self, member: Projection, W: Tensor) -> Tensor:
        """The other side's metric, seen through W: W R Wᵀ for a wide matrix, WᵀCW for a tall one."""
        wide = is_wide(member, self.recipe)
        A = W.T if wide else W
        if not (self.recipe.input_metric if wide else self.recipe.output_metric != "none"):
            return symmetric_product(A, A)
        if wide:
            count = self._input_count
            ridge = input_damping(self.recipe).ridge(self.read("R_diagonal").double() / count)
        else:
            count, ridge = self._output_count, output_damping(self.recipe).ridge(self.output_diagonal(member))
        return far_moment(A, unpack_gram(self.read(f"{member.name}.M"), A.shape[1]).div_(count), ridge)

    def cross(self, member: Projection) -> Tensor:
        return self.read(f"{member.name}.G").double() / self._tokens
