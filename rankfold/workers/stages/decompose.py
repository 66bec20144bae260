"""Decompose: a layer's spectra under the dense model's statistics. Each worker takes whole layers."""

from rankfold.methods import whitening
from rankfold.models.checkpoint import read_ahead
from rankfold.workers.statistics import Statistics, is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def decompose_layer(worker: Worker, task: LayerTask) -> None:
    weights, recipe, spectra, bases = worker.reader.take(), task.recipe, {}, {}
    keys = [task.statistics_keys[group.name] for group in task.groups]
    stored = read_ahead(lambda key: worker.store.read(key).tensors if recipe.needs_statistics else None, keys)
    for group, key, sums in zip(task.groups, keys, stored, strict=True):
        statistics = Statistics(worker, key, recipe, sums)
        for member in group.members:
            near = statistics.near(member)
            sigma, V = whitening.spectrum(near, statistics.far(member, task.matrix(member, weights)))
            spectra[f"{member.name}.sigma"] = sigma
            if recipe.allocation == "first-order":
                spectra[f"{member.name}.scores"] = whitening.component_scores(
                    near, V, statistics.cross(member)
                )
            if recipe.keeps_basis:
                bases[member.name] = whitening.right_basis(is_wide(member, recipe), near, sigma, V).float()
            elif not recipe.sequential:
                spectra[f"{member.name}.V"] = V.float()
    artifacts = {task.basis_key: bases, task.spectrum_key: spectra}
    worker.publish({key: own for key, own in artifacts.items() if own and not worker.store.has(key)})
