"""The one-shot fit: each matrix is cut to its rank in its stored basis. Each worker takes whole layers."""

from rankfold.methods import whitening
from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import publish_layer
from rankfold.workers.statistics import is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def truncate_layer(worker: Worker, task: LayerTask, key: str) -> None:
    weights, fitted = worker.reader.take(), Fitted()
    for group in task.groups:
        statistics, encoder = task.statistics(worker, group), task.encoder(worker, group)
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
    publish_layer(worker, task, key, fitted)
    worker.background.catch_up()
