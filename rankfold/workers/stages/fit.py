"""The sequential pass: each layer is fitted on the inputs that the compressed model really gives it.

Two streams pass through the layers: the dense teacher's, and the student's, which has met every earlier fit.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from rankfold.methods.team import ALONE
from rankfold.models.structure import Group
from rankfold.workers.encoding import Fitted
from rankfold.workers.experts.fit import fit_bank
from rankfold.workers.publishing import publish_layer, read_fitted, share
from rankfold.workers.sequential.bases import Bases
from rankfold.workers.sequential.moments import measure, token_weights
from rankfold.workers.sequential.solve import Solution, encode, share_pivoting, solve
from rankfold.workers.sequential.solve_tucker import is_tucker, solve_tucker
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.stages.refine import refine
from rankfold.workers.sums import Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


@dataclass(frozen=True)
class Pass:
    teacher: bool  # whether anything needs the teacher's stream
    refine: bool
    last: int  # the layer that it ends with


def start_streams(worker: Worker, settings: Pass) -> None:
    for batch in worker.batches:
        hidden = worker.cache.pop(batch.key(0))
        for name in ("teacher", "student") if settings.teacher else ("student",):
            worker.cache.put((name, batch.sequences), hidden)


def _solve_group(
    worker: Worker, streams: Streams, bases: Bases, group: Group, moments: Sums
) -> tuple[Fitted, list[Solution]]:
    """Returns the matrices that this worker owns, as they will be stored, and all that it helped to solve."""
    task, encoder = streams.task, streams.task.encoder(worker, group)
    first, statistics = task.groups.index(group), task.statistics(worker, group)
    owners = {member: worker.group.owner(number) for number, member in enumerate(group.members, first)}
    own = [member for member, owner in owners.items() if owner == worker.group.id]
    together = task.recipe.keeps_basis or is_tucker(task, group)
    targets = Targets(task, group, streams.source, moments, worker.group if together else ALONE)
    if is_tucker(task, group):
        fit = solve_tucker(targets, statistics, encoder)
        return fit if worker.group.owns(first) else Fitted(), []
    if together:
        group_bases = bases.take(group)
        with worker.activity.as_one_operation():
            solutions = solve(targets, statistics, group_bases, list(group.members))
            if task.encoding.pivot:
                share_pivoting(worker.group, solutions, owners)
    else:
        solutions = solve(targets, statistics, {}, own)
    fits = (encode(encoder, targets, one) for one in solutions if one.member in own)
    return reduce(or_, fits, Fitted()), solutions


def fit_layer(worker: Worker, task: LayerTask, settings: Pass, key: str) -> None:
    """For each group of projections in turn: measure, reduce, solve, share. Then refine, and propagate."""
    bases, streams = Bases(worker, task), Streams(worker, task, worker.reader.take())
    fitted, solved = Fitted(), list[Solution]()
    for group, weights in zip(task.groups, token_weights(worker, task), strict=True):
        if group.experts:
            fit = fit_bank(worker, streams, group, weights)
        else:
            moments = measure(worker, streams, group, weights)
            worker.group.all_reduce(moments.flat)
            own, solutions = _solve_group(worker, streams, bases, group, moments)
            solved += solutions if settings.refine else ()
            del moments, solutions  # the next group's may be gigabytes
            fit = share(worker, own)
        streams.install(fit)
        fitted |= fit

    if settings.teacher and (task.index < settings.last or settings.refine):
        streams.teacher.advance()
    if settings.refine:
        fitted = refine(worker, streams, fitted, solved)
    if worker.group.owns(task.index):
        publish_layer(worker, task, key, fitted)
    if (task.index + 1) % worker.group.size == 0:
        # Each worker now has one shard to write. Written in turn, each would hold up the whole group.
        worker.background.catch_up()
    if task.index < settings.last:
        streams.student.advance()


def replay_layer(worker: Worker, task: LayerTask, settings: Pass, key: str | None) -> None:
    """Carries both streams through a layer that is fitted already, or that has no targets."""
    streams = Streams(worker, task, worker.reader.take())
    if key:
        streams.install(read_fitted(worker, task.index, key))
    if settings.teacher:
        streams.teacher.advance()
    streams.student.advance()
