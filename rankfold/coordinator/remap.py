"""Remap: meet the rest of the budget by storing some rows of the truncated model in int8."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from rankfold.cluster.pool import Handle
from rankfold.coordinator.context import Context
from rankfold.coordinator.sweeps import Sweep, run_sweep
from rankfold.methods.int8 import Candidates, choose_rows
from rankfold.models.checkpoint import Tensors
from rankfold.planning.plan import Budget
from rankfold.workers import remap as rows_step
from rankfold.workers.remap import FactorRows, rows_of
from rankfold.workers.sweep import Observe
from rankfold.workers.task import Choice, LayerTask
from rankfold.workers.worker import Worker


def _score_rows(
    context: Context, tasks: dict[int, LayerTask], truncated: dict[int, str], keys: dict[int, str]
) -> None:
    """A backward sweep of the loss through the truncated model."""
    if not (missing := context.missing(keys)):
        return
    pool = context.engine.pool

    def weights(index: int, source: Handle) -> Handle:
        return (
            pool.call(index % pool.size, rows_step.truncated, source, truncated[index])
            if index in truncated
            else source
        )

    def collect(index: int) -> None:
        total = pool.reduce(Worker.add_up, pool.call_all(Worker.take, "rows"), index)
        pool.send(index, Worker.publish_sums, keys[index], f"layer {index}", total)

    observers: dict[int, Observe] = {index: partial(rows_step.RowObserver, tasks[index]) for index in missing}
    run_sweep(context, Sweep("remap", ["label"], observers, collect, weights))


def _by_position(rows: FactorRows, narrow: int) -> Tensor:
    """Standard remapping: the first min(m, n) rows of both factors come first, alike in every matrix."""
    return (torch.arange(rows.count) + 0.5) / narrow


def remap(context: Context, budget: Budget, shares: dict[str, Choice]) -> None:
    plan, keys = context.plan, context.keys
    final, truncated, score_keys = keys.final(budget), keys.fitted(budget), keys.row_scores(budget)
    if not (missing := context.missing(final)):
        return
    tasks = {index: context.task(index, shares) for index in final}
    loss_aware, value_bytes = plan.recipe.remap_rows == "loss-aware", plan.dtype.itemsize
    if loss_aware:
        _score_rows(context, tasks, truncated, score_keys)

    pool = {}
    for index, task in tasks.items():
        scores = context.store.read(score_keys[index]).tensors if loss_aware else {}
        for member in (member for group in task.groups for member in group.members):
            for rows in rows_of(member, task.shares[member.name].rank):
                saved = max(rows.width * (value_bytes - 1) - value_bytes, 1e-9)
                priorities = (
                    scores[rows.tensor].abs() / saved
                    if loss_aware
                    else _by_position(rows, min(member.m, member.n))
                )
                pool[index, rows.tensor] = Candidates(rows.width, priorities)
    chosen: dict[int, Tensors] = defaultdict(dict)
    for (index, name), mask in zip(
        pool, choose_rows(list(pool.values()), value_bytes, budget.size), strict=True
    ):
        chosen[index][name] = mask.clone()

    with context.engine.stage("remap", len(missing), "round rows") as advance:
        layers = plan.checkpoint.layers(missing)
        work = ((tasks[i], source, truncated[i], chosen[i], final[i]) for i, source in layers)
        for index in context.engine.pool.map(rows_step.round_rows, work):
            advance(f"layer {index}")
