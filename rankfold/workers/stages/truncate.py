"""The one-shot fit: each matrix is cut to its rank in its stored basis. Each worker takes whole layers."""

from rankfold.methods import whitening
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Group
from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import publish_layer
from rankfold.workers.statistics import is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def _truncate(worker: Worker, task: LayerTask, group: Group, weights: Weights) -> Fitted:
    statistics, encoder, fitted = task.statistics(worker, group), task.encoder(worker, group), Fitted()
    for member in group.members:
        W, rank = task.matrix(member, weights), task.choices[member.name].rank
        if rank is None:
            fitted |= encoder.dense(member, W, changed=False)
            continue
        names = (f"{member.name}.sigma", f"{member.name}.V")
        stored = worker.store.read(task.spectrum_key, names.__contains__).tensors
        sigma, V = (stored[name].to(worker.device).double() for name in names)
        near = statistics.near(member)
        left, right = whitening.truncate(W, is_wide(member, task.recipe), near, sigma, V, rank)
        # Only the narrow side's damping can have been raised.
        damping = near.damping or (task.recipe.input_damping if task.recipe.input_metric else None)
        fitted |= encoder.factored(member, left, right).noting(member.name, damping=damping)
    return fitted


def truncate_layer(worker: Worker, task: LayerTask, key: str) -> None:
    weights, fitted = worker.reader.take(), Fitted()
    for group in task.groups:
        parts = [_truncate(worker, part, group, weights) for part in task.parts(group)]
        fitted |= Fitted.joined(parts) if group.experts else parts[0]
        if group.experts and task.recipe.needs_statistics:
            routed = task.statistics(worker, group).read("routed")
            fitted = fitted.noting(group.name, **task.layout.mixture_of(group).starved(routed))
    publish_layer(worker, task, key, fitted)
    worker.background.catch_up()
