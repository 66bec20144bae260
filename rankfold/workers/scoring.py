"""The loss of a worker's windows, from their last hidden state."""

from torch.nn.functional import cross_entropy

from rankfold.models.checkpoint import Tensors
from rankfold.workers.worker import Worker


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
