"""Scores from the last hidden state of a worker's shard. Logits are formed in slices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rankfold.models.blueprint import Blueprint
from rankfold.models.checkpoint import Tensors
from rankfold.models.streaming import StreamedModel
from rankfold.workers.worker import Batch, Worker, is_finite

Tokens = tuple[int, ...]
# A continuation's log-probability, and whether greedy decoding would write it.
Likelihood = tuple[float, bool]


def window_losses(worker: Worker, depth: int, head: Tensors) -> list[float]:
    """The summed loss of each window of the shard, in order."""
    worker.model.load_outer(head)
    losses, step = [], worker.limits.logit_rows
    for batch in worker.batches:
        for hidden, tokens in zip(
            worker.cache.pop(("hidden", depth, batch.sequences)), batch.tokens, strict=True
        ):
            slices = zip(hidden[:-1].split(step), tokens[1:].split(step), strict=True)
            parts = [
                cross_entropy(worker.model.logits(rows), labels, reduction="sum") for rows, labels in slices
            ]
            losses.append(float(sum(part.double() for part in parts)))
    worker.model.load_outer({})
    return losses


def take_inputs(worker: Worker, inputs: list[Tokens]) -> None:
    """Replaces the shard by sequences of falling length. No token attends to the padding on its right."""
    for batch in worker.batches:
        worker.cache.drop(("hidden", 0, batch.sequences))
    worker.batches, start = [], 0
    while start < len(inputs):
        width = len(inputs[start])
        rows = range(start, min(len(inputs), start + max(1, worker.limits.micro_batch_tokens // width)))
        padded = [inputs[row] + (0,) * (width - len(inputs[row])) for row in rows]
        worker.batches.append(Batch(rows, torch.tensor(padded, device=worker.device)))
        start = rows.stop


@dataclass(frozen=True)
class Endings:
    """The continuations that the last positions of one input predict."""

    length: int  # of the input
    continuations: list[Tokens]


def continuation_scores(
    worker: Worker, depth: int, head: Tensors, endings: list[Endings]
) -> list[Likelihood]:
    worker.model.load_outer(head)
    scores: list[Likelihood] = []
    step = worker.limits.logit_rows
    for batch in worker.batches:
        hidden = worker.cache.pop(("hidden", depth, batch.sequences))
        mine = [endings[sequence] for sequence in batch.sequences]
        wanted = [
            (row, ending.length - len(tokens) + offset, token)
            for row, ending in enumerate(mine)
            for tokens in ending.continuations
            for offset, token in enumerate(tokens)
        ]
        losses, hits = [], []
        for part in torch.tensor(wanted, device=worker.device).split(step):
            rows, positions, labels = part.T
            logits = worker.model.logits(hidden[rows, positions])
            losses.append(cross_entropy(logits, labels, reduction="none"))
            hits.append(logits.argmax(-1) == labels)
        loss, hit = torch.cat(losses).cpu().double(), torch.cat(hits).cpu()
        worker.require_finite([is_finite(loss)], "the loss")
        sizes = [len(tokens) for ending in mine for tokens in ending.continuations]
        scores += [
            (-float(part.sum()), bool(greedy.all()))
            for part, greedy in zip(loss.split(sizes), hit.split(sizes), strict=True)
        ]
    worker.model.load_outer({})
    return scores


def add_reference(worker: Worker, depth: int, blueprint: Blueprint, dtype: torch.dtype) -> None:
    """Sets the last hidden state aside, so that a second model can pass over the same shard."""
    for batch in worker.batches:
        worker.cache.put(("final", batch.sequences), worker.cache.pop(("hidden", depth, batch.sequences)))
    worker.kept["reference"] = StreamedModel(blueprint, worker.device, dtype)


def as_reference(worker: Worker, step: Callable[..., None], *args: Any) -> None:
    own, worker.model = worker.model, worker.kept["reference"]
    try:
        step(worker, *args)
    finally:
        worker.model = own


def load_head(worker: Worker, head: Tensors) -> None:
    worker.model.load_outer(head)


def window_comparisons(worker: Worker, reference_depth: int) -> list[list[float]]:
    """For each window, sums of: the loss, the reference's loss, KL(reference ‖ model), equal first choices.

    Both heads must be loaded.
    """
    reference, step, sums = worker.kept["reference"], worker.limits.logit_rows, []

    def compare(own: Tensor, other: Tensor, labels: Tensor) -> Tensor:
        log_q = worker.model.logits(own).log_softmax(-1)
        log_p = reference.logits(other).log_softmax(-1)
        losses = [-log.gather(1, labels[:, None])[:, 0] for log in (log_q, log_p)]
        agreed = log_q.argmax(-1) == log_p.argmax(-1)
        gap = log_q.neg_().add_(log_p)
        kl = gap.mul_(log_p.exp_()).sum(-1)
        return torch.stack([*losses, kl, agreed]).double().sum(1)

    for batch in worker.batches:
        own = worker.cache.pop(("final", batch.sequences))[:, :-1]
        other = worker.cache.pop(("hidden", reference_depth, batch.sequences))[:, :-1]
        for window in zip(own, other, batch.tokens[:, 1:], strict=True):
            slices = zip(*(tensor.split(step) for tensor in window), strict=True)
            sums.append(torch.stack([compare(*parts) for parts in slices]).sum(0).tolist())
    worker.model.load_outer({})
    return sums
