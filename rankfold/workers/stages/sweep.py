"""The forward and backward sweeps over a worker's shard, one layer at a time."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import zip_longest
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.methods import probes
from rankfold.models.checkpoint import Weights
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.kept_products import offering, reusing
from rankfold.workers.publishing import read_fitted
from rankfold.workers.statistics import GradientKind
from rankfold.workers.worker import OWN, Batch, Worker


class Observer(Protocol):
    """Sums something over the tokens that pass through a layer."""

    def watched(self) -> Sequence[Tensor]:
        """The tensors of the current batch whose gradients are wanted."""

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None: ...

    def finish_batch(self, batch: Batch) -> None: ...


class Observers:
    """Several as one."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def watched(self) -> Sequence[Tensor]:
        return [tensor for observer in self._observers for tensor in observer.watched()]

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None:
        remaining = iter(gradients)
        for observer in self._observers:
            observer.add_gradients(kind, [next(remaining) for _ in observer.watched()])

    def finish_batch(self, batch: Batch) -> None:
        for observer in self._observers:
            observer.finish_batch(batch)


def gradient_kinds(recipe: Recipe, vocabulary: int) -> list[GradientKind]:
    """The gradients that the backward sweep carries side by side."""
    label = recipe.allocation == "first-order" or recipe.output_metric == "label"
    count = min(recipe.top_k, vocabulary) if recipe.probes == "exact" else recipe.probes
    kinds: list[GradientKind] = ["label"] if label else []
    kinds += ["probe"] * (count if recipe.output_metric in ("top-k", "kl") else 0)
    return kinds


def take_weights(worker: Worker, index: int, fitted_key: str | None) -> Weights:
    """The source's next layer, with a stored fit in place of what that replaces."""
    source = worker.reader.take()
    return source | read_fitted(worker, index, fitted_key).weights if fitted_key else source


def _with_inputs_ahead(worker: Worker, index: int, side: str = OWN) -> Iterator[Batch]:
    """The batches. While one is computed, the next one's input to the layer is on its way to the device."""
    for batch, following in zip_longest(worker.batches, worker.batches[1:]):
        worker.cache.prefetch(batch.key(index, side))
        if following:
            worker.cache.prefetch(following.key(index, side))
        yield batch


def forward(
    worker: Worker,
    index: int,
    layer: nn.Module,
    keep_input: bool = False,
    observer: Observer | None = None,
    side: str = OWN,
    model: str = OWN,
) -> None:
    """Moves the shard's hidden states through a layer."""
    checks = []
    for batch in _with_inputs_ahead(worker, index, side):
        key = batch.key(index, side)
        hidden = worker.cache.get(key) if keep_input else worker.cache.pop(key)
        with offering(worker.cache, key, layer, hidden.shape[-1]) if keep_input else nullcontext():
            output = worker.models[model].run(index, layer, hidden)
        if keep_input:
            worker.cache.park(key)
        checks.append(is_finite(output))
        worker.cache.put(batch.key(index + 1, side), output)
        if observer:
            observer.finish_batch(batch)
    require_all(checks, f"the output of layer {index}")


def forward_layer(worker: Worker, index: int, keep_input: bool, fitted_key: str | None = None) -> None:
    forward(worker, index, worker.layer(index, take_weights(worker, index, fitted_key)), keep_input)


def _random_bits(seed: int, sequence: int, shape: tuple[int, int, int]) -> Tensor:
    """Seeded by sequence, so that neither the worker nor the batch matters."""
    words = np.random.default_rng([seed, sequence]).bit_generator.random_raw(-(-np.prod(shape) // 8))
    return torch.from_numpy(words.view(np.uint8)[: np.prod(shape)].reshape(shape))


def _logit_gradients(
    logits: Tensor, labels: Tensor, bits: Tensor | None, kinds: list[GradientKind], recipe: Recipe
) -> Iterator[Tensor]:
    if "label" in kinds:
        yield probes.label_gradient(logits, labels)
    if "probe" in kinds and recipe.output_metric == "top-k":
        yield from probes.top_k_probes(logits, min(recipe.top_k, logits.shape[1]), bits)
    elif bits is not None:
        yield from probes.full_probes(logits, bits)


def start_gradients(
    worker: Worker,
    depth: int,
    kinds: list[GradientKind],
    recipe: Recipe,
    seed: int,
    observer: Observer | None = None,
) -> None:
    """Turns the last hidden state into each kind's gradient at it. Logits are formed in slices."""
    worker.model.load_outer(worker.reader.take().tensors)
    random_probes = 0 if recipe.probes == "exact" else kinds.count("probe")
    for batch in worker.batches:
        hidden = worker.cache.pop(batch.key(depth))
        gradients = hidden.new_zeros(len(kinds), *hidden.shape)
        for row, sequence in enumerate(batch.sequences):
            shape = (random_probes, hidden.shape[1], -(-worker.model.vocabulary // 8))
            bits = _random_bits(seed, sequence, shape).to(worker.device) if random_probes else None
            for start in range(batch.start, hidden.shape[1], worker.limits.logit_rows):
                rows = slice(start, start + worker.limits.logit_rows)
                with torch.enable_grad():
                    final = hidden[row, rows].detach().requires_grad_()
                    logits = worker.model.logits(final)
                labels, row_bits = batch.tokens[row, 1:][rows], None if bits is None else bits[:, rows]
                for kind, seed_gradient in enumerate(
                    _logit_gradients(logits.detach(), labels, row_bits, kinds, recipe)
                ):
                    wanted = [final, *(observer.watched() if observer else ())]
                    gradients[kind, row, rows], *observed = torch.autograd.grad(
                        logits, wanted, seed_gradient, retain_graph=True
                    )
                    if observer:
                        observer.add_gradients(kinds[kind], observed)
                    del wanted, observed
        if observer:
            observer.finish_batch(batch)
        for kind, gradient in enumerate(gradients):
            worker.cache.put(("gradient", kind, batch.sequences), gradient.clone())
    worker.model.load_outer({})


def backward(
    worker: Worker, index: int, layer: nn.Module, kinds: list[GradientKind], observer: Observer | None = None
) -> None:
    """Recomputes the layer from its kept input, and moves every gradient to that input."""
    checks = []
    for batch in _with_inputs_ahead(worker, index):
        hidden = worker.cache.pop(batch.key(index)).requires_grad_()
        with torch.enable_grad(), reusing(worker.cache, batch.key(index), layer, hidden.shape[-1]):
            output = worker.model.run(index, layer, hidden)
        wanted = [hidden, *(observer.watched() if observer else ())]
        for position, kind in enumerate(kinds):
            key = ("gradient", position, batch.sequences)
            more = position + 1 < len(kinds)
            gradient, *observed = torch.autograd.grad(
                output, wanted, worker.cache.pop(key), retain_graph=more
            )
            checks.append(is_finite(gradient))
            worker.cache.put(key, gradient)
            if observer:
                observer.add_gradients(kind, observed)
            del observed
        if observer:
            observer.finish_batch(batch)
        del output, wanted
    require_all(checks, f"the gradient at layer {index}")


def backward_layer(worker: Worker, index: int, kinds: list[GradientKind], fitted_key: str | None) -> None:
    backward(worker, index, worker.layer(index, take_weights(worker, index, fitted_key)), kinds)
