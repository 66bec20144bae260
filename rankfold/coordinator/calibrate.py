"""Calibrate: the dense model's statistics, then each layer's spectra."""

from functools import partial

from rankfold.cluster.pool import Step
from rankfold.coordinator.context import Context
from rankfold.coordinator.sweeps import run_sweep
from rankfold.workers.stages.calibrate import calibrate_layer
from rankfold.workers.stages.decompose import decompose_layer
from rankfold.workers.stages.sweep import gradient_kinds


def calibrate(context: Context) -> None:
    plan, keys = context.plan, context.keys
    if not plan.recipe.needs_statistics:
        return
    kinds = gradient_kinds(plan.recipe, plan.structure.vocabulary)
    steps: dict[int, Step] = {
        index: partial(calibrate_layer, task=context.task(index), kinds=kinds, groups=missing)
        for index, groups in enumerate(plan.targets)
        if (missing := [group for group in groups if not context.store.has(keys.statistics(index, group))])
    }
    if steps:
        run_sweep(context, "calibrate", kinds, steps)


def decompose(context: Context) -> None:
    keys = {
        index: context.keys.spectrum(index) for index, groups in enumerate(context.plan.targets) if groups
    }
    if context.plan.recipe.needs_spectra and (missing := context.missing(keys)):
        context.spread("decompose", decompose_layer, {index: (context.task(index),) for index in missing})
