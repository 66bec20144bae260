"""Scores from the last hidden state of a worker's shard. Logits are formed in slices."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rankfold.models.streaming import StreamedModel
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.stages import sweep
from rankfold.workers.worker import OWN, REFERENCE, Batch, Worker

Tokens = tuple[int, ...]
# A continuation's log-probability, and whether greedy decoding would write it.
Likelihood = tuple[float, bool]


def take_inputs(worker: Worker, inputs: list[Tokens]) -> None:
    """Replaces the shard by sequences of falling length. No token attends to the padding on its right."""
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


def continuation_scores(worker: Worker, depth: int, endings: list[Endings]) -> list[Likelihood]:
    worker.model.load_outer(worker.reader.take())
    scores: list[Likelihood] = []
    step = worker.limits.logit_rows
    for batch in worker.batches:
        hidden = worker.cache.pop(batch.key(depth))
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
        require_all([is_finite(loss)], "the loss")
        sizes = [len(tokens) for ending in mine for tokens in ending.continuations]
        scores += [
            (-float(part.sum()), bool(greedy.all()))
            for part, greedy in zip(loss.split(sizes), hit.split(sizes), strict=True)
        ]
    worker.model.load_outer({})
    return scores


def copy_inputs(worker: Worker) -> None:
    """For a reference that differs in its layers' weights alone, and so shares the embedding."""
    for batch in worker.batches:
        worker.cache.put(batch.key(0, REFERENCE), worker.cache.get(batch.key(0)))


def score_layer(worker: Worker, index: int, side: str, model: str, drift: bool) -> list[float]:
    """With `drift`, returns each sequence's sum of ‖own − reference‖ / ‖reference‖ after the layer."""
    sweep.forward(worker, index, worker.layer(index, worker.reader.take(), model), side=side, model=model)
    sums = []
    for batch in worker.batches if drift else ():
        own, other = (worker.cache.get(batch.key(index + 1, name)).float() for name in (OWN, REFERENCE))
        # Token by token, or a few tokens' huge activations would be all that is measured.
        sums.append(((own - other).norm(dim=-1) / other.norm(dim=-1).clamp_min(1e-30)).sum(1))
    return torch.cat(sums).tolist() if sums else []


def load_head(worker: Worker, model: str) -> None:
    worker.models[model].load_outer(worker.reader.take())


def _sequence_sums(
    worker: Worker, batch: Batch, tokens: Tensor, finals: dict[str, tuple[StreamedModel, Tensor]]
) -> dict[str, float]:
    terms: defaultdict[str, list[Tensor]] = defaultdict(list)
    question = batch.extent and batch.extent.question
    for start in range(batch.start, len(tokens) - 1, worker.limits.logit_rows):
        stop = min(start + worker.limits.logit_rows, len(tokens) - 1)
        labels, logs = tokens[start + 1 : stop + 1], []
        for side, (model, hidden) in finals.items():
            logs.append(model.logits(hidden[start:stop]).log_softmax(-1))
            terms[f"{side} loss"].append(-logs[-1].gather(1, labels[:, None])[:, 0])
            if question and start < question.position <= stop:
                letters = tokens.new_tensor(question.letters)
                chosen = letters[logs[-1][question.position - 1 - start, letters].argmax()]
                terms[f"{side} right"].append((chosen == tokens[question.position])[None])
        if len(logs) == 2:
            log_q, log_p = logs
            terms["agreed"].append(log_q.argmax(-1) == log_p.argmax(-1))
            gap = log_q.neg_().add_(log_p)
            terms["kl"].append(gap.mul_(log_p.exp_()).sum(-1))
    return {name: float(torch.cat(parts).sum(dtype=torch.float64)) for name, parts in terms.items()}


def sequence_sums(worker: Worker, sides: dict[str, tuple[str, int]]) -> list[dict[str, Any]]:
    """For each sequence of the shard: its counts, each side's loss and right answers, and with a reference
    KL(reference ‖ model) and equal first choices. `sides` gives each one's model, with its head loaded, and
    depth."""
    rows = []
    zeros = dict.fromkeys(["kl", "agreed", *(f"{s} {name}" for s in sides for name in ("loss", "right"))], 0)
    for batch in worker.batches:
        hidden = {side: worker.cache.pop(batch.key(depth, side)) for side, (_, depth) in sides.items()}
        for row, tokens in enumerate(batch.tokens):
            finals = {side: (worker.models[model], hidden[side][row]) for side, (model, _) in sides.items()}
            counts = {
                "tokens": len(tokens),
                "predicted": len(tokens) - 1 - batch.start,
                "asked": bool(batch.extent and batch.extent.question),
            }
            rows.append(counts | zeros | _sequence_sums(worker, batch, tokens, finals))
    for model, _ in sides.values():
        worker.models[model].load_outer({})
    return rows
