"""Decomposes a layer's matrices under the dense model's statistics, and truncates each on its own."""

from rankfold.methods import whitening
from rankfold.models.checkpoint import Weights
from rankfold.storage.store import Artifact
from rankfold.workers.encoding import Fitted
from rankfold.workers.statistics import is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def decompose(worker: Worker, task: LayerTask, weights: Weights) -> int:
    tensors, first_order = {}, task.recipe.allocation == "first-order"
    for group in task.groups:
        statistics = task.statistics(worker, group)
        for member in group.members:
            near = statistics.near(member)
            far = statistics.far(member, task.matrix(worker, member, weights))
            if task.recipe.sequential and not first_order:
                tensors[f"{member.name}.sigma"] = whitening.singular_values(near, far)
                continue
            tensors[f"{member.name}.sigma"], V = whitening.spectrum(near, far)
            if first_order:
                scores = whitening.component_scores(near, V, statistics.cross(member))
                tensors[f"{member.name}.scores"] = scores
            if not task.recipe.sequential:
                tensors[f"{member.name}.V"] = V.float()
    worker.publish(task.spectrum_key, Artifact(tensors))
    return task.index


def fit(worker: Worker, task: LayerTask, weights: Weights, key: str) -> int:
    fitted = Fitted()
    for group in task.groups:
        statistics, encoder = task.statistics(worker, group), task.encoder(group)
        for member in group.members:
            W, rank = task.matrix(worker, member, weights), task.shares[member.name].rank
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
    task.publish(worker, key, fitted)
    return task.index
