"""Evaluate: scores from a checkpoint's files, one layer at a time on the workers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rankfold.coordinator.context import Context
from rankfold.coordinator.engine import Engine
from rankfold.coordinator.keys import model_key
from rankfold.coordinator.resources import LIBRARIES, SLACK, Workload
from rankfold.coordinator.windows import overlap
from rankfold.errors import InputError, RankfoldError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Structure
from rankfold.report import Quality
from rankfold.storage.hashing import artifact_key, tensor_digest
from rankfold.storage.store import Artifact
from rankfold.units import show_bytes
from rankfold.workers import scoring, sweep
from rankfold.workers.scoring import Endings, Likelihood, Tokens


@dataclass(frozen=True)
class Comparison:
    """Means over every predicted token."""

    perplexity: float
    reference_perplexity: float
    kl: float  # KL(reference ‖ model), in nats
    top1_agreement: float


@dataclass(frozen=True, kw_only=True)
class _Scoring(Workload):
    reference: Workload | None = None  # takes its turn in the layers, and is met at the head
    occupied: int = 0  # by more than the usual libraries, such as the harness and its data

    def reading(self) -> int:
        return max(super().reading(), self.reference.reading() if self.reference else 0)

    def sweeping(self, tokens: int) -> int:
        other = self.reference.sweeping(tokens) if self.reference else 0
        return max(super().sweeping(tokens), other) + self.occupied

    def at_the_head(self, rows: int) -> int:
        other = self.reference.at_the_head(rows) if self.reference else 0
        return super().at_the_head(rows) + other + self.occupied


def _begin(engine: Engine, workload: _Scoring, dtype: torch.dtype, tokens: Tensor) -> None:
    cap, on_host = engine.cluster.memory, engine.pool.device == "cpu"
    resident = max(LIBRARIES, *(host.resident for host in engine.hosts))
    needed = resident + SLACK + workload.reading() + on_host * workload.working(workload.length, 16)
    if cap and cap < needed:
        raise InputError(
            f"memory: a worker needs {show_bytes(needed)} to score {workload.length} tokens at once with "
            f"this model, and the cap is {show_bytes(cap)}; raise it, or lower the length"
        )
    # A job's batches must not depend on what is resident, or a resumed run would not repeat.
    occupied = int(resident - LIBRARIES) if on_host and engine.store is None else 0
    engine.begin(replace(workload, occupied=occupied), dtype, tokens)


def _forward(engine: Engine, checkpoint: Checkpoint, advance: Callable[[str], None]) -> None:
    for index, weights in engine.walk(checkpoint, range(checkpoint.depth), advance):
        engine.pool.send_all(sweep.forward, index, weights, False)


def _token_means(shards: list[list[object]], corpora: dict[str, Tensor]) -> dict[str, Tensor]:
    """From each worker's sums by window."""
    sums = torch.tensor([window for shard in shards for window in shard], dtype=torch.float64)
    parts = zip(corpora.items(), sums.split([len(windows) for windows in corpora.values()]), strict=True)
    return {name: part.mean(0) / (windows.shape[1] - 1) for (name, windows), part in parts}


def _perplexity(loss: Tensor, checkpoint: Checkpoint, corpus: str) -> float:
    if not math.isfinite(perplexity := float(loss.exp())):
        raise RankfoldError(f"the loss of {checkpoint.source.name} on {corpus} is not finite")
    return perplexity


def perplexities(
    engine: Engine, checkpoint: Checkpoint, structure: Structure, corpora: dict[str, Tensor], label: str
) -> dict[str, float]:
    """All corpora go through each layer together, so their windows have one length."""
    pool, tokens = engine.pool, torch.cat(list(corpora.values()))
    dtype = engine.compute_dtype(checkpoint.dtype, gradients=False)
    with engine.stage("evaluate", checkpoint.depth, label) as advance:
        _begin(engine, _Scoring(checkpoint, structure, tokens.shape[1], dtype.itemsize), dtype, tokens)
        _forward(engine, checkpoint, advance)
        shards = pool.fetch(
            pool.call_all(scoring.window_losses, checkpoint.depth, pool.share(checkpoint.head()))
        )
    return {name: _perplexity(loss, checkpoint, name) for name, loss in _token_means(shards, corpora).items()}


