"""The statistics of banks. They are those of `workers/statistics.py`, stored as means, a slice at a time.

C is a mean over all tokens, so an expert's costs are in proportion to how often it is chosen.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rankfold.methods.products import linear, sums_of_squares
from rankfold.models.runtime.rankfold_experts import Experts
from rankfold.models.structure import Group, Mixture
from rankfold.workers.experts.routed import Routed, divide, read_routing
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.statistics import (
    GradientKind,
    add_gradient_sums,
    add_input_sums,
    gradient_sums,
    is_curvature,
    is_wide,
    routing_shapes,
    statistics_shapes,
)
from rankfold.workers.sums import Sums, stacked
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


class BankObserver:
    """Keeps the experts' input, and the gradients at their output, while a sweep passes the layer."""

    def __init__(
        self, worker: Worker, task: LayerTask, mixture: Mixture, groups: list[Group], layer: nn.Module
    ) -> None:
        self._worker, self._task, self._mixture, self._groups = worker, task, mixture, groups
        module = layer.get_submodule(mixture.name)
        self._experts, self._tensors = Experts.of(module), layer.state_dict()
        self._routed = Routed(worker, task, mixture)
        self._routing = Sums(routing_shapes(mixture.experts, task.recipe, worker.shape), worker.device)
        self._kinds: list[GradientKind] = []
        self._gradients: list[tuple[GradientKind, Tensor]] = []
        self._seen: tuple[Tensor, ...] = ()
        self._hook = module.register_forward_hook(self._note, with_kwargs=True)

    def _note(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        self._seen = *read_routing(self._mixture, args, kwargs), output
        return output.clone()  # its block may write to it

    def watched(self) -> Sequence[Tensor]:
        return self._seen[2:]

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None:
        # Where each expert has its own copy of the tokens, all copies have the same gradient.
        self._gradients.append((kind, gradients[0].flatten(0, -2)[: len(self._seen[0])].clone()))

    def finish_batch(self, batch: Batch) -> None:
        (x, shares, _), recipe, weights = self._seen, self._task.recipe, None
        self._routed.keep("x", batch, x)
        for place, (_, g) in enumerate(self._gradients):
            self._routed.keep(f"g{place}", batch, g)
        if recipe.token_weights:
            squares = [sums_of_squares(g, 1)[0] for kind, g in self._gradients if is_curvature(kind, recipe)]
            weights = torch.stack(squares).sum(0).sqrt()
            batch.part_of(self._routing["token_weights"]).copy_(weights.view_as(batch.tokens))
        self._routed.route(batch, shares, weights)
        self._kinds, self._gradients, self._seen = [kind for kind, _ in self._gradients], [], ()

    def _add(self, sums: dict[Group, Sums], expert: int, pairs: dict[str, Tensor]) -> None:
        """One expert's forward and backward pass, with only the products that its sums need."""
        recipe, first, last = self._task.recipe, self._mixture.first, self._mixture.last
        W, bias = (
            {own: own.weight(self._tensors)[expert] for own in (first, last)},
            self._tensors.get(first.bias),
        )
        x = {first: self._routed.at_input(pairs, "x")}
        y = {first: linear(x[first], W[first])}
        with torch.enable_grad():
            biased = (y[first].detach() if bias is None else y[first] + bias[expert]).requires_grad_()
            hidden = self._experts.activate(biased)
        x[last] = hidden.detach()
        if is_wide(last, recipe):
            y[last] = linear(x[last], W[last])
        for place, kind in enumerate(self._kinds):
            g = {last: self._routed.at_output(pairs, f"g{place}")}
            pulled_back = {last: linear(g[last], W[last].T)}
            (g[first],) = torch.autograd.grad(hidden, biased, pulled_back[last], retain_graph=True)
            if not is_wide(first, recipe):
                pulled_back[first] = linear(g[first], W[first].T)
            for group, own in sums.items():
                (member,) = group.members
                narrow = (
                    (g[member], y[member]) if is_wide(member, recipe) else (pulled_back[member], x[member])
                )
                add_gradient_sums(own, member, recipe, kind, g[member], *narrow)
        for group, own in sums.items():
            add_input_sums(own, group, recipe, x[group.members[0]], y.__getitem__, pairs["weights"])

    def _measure(self, experts: slice) -> list[Sums]:
        shapes = {group: statistics_shapes(group, self._task.recipe, ()) for group in self._groups}
        sums = {group: Sums(stacked(own, experts), self._worker.device) for group, own in shapes.items()}
        for expert, pairs in self._routed.by_expert(experts):
            self._add({group: own.of(expert - experts.start) for group, own in sums.items()}, expert, pairs)
        return list(sums.values())

    def routing_sums(self) -> dict[str, Sums]:
        """What each bank stores besides its slices, by name. Call it before `publish`."""
        self._routing["routed"].copy_(self._routed.counts)
        return {group.name: self._routing.clone() for group in self._groups}

    def publish(self) -> None:
        """Once the sweep has passed."""
        worker, task = self._worker, self._task
        self._hook.remove()  # its circle of references would keep the layer until the next garbage collection
        for experts, all_sums in filter(None, self._routed.reduced(self._measure)):
            chosen, artifacts = self._routed.counts[experts, None].clamp_min(1), {}
            for group, sums in zip(self._groups, all_sums, strict=True):
                of_gradients = sums.keys() & gradient_sums(group.members[0], task.recipe)
                divide(sums, of_gradients, sums["tokens"] * task.tokens / chosen)
                divide(sums, sums.keys() - of_gradients, sums["weight"])
                sums["tokens"].fill_(1)
                artifacts[task.part(group, experts).statistics_keys[group.name]] = sums
            require_all((is_finite(sums.flat) for sums in all_sums), f"a statistic of layer {task.index}")
            worker.publish(artifacts)
            del all_sums, sums, artifacts  # or they would stay through the next round
