"""A worker's part in writing one token: the embedding, some layers, or the choice.

A step that is given weights uses them once. Given None, it uses those that the worker holds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.decoding import Decoding, Feed
from rankfold.workers.worker import Worker, is_finite


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0: greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def pick(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """A token for each row, by inverting its distribution at a uniform draw."""
    if not sampling.temperature:
        return logits.argmax(-1)
    # Shifted first, so that a tiny temperature cannot overflow.
    temperature = max(sampling.temperature, torch.finfo(logits.dtype).tiny)
    weights = (logits - logits.amax(-1, keepdim=True)).div_(temperature).softmax(-1)
    if sampling.top_k or sampling.top_p < 1:
        largest = weights.topk(min(sampling.top_k or weights.shape[1], weights.shape[1])).values
        mass = largest.cumsum(-1)
        last = torch.searchsorted(mass, sampling.top_p * mass[:, -1:]).clamp_max(mass.shape[1] - 1)
        weights.masked_fill_(weights < largest.gather(1, last), 0)
    mass = weights.cumsum(-1)
    # Above zero, so that a token without weight is never chosen.
    targets = (draws[:, None] * mass[:, -1:]).clamp_min(torch.finfo(mass.dtype).tiny)
    return torch.searchsorted(mass, targets)[:, 0].clamp_max(mass.shape[1] - 1)


def _owned(worker: Worker, tensors: Tensors) -> Tensors:
    """A tensor that came through Ray would keep its place in the object store for as long as it is held."""
    copies = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        converted = tensor.is_floating_point() and tensor.dtype != worker.model.dtype
        copies[key] = tensor.to(worker.device, copy=not converted)
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def hold_layer(worker: Worker, index: int, weights: Weights) -> None:
    worker.kept["layer", index] = worker.layer(index, Weights(_owned(worker, weights.tensors), weights.forms))


def hold_outer(worker: Worker, tensors: Tensors) -> None:
    worker.model.load_outer(_owned(worker, tensors))


@contextmanager
def _outer(worker: Worker, tensors: Tensors | None) -> Iterator[None]:
    if tensors is not None:
        worker.model.load_outer(tensors)
    yield
    if tensors is not None:
        worker.model.load_outer({})


def _decoding(worker: Worker, batch: int, feed: Feed) -> Decoding:
    if ("decoding", batch) not in worker.kept:
        worker.kept["decoding", batch] = Decoding(worker.model, feed)
    return worker.kept["decoding", batch]


def embed(worker: Worker, batch: int, feed: Feed, stem: Tensors | None) -> Tensor:
    with _outer(worker, stem):
        return _decoding(worker, batch, feed).embed(feed)


def run(
    worker: Worker, batch: int, feed: Feed, hidden: Tensor, span: range, weights: Weights | None
) -> Tensor:
    layers = {
        index: worker.kept["layer", index] if weights is None else worker.model.layer(index, weights)
        for index in span
    }
    output = _decoding(worker, batch, feed).run(feed, layers, hidden.to(worker.device))
    return output[:, -1].clone() if span.stop == len(worker.model.templates) else output


def choose(
    worker: Worker, hidden: Tensor, head: Tensors | None, sampling: Sampling, draws: Tensor
) -> list[int]:
    tokens, step = [], worker.limits.logit_rows
    with _outer(worker, head):
        for rows, row_draws in zip(hidden.split(step), draws.split(step), strict=True):
            logits = worker.model.logits(rows.to(worker.device))
            worker.require_finite([is_finite(logits)], "the model's output")
            tokens += pick(logits, sampling, row_draws.to(worker.device)).tolist()
    return tokens


def forget(worker: Worker, batch: int) -> None:
    worker.kept.pop(("decoding", batch), None)
