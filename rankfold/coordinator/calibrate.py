"""Calibrate: the dense model's statistics, then each layer's spectra."""

from functools import partial

from rankfold.cluster.pool import Step
from rankfold.coordinator.context import Context
from rankfold.coordinator.sweeps import run_sweep
from rankfold.models.structure import Group
from rankfold.planning.plan import Budget
from rankfold.workers.stages.calibrate import calibrate_layer
from rankfold.workers.stages.decompose import decompose_layer
from rankfold.workers.stages.sweep import gradient_kinds
from rankfold.workers.table_statistics import roles


def calibrate(context: Context) -> None:
    plan, keys = context.plan, context.keys
    if not plan.recipe.needs_statistics:
        return
    kinds = gradient_kinds(plan.recipe, plan.structure.vocabulary)
    # A new store lacks everything, so the forward sweep need not wait for the keys and their checksums.
    fresh = not context.store.folder.names("artifacts/statistics")

    def is_stored(index: int, group: Group) -> bool:
        key = keys.statistics(index, group)
        return context.store.has(key) and context.has_slices(key, index, group)

    missing = {
        index: lacking
        for index, groups in enumerate(plan.targets)
        if (lacking := [g for g in groups if fresh or not is_stored(index, g)])
    }

    def step(index: int) -> Step:
        return partial(calibrate_layer, task=context.task(index), kinds=kinds, groups=missing[index])

    tables = {
        role: partial(keys.table_statistics, role)
        for table in plan.tables
        for role in roles(table)
        if fresh or not context.store.has(keys.table_statistics(role))
    }
    if missing or tables:
        run_sweep(context, "calibrate", kinds, missing, step, tables=tables)


def decompose(context: Context, budget: Budget) -> None:
    plan, recipe, keys, has = context.plan, context.plan.recipe, context.keys, context.store.has

    def has_vectors(index: int) -> bool:
        in_slices = all(context.has_slices(keys.basis(index), index, g) for g in plan.targets[index])
        return in_slices and has(keys.basis(index)) if recipe.keeps_basis else in_slices or recipe.sequential

    missing = [
        index
        for index, fitted in keys.fitted(budget).items()
        if (plan.needs_spectra and not has(keys.spectrum(index)))
        or (plan.needs_spectra and not (has(fitted) or has_vectors(index)))
        or (recipe.predicts_kl and not (has(keys.costs(index)) or has(keys.allocation(budget))))
    ]
    if missing:
        context.spread("decompose", decompose_layer, {index: (context.task(index),) for index in missing})
