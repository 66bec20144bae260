"""A worker's tokens at one layer's experts, handed out expert by expert.

One pass over the data leaves the experts' input in the cache. The sums are then taken for a few of the
experts at a time, so they fit however many experts there are, and each product covers many batches.

Every expert also borrows one random sample of all tokens, which pulls its statistics toward the bank's.
An expert that no token chose is fitted on those alone.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, batched
from typing import Any

import torch
from torch import Tensor

from rankfold.methods.metric import TINY
from rankfold.models.runtime.rankfold_experts import routing_of
from rankfold.models.structure import Mixture
from rankfold.workers.sums import Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


@lru_cache(1)
def borrowed_tokens(seed: int, samples: int, length: int, count: int) -> Tensor:
    """A mask, [samples, length], that depends on neither the workers nor the batches."""
    draw = torch.randperm(samples * length, generator=torch.Generator().manual_seed(seed))
    return draw.view(samples, length) < count


def read_routing(mixture: Mixture, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """From a call of the experts: their input, [tokens, width], and routing weights, [experts, tokens]."""
    x, *routing = (tensor.detach() for tensor in routing_of(args, kwargs))
    if routing:
        index, weights = (own.reshape(len(x), -1).T for own in routing)
        shares = x.new_zeros(mixture.experts, len(x), dtype=torch.float32)
        return x, shares.scatter_add_(0, index.long(), weights.float())
    # The copies of a token differ only in scale.
    copies = x.unflatten(0, (mixture.experts, -1))
    norms = torch.linalg.vector_norm(copies, dim=-1, dtype=torch.float32)
    return copies.sum(0), norms / norms.sum(0).clamp_min(TINY)


@dataclass(frozen=True)
class _Pairs:
    """A batch's pairs of an expert and a token, sorted by expert."""

    tokens: Tensor
    values: dict[str, Tensor]
    counts: list[int]


class Routed:
    def __init__(self, worker: Worker, task: LayerTask, mixture: Mixture) -> None:
        self._worker, self._mixture = worker, mixture
        self._pairs: dict[range, _Pairs] = {}
        self._names: dict[str, None] = {}
        self.counts = torch.zeros(mixture.experts, device=worker.device)  # of tokens that chose each expert
        self.borrowed = min(task.tokens, round(task.recipe.borrowed_per_width * mixture.width))
        mask = borrowed_tokens(task.seed, task.samples, worker.shape[1], self.borrowed).to(worker.device)
        self._lent = torch.cat([mask, mask.new_zeros(worker.shape[0] - task.samples, worker.shape[1])])

    def _key(self, name: str, batch: Batch) -> Hashable:
        return self._mixture.name, name, batch.sequences

    def keep(self, name: str, batch: Batch, values: Tensor) -> None:
        """`values` has a row for each token."""
        self._names[name] = None
        self._worker.cache.put(self._key(name, batch), values)

    def route(self, batch: Batch, shares: Tensor, token_weights: Tensor | None) -> None:
        chosen = shares != 0
        self.counts += (chosen if token_weights is None else chosen & (token_weights > 0)).sum(1)
        usual = shares.sum(0) / self._mixture.active * batch.part_of(self._lent).flatten()
        shares = shares.where(chosen, usual)
        experts, tokens = shares.nonzero().unbind(1)
        own = shares[experts, tokens]
        weights = torch.ones_like(own) if self._mixture.scales_input else own.abs()
        values = {
            "shares": own,
            "weights": weights if token_weights is None else weights * token_weights[tokens],
        }
        self._pairs[batch.sequences] = _Pairs(tokens.contiguous(), values, (shares != 0).sum(1).tolist())

    def at_input(self, pairs: dict[str, Tensor], name: str) -> Tensor:
        """What the expert itself reads. A routing weight scales either its input or its output."""
        return _scaled(pairs, name) if self._mixture.scales_input else pairs[name]

    def at_output(self, pairs: dict[str, Tensor], name: str) -> Tensor:
        """The gradient at the expert's own output."""
        return pairs[name] if self._mixture.scales_input else _scaled(pairs, name)

    def by_expert(self, experts: slice) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """An expert, with all that was kept of some of its tokens, their `shares` and their `weights`."""
        worker, held, size = self._worker, list[dict[str, Sequence[Tensor]]](), 0
        for batch in worker.batches:
            pairs = self._pairs[batch.sequences]
            starts = [0, *accumulate(pairs.counts)]
            own = slice(starts[experts.start], starts[experts.stop])
            values = {name: all_pairs[own] for name, all_pairs in pairs.values.items()}
            for name in self._names:
                values[name] = worker.cache.get(self._key(name, batch)).index_select(0, pairs.tokens[own])
            held.append({name: rows.split(pairs.counts[experts]) for name, rows in values.items()})
            size += own.stop - own.start
            # As many pairs as a forward pass holds.
            if size >= worker.limits.micro_batch_tokens * self._mixture.active or batch is worker.batches[-1]:
                for place, expert in enumerate(range(experts.start, experts.stop)):
                    if any(len(one["shares"][place]) for one in held):
                        yield expert, {name: torch.cat([one[name][place] for one in held]) for name in values}
                held, size = [], 0

    def reduced(self, measure: Callable[[slice], list[Sums]]) -> Iterator[tuple[slice, list[Sums]] | None]:
        """In each round, every worker gets all workers' sums for one slice, or None after the last."""
        group, slices = self._worker.group, self._mixture.slices
        group.all_reduce(self.counts)
        for one_round in batched(slices, group.size):
            own = None
            for some in batched(enumerate(one_round), self._mixture.slices_at_once):
                for owner, experts, sums in [(*place, measure(place[1])) for place in some]:
                    for part in sums:
                        group.reduce(part.flat, owner)
                    own = (experts, sums) if owner == group.id else own
                del sums, part
            yield own
        for batch in self._worker.batches:
            for name in self._names:
                self._worker.cache.drop(self._key(name, batch))


def _scaled(pairs: dict[str, Tensor], name: str) -> Tensor:
    return pairs[name] * pairs["shares"][:, None].to(pairs[name].dtype)


def divide(sums: Sums, names: Collection[str], counts: Tensor) -> None:
    """Each expert's sums by its own count, so that one count serves the whole slice."""
    counts = counts.where(counts > 0, 1)
    for name in names:
        sums[name].flatten(1).div_(counts)
