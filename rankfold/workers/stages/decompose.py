"""Decompose: a layer's spectra under the dense model's statistics. Each worker takes whole layers."""

from rankfold.methods import whitening
from rankfold.storage.store import Artifact
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def decompose_layer(worker: Worker, task: LayerTask) -> None:
    weights = worker.reader.take()
    tensors, first_order = {}, task.recipe.allocation == "first-order"
    for group in task.groups:
        statistics = task.statistics(worker, group)
        for member in group.members:
            near = statistics.near(member)
            far = statistics.far(member, task.matrix(member, weights))
            if task.recipe.sequential and not first_order:
                tensors[f"{member.name}.sigma"] = whitening.singular_values(near, far)
                continue
            tensors[f"{member.name}.sigma"], V = whitening.spectrum(near, far)
            if first_order:
                scores = whitening.component_scores(near, V, statistics.cross(member))
                tensors[f"{member.name}.scores"] = scores
            if not task.recipe.sequential:
                tensors[f"{member.name}.V"] = V.float()
    worker.background.submit(worker.store.write, task.spectrum_key, Artifact(tensors))
