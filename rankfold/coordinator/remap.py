"""Remap: meet the rest of the budget by storing some rows of the truncated model in int8."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rankfold.cluster.pool import Step
from rankfold.coordinator.context import Context
from rankfold.coordinator.sweeps import run_sweep
from rankfold.methods.int8 import Candidates, choose_rows
from rankfold.models.checkpoint import Tensors
from rankfold.planning.plan import Budget
from rankfold.workers.choice import Choice
from rankfold.workers.stages.remap import FactorRows, factor_rows, round_rows, score_rows


def _by_position(rows: FactorRows, narrow: int) -> Tensor:
    """Standard remapping: the first min(m, n) rows of both factors come first, alike in every matrix."""
    return (torch.arange(rows.count) + 0.5) / narrow


def remap(context: Context, budget: Budget, choices: dict[str, Choice], staging: Path) -> None:
    plan, keys = context.plan, context.keys
    final, truncated, score_keys = keys.final(budget), keys.fitted(budget), keys.row_scores(budget)
    if not (missing := context.missing(final)):
        return
    tasks = {index: context.task(index, choices, staging) for index in final}
    loss_aware, value_bytes = plan.recipe.remap_rows == "loss-aware", plan.dtype.itemsize
    if loss_aware and (unscored := context.missing(score_keys)):

        def step(index: int) -> Step:
            return partial(
                score_rows, task=tasks[index], truncated_key=truncated[index], key=score_keys[index]
            )

        run_sweep(context, "remap", ["label"], unscored, step, truncated)

    pool, places = {}, {}
    for index, task in tasks.items():
        scores = context.store.read(score_keys[index]).tensors if loss_aware else {}
        for member in (member for group in task.groups for member in group.members):
            for rows in factor_rows(member, task.choices[member.name].rank):
                saved = max(rows.width * (value_bytes - 1) - value_bytes, 1e-9)
                priorities = (
                    scores[rows.tensor].abs() / saved
                    if loss_aware
                    else _by_position(rows, min(member.m, member.n))
                )
                if rows.experts:  # each rounds its own cheapest rows, and as many as the others
                    priorities, order = priorities.expand(rows.experts, -1).sort(stable=True)
                    priorities, places[index, rows.tensor] = priorities.mean(0), order.argsort()
                pool[index, rows.tensor] = Candidates(rows.width, priorities, member.count)
    chosen: dict[int, Tensors] = defaultdict(dict)
    for (index, name), mask in zip(
        pool, choose_rows(list(pool.values()), value_bytes, budget.size), strict=True
    ):
        chosen[index][name] = mask[places[index, name]] if (index, name) in places else mask.clone()

    work = {index: (tasks[index], truncated[index], chosen[index], final[index]) for index in missing}
    context.spread("remap", round_rows, work, "round rows")
