"""Scores from a checkpoint's files, one layer at a time on the workers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from rankfold.cluster.digests import ends_key
from rankfold.cluster.embedding import embed
from rankfold.cluster.engine import Engine
from rankfold.config.units import show_bytes
from rankfold.data.sequences import Sequences
from rankfold.errors import InputError, RankfoldError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Structure
from rankfold.planning.memory import LIBRARIES, SLACK, Workload
from rankfold.workers.stages import score as stage
from rankfold.workers.stages.score import Endings, Likelihood, Tokens
from rankfold.workers.stages.sweep import forward_layer
from rankfold.workers.worker import OWN, REFERENCE


@dataclass(frozen=True)
class Scores:
    """Means over every predicted token of a corpus, or for accuracy over its questions.

    Standard errors come from the spread between windows, so one window has none.
    """

    perplexity: float
    accuracy: float | None = None
    reference_perplexity: float | None = None
    reference_accuracy: float | None = None
    kl: float | None = None  # KL(reference ‖ model), in nats
    top1_agreement: float | None = None
    drift: list[float] = field(default_factory=list)  # after each layer
    ratio: float | None = None  # perplexity ÷ the reference's
    perplexity_stderr: float | None = None
    reference_perplexity_stderr: float | None = None
    ratio_stderr: float | None = None  # paired by window
    kl_stderr: float | None = None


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


def _begin(engine: Engine, workload: _Scoring, sequences: Sequences) -> None:
    cap, on_host = engine.cluster.memory, engine.pool.device == "cpu"
    resident = max(LIBRARIES, *(host.resident for host in engine.pool.hosts))
    needed = resident + SLACK + workload.reading() + on_host * workload.working(workload.length, 16)
    if cap and cap < needed:
        raise InputError(
            f"memory: a worker needs {show_bytes(needed)} to score {workload.length} tokens at once with "
            f"this model, and the cap is {show_bytes(cap)}; raise it, or lower the length"
        )
    # A job's batches must not depend on what is resident, or a resumed run would not repeat.
    occupied = int(resident - LIBRARIES) if on_host and engine.store is None else 0
    engine.begin(replace(workload, occupied=occupied), sequences)


def standard_error(sums: Tensor, counts: Tensor) -> float | None:
    """Of the mean μ = Σs / Σn over tokens, from W windows' sums s and counts n of tokens.

    Tokens of one window are not independent, so the windows are the sample: √(W/(W−1) Σ(s − μn)²) / Σn.
    """
    if (windows := int(counts.count_nonzero())) < 2:
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return math.sqrt(windows / (windows - 1)) * float(residuals.norm() / counts.sum())


def _scores(sums: dict[str, Tensor], checkpoints: dict[str, Checkpoint], corpus: str) -> Scores:
    """`sums` holds a value for each sequence of the corpus; see `workers.stages.score.sequence_sums`."""
    total = {name: values.sum(0) for name, values in sums.items()}
    perplexity, accuracy = {}, {}
    for side, checkpoint in checkpoints.items():
        perplexity[side] = float((total[f"{side} loss"] / total["predicted"]).exp())
        if not math.isfinite(perplexity[side]):
            raise RankfoldError(f"the loss of {checkpoint.source.name} on {corpus} is not finite")
        accuracy[side] = float(total[f"{side} right"] / total["asked"]) if total["asked"] else None

    def error_of_exp(value: float, losses: Tensor) -> float | None:
        error = standard_error(losses, sums["predicted"])
        return error and value * error  # to first order

    errors = {side: error_of_exp(value, sums[f"{side} loss"]) for side, value in perplexity.items()}
    if REFERENCE not in checkpoints:
        return Scores(perplexity[OWN], accuracy[OWN], perplexity_stderr=errors[OWN])
    ratio = perplexity[OWN] / perplexity[REFERENCE]
    return Scores(
        perplexity[OWN],
        accuracy[OWN],
        perplexity[REFERENCE],
        accuracy[REFERENCE],
        kl=float(total["kl"] / total["predicted"]),
        top1_agreement=float(total["agreed"] / total["predicted"]),
        drift=(total["drift"] / total["tokens"]).tolist(),
        ratio=ratio,
        perplexity_stderr=errors[OWN],
        reference_perplexity_stderr=errors[REFERENCE],
        ratio_stderr=error_of_exp(ratio, sums[f"{OWN} loss"] - sums[f"{REFERENCE} loss"]),
        kl_stderr=standard_error(sums["kl"], sums["predicted"]),
    )


def score(
    engine: Engine,
    checkpoint: Checkpoint,
    structure: Structure,
    corpora: dict[str, Sequences],
    reference: tuple[Checkpoint, Structure] | None = None,
    with_drift: bool = False,
) -> dict[str, Scores]:
    """All corpora go through each layer together, and a reference goes in step, so no logits are kept.

    `with_drift` needs a reference of the same depth and width.
    """
    pool, sequences = engine.pool, Sequences.join(corpora.values())
    dtype = engine.compute_dtype(checkpoint.dtype, gradients=False)
    workload = _Scoring(checkpoint, structure, sequences.length, dtype.itemsize)
    sides, twins = {OWN: checkpoint}, False
    if reference:
        sides[REFERENCE], other_dtype = reference[0], engine.compute_dtype(reference[0].dtype, False)
        # Models that differ in their layers alone can share all else.
        if twins := ends_key(checkpoint) == ends_key(reference[0]):
            workload = replace(workload, checkpoint=reference[0])
        else:
            workload = replace(
                workload, reference=Workload(*reference, workload.length, other_dtype.itemsize)
            )
    order = sorted((index, side) for side, model in sides.items() for index in range(model.depth))

    models = {side: OWN if twins else side for side in sides}
    drifts = []  # for each layer and sequence

    with engine.stage("evaluate", len(order)) as advance:
        _begin(engine, workload, sequences)
        for side, own in sides.items():
            if models[side] == side:
                engine.use_model(own, engine.compute_dtype(own.dtype, gradients=False), side)
                embed(engine, own, sequences, side)
            else:
                engine.feeder.open(own)
                pool.run(stage.copy_inputs)
        for place in engine.feeder.walk([sides[side].layer(index) for index, side in order]):
            (index, side), drift = order[place], with_drift and order[place][1] == REFERENCE
            found = pool.run(stage.score_layer, index, side, models[side], drift)
            drifts += [list(chain(*found))] * drift
            advance(f"layer {index}")
        for model in dict.fromkeys(models.values()):
            engine.feeder.request(sides[model].head())
            pool.run(stage.load_head, model)
        finals = {side: (models[side], own.depth) for side, own in sides.items()}
        rows = list(chain(*pool.run(stage.sequence_sums, finals)))
    for number, row in enumerate(rows):
        row["drift"] = [layer[number] for layer in drifts]

    results, start = {}, 0
    for corpus, part in corpora.items():
        own_rows = rows[start : (start := start + len(part))]
        sums = {name: torch.tensor([row[name] for row in own_rows], dtype=torch.float64) for name in rows[0]}
        results[corpus] = _scores(sums, sides, corpus)
    return results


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
    shards = [inputs[worker :: pool.size] for worker in range(pool.size)]
    dtype, depth = engine.compute_dtype(checkpoint.dtype, gradients=False), checkpoint.depth
    with engine.stage("evaluate", depth, "score requests") as advance:
        # The longest input sets the workers' limits; then each is given its own.
        workload = _Scoring(checkpoint, structure, len(inputs[0]), dtype.itemsize)
        _begin(engine, workload, Sequences(torch.tensor(inputs[:1])))
        pool.run_each(stage.take_inputs, {worker: [shard] for worker, shard in enumerate(shards)})
        engine.use_model(checkpoint, dtype)
        embed(engine, checkpoint, Sequences(torch.empty(0, 0)))
        for index in engine.feeder.walk([checkpoint.layer(index) for index in range(depth)]):
            pool.run(forward_layer, index, False)
            advance(f"layer {index}")
        endings = [
            [
                Endings(len(tokens), [requests[n][0][-requests[n][1] :] for n in by_input[tokens]])
                for tokens in shard
            ]
            for shard in shards
        ]
        engine.feeder.request(checkpoint.head())
        scores = pool.run_each(stage.continuation_scores, {w: (depth, own) for w, own in enumerate(endings)})
    numbers = (number for tokens in chain(*shards) for number in by_input[tokens])
    for number, found in zip(numbers, chain(*scores), strict=True):
        results[number] = found
    return results
