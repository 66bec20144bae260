"""Scores from the last hidden state of a worker's shard. Logits are formed in slices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rankfold.models.blueprint import Blueprint
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.streaming import StreamedModel
from rankfold.workers import sweep
from rankfold.workers.sums import Sums
from rankfold.workers.worker import Batch, Worker, is_finite

Tokens = tuple[int, ...]
# A continuation's log-probability, and whether greedy decoding would write it.
Likelihood = tuple[float, bool]
OWN, REFERENCE = Worker.stream, "reference"


def take_inputs(worker: Worker, inputs: list[Tokens]) -> None:
    """Replaces the shard by sequences of falling length. No token attends to the padding on its right."""
    for batch in worker.batches:
        worker.cache.drop(worker.hidden_key(0, batch.sequences))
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
        hidden = worker.cache.pop(worker.hidden_key(depth, batch.sequences))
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


def _turn_to(worker: Worker, side: str) -> None:
    worker.stream, worker.model = side, worker.kept.get("models", {}).get(side, worker.model)


def add_reference(worker: Worker, blueprint: Blueprint, dtype: torch.dtype) -> None:
    """A second model over the same shard. It has the next turn."""
    worker.kept["models"] = {OWN: worker.model, REFERENCE: StreamedModel(blueprint, worker.device, dtype)}
    _turn_to(worker, REFERENCE)


def add_twin(worker: Worker) -> None:
    """A reference that differs in its layers' weights alone."""
    for batch in worker.batches:
        worker.cache.put((REFERENCE, 0, batch.sequences), worker.cache.get((OWN, 0, batch.sequences)))


def forward(worker: Worker, side: str, index: int, weights: Weights, note_drift: bool) -> None:
    _turn_to(worker, side)
    sweep.forward(worker, index, weights, False)
    for batch in worker.batches if note_drift else ():
        own, other = (worker.cache.get((s, index + 1, batch.sequences)).float() for s in (OWN, REFERENCE))
        # Token by token, or a few tokens' huge activations would be all that is measured.
        shares = (own - other).norm(dim=-1) / other.norm(dim=-1).clamp_min(1e-30)
        worker.kept.setdefault(("drift", batch.sequences), []).append(shares.sum(1))


def load_head(worker: Worker, side: str, head: Tensors) -> None:
    _turn_to(worker, side)
    worker.model.load_outer(head)


def _sequence_sums(worker: Worker, batch: Batch, tokens: Tensor, finals: dict[str, Tensor]) -> Sums:
    sums, question = Sums(), batch.extent and batch.extent.question
    for start in range(batch.start, len(tokens) - 1, worker.limits.logit_rows):
        stop = min(start + worker.limits.logit_rows, len(tokens) - 1)
        labels, logs = tokens[start + 1 : stop + 1], []
        for side, hidden in finals.items():
            _turn_to(worker, side)
            logs.append(worker.model.logits(hidden[start:stop]).log_softmax(-1))
            sums.add_count(f"{side} loss", -logs[-1].gather(1, labels[:, None]))
            if question and start < question.position <= stop:
                letters = tokens.new_tensor(question.letters)
                chosen = letters[logs[-1][question.position - 1 - start, letters].argmax()]
                sums.add_count(f"{side} right", chosen == tokens[question.position])
        if len(logs) == 2:
            log_q, log_p = logs
            sums.add_count("agreed", log_q.argmax(-1) == log_p.argmax(-1))
            gap = log_q.neg_().add_(log_p)
            sums.add_count("kl", gap.mul_(log_p.exp_()).sum(-1))
    return sums


def sequence_sums(worker: Worker, depths: dict[str, int]) -> list[dict[str, Any]]:
    """For each sequence of the shard: its counts, each side's loss and right answers, and with a reference
    KL(reference ‖ model), equal first choices and the drift after each layer. The heads must be loaded."""
    rows = []
    for batch in worker.batches:
        finals = {side: worker.cache.pop((side, depth, batch.sequences)) for side, depth in depths.items()}
        drifts = [layer.tolist() for layer in worker.kept.get(("drift", batch.sequences), [])]
        for row, tokens in enumerate(batch.tokens):
            sums = _sequence_sums(worker, batch, tokens, {side: finals[side][row] for side in finals})
            counts = {
                "tokens": len(tokens),
                "predicted": len(tokens) - 1 - batch.start,
                "asked": bool(batch.extent and batch.extent.question),
                "drift": [layer[row] for layer in drifts],
            }
            zeros = dict.fromkeys(
                ["kl", "agreed", *(f"{s} {n}" for s in depths for n in ("loss", "right"))], 0
            )
            rows.append(counts | zeros | {name: float(total) for name, total in sums.items()})
    _turn_to(worker, OWN)
    worker.model.load_outer({})
    return rows
