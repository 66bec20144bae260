"""Calibrate: the dense model's statistics, then each layer's spectra."""

from functools import partial

from rankfold.coordinator.context import Context
from rankfold.coordinator.sweeps import Sweep, run_sweep
from rankfold.workers import one_shot, statistics
from rankfold.workers.sweep import Observe, gradient_streams
from rankfold.workers.worker import Worker


def calibrate(context: Context) -> None:
    plan, keys = context.plan, context.keys
    if not plan.recipe.needs_statistics:
        return
    missing = {
        index: lacking
        for index, groups in enumerate(plan.targets)
        if (lacking := [group for group in groups if not context.store.has(keys.statistics(index, group))])
    }
    if not missing:
        return
    pool = context.engine.pool

    def collect(index: int) -> None:
        parts = [pool.call_all(Worker.take, group.name) for group in missing[index]]
        for position, group in enumerate(missing[index]):
            owner = index * len(plan.targets[index]) + position
            total = pool.reduce(Worker.add_up, parts[position], owner)
            pool.send(
                owner,
                Worker.publish_sums,
                keys.statistics(index, group),
                f"{group.name} in layer {index}",
                total,
            )

    observers: dict[int, Observe] = {
        index: partial(statistics.StatisticsObserver, groups, plan.recipe)
        for index, groups in missing.items()
    }
    run_sweep(
        context,
        Sweep("calibrate", gradient_streams(plan.recipe, plan.structure.vocabulary), observers, collect),
    )


def decompose(context: Context) -> None:
    plan, engine = context.plan, context.engine
    missing = context.missing(
        {i: context.keys.spectrum(i) for i, groups in enumerate(plan.targets) if groups}
    )
    if not (plan.recipe.needs_spectra and missing):
        return
    with engine.stage("decompose", len(missing)) as advance:
        tasks = ((context.task(index), weights) for index, weights in plan.checkpoint.layers(missing))
        for index in engine.pool.map(one_shot.decompose, tasks):
            advance(f"layer {index}")
