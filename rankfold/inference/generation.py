"""Generate: each token passes through the workers in turn, and each worker runs a span of the layers."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

import numpy as np
import torch

from rankfold.cluster.engine import Engine
from rankfold.cluster.pool import Handle
from rankfold.errors import InputError
from rankfold.inference.placement import Demand, Placement, place
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.decoding import Feed, cache_shapes
from rankfold.models.runtime.rankfold_matrices import integer_bits
from rankfold.models.structure import Structure
from rankfold.planning.memory import Workload
from rankfold.workers.stages import generate as stage
from rankfold.workers.stages.embed import drop_outer
from rankfold.workers.stages.generate import Sampling
from rankfold.workers.weights import Request
from rankfold.workers.worker import OWN, Worker

log = logging.getLogger(__name__)

# Whether a sequence is complete, from the tokens written so far.
Stop = Callable[[list[int]], bool]


@dataclass(frozen=True)
class Prompt:
    number: int  # seeds its draws, so that neither the worker nor the batch matters
    tokens: list[int]
    new_tokens: int  # at most


class _Batch:
    def __init__(self, prompts: list[Prompt], seed: int, chunk_tokens: int | None) -> None:
        self.prompts, self.number = prompts, prompts[0].number
        self.written: list[list[int]] = [[] for _ in prompts]
        self.rows = list(range(len(prompts)))
        self.step, self.steps = 0, max(prompt.new_tokens for prompt in prompts)
        self._width = max(len(prompt.tokens) for prompt in prompts)
        self._chunk = max(2, chunk_tokens // len(prompts)) if chunk_tokens else self._width
        self._padding = torch.tensor([self._width - len(prompt.tokens) for prompt in prompts])
        draws = [np.random.default_rng([seed, p.number, 1]).random(1 + self.steps)[1:] for p in prompts]
        self.draws = torch.from_numpy(np.stack(draws)).float()

    def feed(self) -> Feed:
        if self.step:
            tokens, seen = [self.written[row][-1:] for row in self.rows], self._width + self.step - 1
        else:
            tokens, seen = [[0] * (self._width - len(p.tokens)) + p.tokens for p in self.prompts], 0
        padding, capacity = self._padding[self.rows], self._width + self.steps - 1
        return Feed(tuple(self.rows), torch.tensor(tokens), padding, seen, self._chunk, capacity)

    def take(self, tokens: list[int], stop: Stop) -> None:
        self.step += 1
        for row, token in zip(self.rows, tokens, strict=True):
            self.written[row].append(token)
        self.rows = [
            row
            for row in self.rows
            if self.step < self.prompts[row].new_tokens and not stop(self.written[row])
        ]


def _groups(prompts: list[Prompt], rows: int, length: int) -> Iterator[list[Prompt]]:
    """Prompts of like length, such that no padded row outgrows `length`."""
    group: list[Prompt] = []
    for prompt in sorted(prompts, key=lambda prompt: -len(prompt.tokens)):
        if group and (len(group) == rows or len(group[0].tokens) + prompt.new_tokens > length):
            yield group
            group = []
        group.append(prompt)
    yield group


def _decoding_dtype(engine: Engine, checkpoint: Checkpoint) -> torch.dtype:
    """Grouped integers have a kernel only in bfloat16. Without it they are unpacked for every token."""
    parts = (part for spec in checkpoint.blueprint.forms.values() for part in spec.values())
    if checkpoint.dtype == torch.bfloat16 and any(
        isinstance(part, dict) and integer_bits(part) for part in parts
    ):
        return torch.bfloat16
    return engine.compute_dtype(checkpoint.dtype, gradients=False)


def _load(engine: Engine, checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype) -> None:
    pool, feeder, last = engine.pool, engine.feeder, len(placement.spans) - 1
    engine.use_model(checkpoint, dtype)
    pool.run_each(
        Worker.begin, {w: (torch.zeros(0, 1), {}, range(0), own) for w, own in enumerate(placement.limits)}
    )
    if placement.outer_held:
        outer = {0: checkpoint.stem(), last: checkpoint.head()} if last else {0: checkpoint.outer()}
        for worker, part in outer.items():
            feeder.request(part, worker)
        pool.run_each(stage.hold_outer, dict.fromkeys(outer, ()))
    turns = zip_longest(*([index for index in span if index in placement.held] for span in placement.spans))
    rounds = [{worker: index for worker, index in enumerate(turn) if index is not None} for turn in turns]
    reads = ({worker: Request(checkpoint.layer(index)) for worker, index in own.items()} for own in rounds)
    for _, own in zip(feeder.feed(reads), rounds, strict=True):
        pool.run_each(stage.hold_layer, {worker: [index] for worker, index in own.items()})
    if streamed := checkpoint.depth - len(placement.held):
        log.info("%d of %d layers do not fit, and are read again for every token", streamed, checkpoint.depth)


def _next_tokens(
    engine: Engine, checkpoint: Checkpoint, placement: Placement, batch: _Batch, sampling: Sampling
) -> Handle:
    pool, feeder, feed, outer_streamed = engine.pool, engine.feeder, batch.feed(), not placement.outer_held
    if outer_streamed:
        feeder.request(checkpoint.stem(), 0)
    hidden = pool.call(0, stage.embed, batch.number, feed, outer_streamed)
    streamed = feeder.feed(
        {worker: Request(checkpoint.layer(index))}
        for worker, span in enumerate(placement.spans)
        for index in span
        if index not in placement.held
    )
    for worker, span in enumerate(placement.spans):
        for held, indices in groupby(span, placement.held.__contains__):
            run = list(indices)
            for part in [range(run[0], run[-1] + 1)] if held else [range(i, i + 1) for i in run]:
                if not held:
                    pool.fetch([hidden])  # or the whole model would queue up in memory
                    next(streamed)
                hidden = pool.call(worker, stage.run, batch.number, feed, hidden, part)
    last = len(placement.spans) - 1
    if outer_streamed:
        pool.fetch([hidden])
        feeder.request(checkpoint.head(), last)
    return pool.call(
        last, stage.choose, hidden, outer_streamed, sampling, batch.draws[batch.rows, batch.step]
    )


def generate(
    engine: Engine,
    checkpoint: Checkpoint,
    structure: Structure,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    stop: Stop = lambda tokens: False,
    label: str = "generate",
    resident: bool = False,
) -> list[list[int]]:
    """The new tokens of each prompt. After a lost worker, only the unfinished batches start again.

    With `resident`, a model is refused if the workers cannot hold it, which would make each token slow.
    """
    shapes = cache_shapes(checkpoint.blueprint)
    finished: dict[int, list[int]] = {prompt.number: [] for prompt in prompts if not prompt.new_tokens}

    def write() -> None:
        if not (todo := [prompt for prompt in prompts if prompt.number not in finished]):
            return
        pool, dtype = engine.pool, _decoding_dtype(engine, checkpoint)
        length = max(len(prompt.tokens) + prompt.new_tokens for prompt in todo)
        demand = Demand(len(todo), max(len(prompt.tokens) for prompt in todo), shapes)
        placement = place(engine, Workload(checkpoint, structure, length, dtype.itemsize), demand)
        if resident and len(placement.held) < checkpoint.depth:
            raise InputError("the workers cannot hold the whole model; `rankfold generate` can stream it")
        chunk = None if demand.recurrent else min(limits.micro_batch_tokens for limits in placement.limits)
        waiting = deque(
            _Batch(group, sampling.seed, chunk) for group in _groups(todo, placement.rows, length)
        )
        running: deque[tuple[_Batch, Handle]] = deque()
        with engine.stage("generate", sum(batch.steps for batch in waiting), label) as advance:
            _load(engine, checkpoint, placement, dtype)
            while waiting or running:
                while waiting and len(running) < placement.batches:
                    batch = waiting.popleft()
                    running.append((batch, _next_tokens(engine, checkpoint, placement, batch, sampling)))
                batch, tokens = running.popleft()
                batch.take(pool.fetch([tokens])[0], stop)
                for _ in range(1 if batch.rows else 1 + batch.steps - batch.step):
                    advance(f"token {batch.step}")
                if batch.rows:
                    waiting.appendleft(batch)
                    continue
                finished.update(zip((prompt.number for prompt in batch.prompts), batch.written, strict=True))
                for worker in range(len(placement.spans)):
                    pool.call(worker, stage.forget, batch.number)
            pool.run(drop_outer, OWN)

    engine.persist(write)
    return [finished[prompt.number] for prompt in prompts]
