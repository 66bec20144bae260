"""Fit: every matrix on its own, or layer after layer on the inputs that the compressed model really sees."""

from pathlib import Path

from rankfold.coordinator.context import Context
from rankfold.models.checkpoint import Part
from rankfold.workers.choice import Choice
from rankfold.workers.stages.fit import Pass, fit_layer, replay_layer, start_streams
from rankfold.workers.stages.tables import RowsTask, round_table_rows
from rankfold.workers.stages.truncate import truncate_layer
from rankfold.workers.table_statistics import roles


def fit(context: Context, choices: dict[str, Choice], keys: dict[int, str], staging: Path | None) -> None:
    """With `staging`, the workers also write the output's shards there."""
    plan, recipe = context.plan, context.plan.recipe
    if not (missing := context.missing(keys)):
        return
    if not recipe.sequential:
        tasks = {index: (context.task(index, choices, staging), keys[index]) for index in missing}
        context.spread("fit", truncate_layer, tasks)
        return

    teacher = plan.job.refine or recipe.correction != "none" or recipe.anchor > 0
    settings, pool = Pass(teacher, plan.job.refine, last=missing[-1]), context.engine.pool
    with context.engine.stage("fit", settings.last + 1) as advance:
        context.begin(with_guard=True)
        pool.run(start_streams, settings)
        for index in context.walk(range(settings.last + 1)):
            step = fit_layer if index in missing else replay_layer
            pool.run(step, context.task(index, choices, staging), settings, keys.get(index))
            advance(f"layer {index}")


def round_tables(context: Context, choices: dict[str, Choice]) -> None:
    """Each worker takes slices of rows. No layer's fit depends on them."""
    plan, keys, parts, tasks = context.plan, context.keys, [], []
    for table in (table for table in plan.tables if choices[table.name].bits):
        bits, statistics = choices[table.name].bits, tuple(map(keys.table_statistics, roles(table)))
        for rows, key in keys.table_rows(table, bits).items():
            if not context.store.has(key):
                parts.append(Part(plan.checkpoint.id, (f"{table.name}.weight",), rows=rows))
                tasks.append(
                    (RowsTask(statistics, plan.recipe, bits, plan.encoding_of(table.name).symmetric, key),)
                )
    if tasks:
        with context.engine.stage("fit", len(tasks), "round tables") as advance:
            context.engine.feeder.open(plan.checkpoint)
            for number in context.engine.feeder.spread(
                round_table_rows, dict(enumerate(tasks)), parts.__getitem__
            ):
                advance(parts[number].names[0])
