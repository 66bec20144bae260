"""The forward and backward sweeps over a worker's shard, one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.methods import probes
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.workers.worker import Batch, Worker, is_finite

Stream = Literal["label", "probe"]


class Observer(Protocol):
    """Sums something over the tokens that pass through a layer."""

    def watched(self) -> Sequence[Tensor]:
        """The tensors of the current batch whose gradients are wanted."""

    def add_gradients(self, stream: Stream, gradients: Sequence[Tensor]) -> None: ...

    def finish_batch(self, batch: Batch) -> None: ...

    def sums(self) -> dict[str, Tensors]: ...


# Takes the layer as it computes, and its weights as they are stored.
Observe = Callable[[Worker, nn.Module, Weights], Observer]


def gradient_streams(recipe: Recipe, vocabulary: int) -> list[Stream]:
    """The gradients that the backward sweep carries side by side."""
    label = recipe.allocation == "first-order" or recipe.output_metric == "label"
    count = min(recipe.top_k, vocabulary) if recipe.probes == "exact" else recipe.probes
    streams: list[Stream] = ["label"] if label else []
    streams += ["probe"] * (count if recipe.output_metric in ("top-k", "kl") else 0)
    return streams


def forward(
    worker: Worker, index: int, weights: Weights, keep_input: bool, observe: Observe | None = None
) -> None:
    layer = worker.layer(index, weights)
    observer = observe(worker, layer, weights) if observe else None
    fetch = worker.cache.get if keep_input else worker.cache.pop
    checks = []
    for batch in worker.batches:
        output = worker.model.run(index, layer, fetch(worker.hidden_key(index, batch.sequences)))
        checks.append(is_finite(output))
        worker.cache.put(worker.hidden_key(index + 1, batch.sequences), output)
        if observer:
            observer.finish_batch(batch)
    worker.require_finite(checks, f"the output of layer {index}")
    worker.kept |= observer.sums() if observer else {}


def _random_bits(seed: int, sequence: int, shape: tuple[int, int, int]) -> Tensor:
    """Seeded by sequence, so that neither the worker nor the batch matters."""
    words = np.random.default_rng([seed, sequence]).bit_generator.random_raw(-(-np.prod(shape) // 8))
    return torch.from_numpy(words.view(np.uint8)[: np.prod(shape)].reshape(shape))


def _logit_gradients(
    logits: Tensor, labels: Tensor, bits: Tensor | None, streams: list[Stream], recipe: Recipe
) -> Iterator[Tensor]:
    if "label" in streams:
        yield probes.label_gradient(logits, labels)
    if "probe" in streams and recipe.output_metric == "top-k":
        yield from probes.top_k_probes(logits, min(recipe.top_k, logits.shape[1]), bits)
    elif bits is not None:
        yield from probes.full_probes(logits, bits)


def start_gradients(
    worker: Worker, depth: int, head: Tensors, streams: list[Stream], recipe: Recipe, seed: int
) -> None:
    """Turns the last hidden state into each stream's gradient at it. Logits are formed in slices."""
    worker.model.load_outer(head)
    random_probes = 0 if recipe.probes == "exact" else streams.count("probe")
    for batch in worker.batches:
        hidden = worker.cache.pop(worker.hidden_key(depth, batch.sequences))
        gradients = hidden.new_zeros(len(streams), *hidden.shape)
        for row, sequence in enumerate(batch.sequences):
            shape = (random_probes, hidden.shape[1], -(-worker.model.vocabulary // 8))
            bits = _random_bits(seed, sequence, shape).to(worker.device) if random_probes else None
            for start in range(batch.start, hidden.shape[1], worker.limits.logit_rows):
                rows = slice(start, start + worker.limits.logit_rows)
                with torch.enable_grad():
                    final = hidden[row, rows].detach().requires_grad_()
                    logits = worker.model.logits(final)
                labels, row_bits = batch.tokens[row, 1:][rows], None if bits is None else bits[:, rows]
                for stream, seed_gradient in enumerate(
                    _logit_gradients(logits.detach(), labels, row_bits, streams, recipe)
                ):
                    (gradients[stream, row, rows],) = torch.autograd.grad(
                        logits, final, seed_gradient, retain_graph=True
                    )
        for stream, gradient in enumerate(gradients):
            worker.cache.put(("gradient", stream, batch.sequences), gradient.clone())
    worker.model.load_outer({})


def backward(
    worker: Worker, index: int, weights: Weights, streams: list[Stream], observe: Observe | None
) -> None:
    """Recomputes the layer from its kept input, and moves every stream's gradient to that input."""
    layer = worker.layer(index, weights)
    observer = observe(worker, layer, weights) if observe else None
    checks = []
    for batch in worker.batches:
        with torch.enable_grad():
            hidden = worker.cache.pop(worker.hidden_key(index, batch.sequences)).requires_grad_()
            output = worker.model.run(index, layer, hidden)
        wanted = [hidden, *(observer.watched() if observer else ())]
        for position, stream in enumerate(streams):
            key = ("gradient", position, batch.sequences)
            more = position + 1 < len(streams)
            gradient, *observed = torch.autograd.grad(
                output, wanted, worker.cache.pop(key), retain_graph=more
            )
            checks.append(is_finite(gradient))
            worker.cache.put(key, gradient)
            if observer:
                observer.add_gradients(stream, observed)
            del observed
        if observer:
            observer.finish_batch(batch)
        del output, wanted
    worker.require_finite(checks, f"the gradient at layer {index}")
    worker.kept |= observer.sums() if observer else {}