def comparisons(
    engine: Engine,
    checkpoint: Checkpoint,
    structure: Structure,
    reference: Checkpoint,
    reference_structure: Structure,
    corpora: dict[str, Tensor],
) -> dict[str, Comparison]:
    """Streams one model and then the other. Only their last hidden states meet, so no logits are kept."""
    pool, tokens = engine.pool, torch.cat(list(corpora.values()))
    dtype, other_dtype = (engine.compute_dtype(c.dtype, gradients=False) for c in (checkpoint, reference))
    other = Workload(reference, reference_structure, tokens.shape[1], other_dtype.itemsize)
    workload = _Scoring(checkpoint, structure, tokens.shape[1], dtype.itemsize, reference=other)
    with engine.stage("evaluate", checkpoint.depth + reference.depth, "compare") as advance:
        _begin(engine, workload, dtype, tokens)
        _forward(engine, checkpoint, advance)
        pool.send_all(scoring.add_reference, checkpoint.depth, reference.blueprint, other_dtype)
        pool.send_all(scoring.as_reference, sweep.embed, pool.share(reference.stem()))
        for index, weights in engine.walk(reference, range(reference.depth), advance):
            pool.send_all(scoring.as_reference, sweep.forward, index, weights, False)
        del weights
        pool.send_all(scoring.load_head, pool.share(checkpoint.head()))
        pool.send_all(scoring.as_reference, scoring.load_head, pool.share(reference.head()))
        pool.settle()
        shards = pool.fetch(pool.call_all(scoring.window_comparisons, reference.depth))
    return {
        name: Comparison(
            _perplexity(loss, checkpoint, name),
            _perplexity(other_loss, reference, name),
            float(kl),
            float(top),
        )
        for name, (loss, other_loss, kl, top) in _token_means(shards, corpora).items()
    }


def likelihoods(
    engine: Engine, checkpoint: Checkpoint, structure: Structure, requests: Sequence[tuple[Tokens, int]]
) -> list[Likelihood]:
    """Scores the last n tokens of each (tokens, n). All requests go through each layer together."""
    # Choices of one token share their input.
    by_input: defaultdict[Tokens, list[int]] = defaultdict(list)
    for number, (tokens, count) in enumerate(requests):
        if count:
            by_input[tokens[:-1]].append(number)
    results: list[Likelihood] = [(0.0, True)] * len(requests)
    if not by_input:
        return results

    pool, inputs = engine.pool, sorted(by_input, key=len, reverse=True)
    shards = [inputs[rank :: pool.size] for rank in range(pool.size)]
    dtype = engine.compute_dtype(checkpoint.dtype, gradients=False)
    with engine.stage("evaluate", checkpoint.depth, "score requests") as advance:
        # The longest input sets the workers' limits; then each is given its own.
        workload = _Scoring(checkpoint, structure, len(inputs[0]), dtype.itemsize)
        _begin(engine, workload, dtype, torch.tensor(inputs[:1]))
        for rank, shard in enumerate(shards):
            pool.send(rank, scoring.take_inputs, shard)
        pool.send_all(sweep.embed, pool.share(checkpoint.stem()))
        _forward(engine, checkpoint, advance)
        head, handles = pool.share(checkpoint.head()), []
        for rank, shard in enumerate(shards):
            endings = [
                Endings(len(tokens), [requests[n][0][-requests[n][1] :] for n in by_input[tokens]])
                for tokens in shard
            ]
            handles.append(pool.call(rank, scoring.continuation_scores, checkpoint.depth, head, endings))
        for shard, scores in zip(shards, pool.fetch(handles), strict=True):
            for number, score in zip((n for tokens in shard for n in by_input[tokens]), scores, strict=True):
                results[number] = score
    return results


def _stored_perplexities(context: Context, checkpoint: Checkpoint, label: str) -> dict[str, float]:
    corpora = context.windows.evaluation
    digests = {name: tensor_digest(windows) for name, windows in corpora.items()}
    key = artifact_key("perplexity", model=model_key(context.store, checkpoint), corpora=digests)
    measure = partial(perplexities, context.engine, checkpoint, context.plan.structure, corpora, label)
    return context.store.cached(key, lambda: Artifact(facts=measure())).facts


def evaluate(context: Context, output: str) -> dict[str, Quality]:
    if not context.windows.evaluation:
        return {}
    dense = _stored_perplexities(context, context.plan.checkpoint, "evaluate dense")
    exported = Checkpoint(output, context.plan.job.trust_remote_code)
    compressed = _stored_perplexities(context, exported, "evaluate compressed")
    return {
        name: Quality(
            dense=dense[name],
            compressed=compressed[name],
            windows=len(windows),
            length=windows.shape[1],
            calibration_overlap=overlap(windows, context.windows.calibration),
        )
        for name, windows in context.windows.evaluation.items()
    }
