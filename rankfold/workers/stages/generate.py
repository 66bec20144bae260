"""A worker's part in writing one token: the embedding, some layers, or the choice.

Weights that the worker does not hold are `streamed`: it takes them from its reader, and uses them once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rankfold.models.checkpoint import Weights
from rankfold.models.decoding import Decoding, Feed
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.worker import Worker

# Not cuDNN's, which builds a plan for each new shape: the keys grow with every token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def _to_keep(weights: Weights) -> Weights:
    # Forms repack their tensors, and a view that remained would keep all the stored ones in memory.
    tensors = {name: t.clone() if weights.forms else t for name, t in weights.tensors.items()}
    return Weights(tensors, weights.forms)


def hold_layer(worker: Worker, index: int) -> None:
    worker.resident[index] = worker.layer(index, _to_keep(worker.reader.take()))


def hold_outer(worker: Worker) -> None:
    worker.model.load_outer(_to_keep(worker.reader.take()))


@contextmanager
def _outer(worker: Worker, streamed: bool) -> Iterator[None]:
    if streamed:
        worker.model.load_outer(worker.reader.take())
    yield
    if streamed:
        worker.model.load_outer({})


def _decoding(worker: Worker, batch: int, feed: Feed) -> Decoding:
    if batch not in worker.decodings:
        worker.decodings[batch] = Decoding(worker.model, feed)
    return worker.decodings[batch]


def embed(worker: Worker, batch: int, feed: Feed, streamed: bool) -> Tensor:
    with _outer(worker, streamed):
        return _decoding(worker, batch, feed).embed(feed)


def run(worker: Worker, batch: int, feed: Feed, hidden: Tensor, span: range) -> Tensor:
    layers = {
        index: worker.resident[index]
        if index in worker.resident
        else worker.model.layer(index, worker.reader.take())
        for index in span
    }
    with sdpa_kernel(_ATTENTION):
        output = _decoding(worker, batch, feed).run(feed, layers, hidden.to(worker.device))
    return output[:, -1].clone() if span.stop == len(worker.model.templates) else output


def choose(worker: Worker, hidden: Tensor, streamed: bool, sampling: Sampling, draws: Tensor) -> list[int]:
    tokens, step = [], worker.limits.logit_rows
    with _outer(worker, streamed):
        for rows, row_draws in zip(hidden.split(step), draws.split(step), strict=True):
            logits = worker.model.logits(rows.to(worker.device))
            require_all([is_finite(logits)], "the model's output")
            tokens += pick(logits, sampling, row_draws.to(worker.device)).tolist()
    return tokens


def forget(worker: Worker, batch: int) -> None:
    worker.decodings.pop(batch, None)
