"""The sequential pass: each layer is fitted on the inputs that the compressed model really gives it.

Two streams pass through the layers: the dense teacher's, and the student's, which has met every earlier fit.
"""

from dataclasses import dataclass

from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import publish_layer, read_fitted, share
from rankfold.workers.sequential.moments import measure
from rankfold.workers.sequential.solve import solve
from rankfold.workers.sequential.solve_tucker import is_tucker, solve_tucker
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.stages.refine import Factored, refine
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


def fit_layer(worker: Worker, task: LayerTask, settings: Pass, key: str) -> None:
    """For each group of projections in turn: measure, reduce, solve, share. Then propagate."""
    streams, fitted, factored = Streams(worker, task, worker.reader.take()), Fitted(), []
    for position, group in enumerate(task.groups):
        moments = measure(worker, streams, group)
        worker.group.all_reduce(moments.flat)
        targets, own = Targets(worker, streams, group, moments), Fitted()
        if is_tucker(task, group):
            own = solve_tucker(targets) if worker.group.owns(position) else own
        else:
            for number, member in enumerate(group.members, position):
                fit, truncation = solve(targets, member) if worker.group.owns(number) else (Fitted(), None)
                own |= fit
                if settings.refine and task.choices[member.name].rank:
                    factored.append(Factored(group, member, worker.group.owner(number), truncation))
                del truncation
        del targets, moments
        fitted |= share(worker, own)
        streams.install(fitted)

    if settings.teacher and (task.index < settings.last or factored):
        streams.teacher.advance()
    if factored:
        fitted = refine(worker, streams, fitted, factored)
    if worker.group.owns(task.index):
        publish_layer(worker, task, key, fitted)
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
