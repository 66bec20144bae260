"""Fit: every matrix on its own, or layer after layer on the inputs that the compressed model really sees."""

from rankfold.cluster.pool import Pool
from rankfold.coordinator.context import Context
from rankfold.coordinator.refine import Solved, refine_layer
from rankfold.models.structure import Group
from rankfold.workers import moments, one_shot, streams
from rankfold.workers.solve import solve
from rankfold.workers.solve_tucker import solve_tucker, tucker_shapes
from rankfold.workers.task import Choice, LayerTask
from rankfold.workers.worker import Worker


def fit(context: Context, shares: dict[str, Choice], keys: dict[int, str]) -> None:
    if missing := context.missing(keys):
        (_fit_sequentially if context.plan.recipe.sequential else _fit_in_parallel)(
            context, shares, keys, missing
        )


def _fit_in_parallel(
    context: Context, shares: dict[str, Choice], keys: dict[int, str], missing: list[int]
) -> None:
    with context.engine.stage("fit", len(missing)) as advance:
        layers = context.plan.checkpoint.layers(missing)
        tasks = ((context.task(index, shares), weights, keys[index]) for index, weights in layers)
        for index in context.engine.pool.map(one_shot.fit, tasks):
            advance(f"layer {index}")


def _fit_sequentially(
    context: Context, shares: dict[str, Choice], keys: dict[int, str], missing: list[int]
) -> None:
    plan, engine, pool = context.plan, context.engine, context.engine.pool
    refine, last = plan.job.refine, missing[-1]
    teacher = refine or plan.recipe.correction != "none" or plan.recipe.anchor > 0
    with engine.stage("fit", last + 1) as advance:
        context.begin(with_guard=True)
        pool.send_all(streams.split_streams, teacher)
        for index, weights in engine.walk(plan.checkpoint, range(last + 1), advance):
            task, solved = context.task(index, shares), []
            pool.send_all(streams.open_layer, task, weights)
            if index in missing:
                for position, group in enumerate(task.groups):
                    solved += _fit_group(context, pool, task, group, owner=position)
            elif index in keys:
                pool.send_all(streams.install_stored, keys[index])
            if teacher and (index < last or refine):
                pool.send_all(streams.advance_teacher)
            if refine and solved:
                refine_layer(pool, task, solved, *context.windows.guard.tokens.shape)
            if index in missing:
                pool.send(index, streams.publish, keys[index])
            pool.send_all(streams.close_layer, index < last)


def _is_tucker(context: Context, task: LayerTask, group: Group) -> bool:
    shares = [task.shares[member.name] for member in group.members]
    if not context.plan.is_tucker(group) or all(share.rank is None for share in shares):
        return False
    return bool(
        tucker_shapes(group, task.recipe, sum(share.size for share in shares), task.encoding.value_bytes)
    )


def _fit_group(context: Context, pool: Pool, task: LayerTask, group: Group, owner: int) -> list[Solved]:
    """Reduce, solve, hand out. Returns the matrices that were factored, each with the worker that did it."""
    total = pool.reduce_in_slices(Worker.add_up, Worker.add_up_slice, pool.call_all(moments.measure, group))
    if _is_tucker(context, task, group):
        pool.send_all(streams.install, pool.call(owner % pool.size, solve_tucker, group, *total))
        return []
    solvers = {member: (owner + position) % pool.size for position, member in enumerate(group.members)}
    fits = [
        pool.call(
            rank, solve, group, [m for m in solvers if solvers[m] == rank], context.plan.job.refine, *total
        )
        for rank in dict.fromkeys(solvers.values())
    ]
    pool.send_all(streams.install, *fits)
    return [Solved(group, member, rank) for member, rank in solvers.items() if task.shares[member.name].rank]
