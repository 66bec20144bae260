"""Decompose: a layer's spectra and costs under the dense model's statistics. Workers take whole layers."""

import torch
from torch import Tensor

from rankfold.methods import costs, whitening
from rankfold.methods.metric import Metric
from rankfold.methods.stacks import diagonal_of
from rankfold.models.checkpoint import Tensors, Weights, read_ahead
from rankfold.models.structure import Group, Projection
from rankfold.workers.statistics import Statistics, input_damping, is_wide
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def _pivots(statistics: Statistics, group: Group) -> Tensor:
    """Of R, in the order of rounding."""
    if gram := statistics.input_gram(group):
        return costs.pivots_of(Metric.of(gram, input_damping(statistics.recipe), weakest_first=True))
    share = costs.ATTENTION_PIVOTS if group.attention else costs.MLP_PIVOTS
    return share * statistics.damped_input_diagonal(group)


def _channel_costs(
    statistics: Statistics, group: Group, member: Projection, W: Tensor, near: Metric, far: Tensor
) -> Tensor:
    through = near.whiten(W.mT).square_().sum(-1) if is_wide(member, statistics.recipe) else diagonal_of(far)
    return costs.channel_costs(statistics.damped_input_diagonal(group), through)


def _decompose(
    task: LayerTask, group: Group, statistics: Statistics, weights: Weights
) -> tuple[Tensors, Tensors, Tensors]:
    """Spectra, prices, and the singular vectors that the fit needs."""
    recipe, spectra, prices, vectors = task.recipe, Tensors(), Tensors(), Tensors()
    pivots = _pivots(statistics, group) if recipe.predicts_kl else None
    for member in group.members:
        W, near = task.matrix(member, weights), statistics.near(member)
        far = statistics.far(member, W)
        if pivots is not None:
            ranges = statistics.output_diagonal(member).float()[..., None, :] @ costs.squared_ranges(W)
            prices[f"{member.name}.rounding"] = costs.rounding_price(ranges[..., 0, :], pivots).view(-1)
            if any(member == mlp.last for mlp in task.layout.mlps):
                prices[f"{member.name}.channels"] = _channel_costs(statistics, group, member, W, near, far)
        del W
        if task.encoding.stock:  # nothing will be truncated
            continue
        sigma, V = whitening.spectrum(near, far)
        spectra[f"{member.name}.sigma"] = sigma
        if recipe.allocation == "first-order":
            spectra[f"{member.name}.scores"] = whitening.component_scores(near, V, statistics.cross(member))
        if recipe.keeps_basis:
            vectors[member.name] = whitening.right_basis(is_wide(member, recipe), near, sigma, V).float()
        elif not recipe.sequential:
            vectors[f"{member.name}.V"] = V.float()
    return spectra, prices, vectors


def decompose_layer(worker: Worker, task: LayerTask) -> None:
    weights, recipe, spectra, prices, bases = (
        worker.reader.take(),
        task.recipe,
        Tensors(),
        Tensors(),
        Tensors(),
    )
    parts = [(part, group) for group in task.groups for part in task.parts(group)]
    keys = [part.statistics_keys[group.name] for part, group in parts]
    stored = read_ahead(lambda key: worker.store.read(key).tensors if recipe.needs_statistics else None, keys)
    for (part, group), key, sums in zip(parts, keys, stored, strict=True):
        *found, vectors = _decompose(part, group, Statistics(worker, key, recipe, sums), weights)
        for whole, own in zip((spectra, prices), found, strict=True):
            whole |= {
                name: torch.cat([whole[name], own[name]]) if name in whole else own[name] for name in own
            }
        if not group.experts:
            (bases if recipe.keeps_basis else spectra).update(vectors)
        elif vectors:
            worker.publish({part.basis_key: vectors | found[0]})
    artifacts = {task.basis_key: bases} if recipe.keeps_basis and spectra else {}
    worker.publish(
        artifacts | {key: own for key, own in ((task.costs_key, prices), (task.spectrum_key, spectra)) if own}
    )
