"""Decompose: a layer's spectra and costs under the dense model's statistics. Workers take whole layers."""

from torch import Tensor

from rankfold.methods import costs, whitening
from rankfold.methods.metric import Metric
from rankfold.models.checkpoint import Tensors, read_ahead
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
    through = near.whiten(W.T).square_().sum(1) if is_wide(member, statistics.recipe) else far.diagonal()
    return costs.channel_costs(statistics.damped_input_diagonal(group), through)


def decompose_layer(worker: Worker, task: LayerTask) -> None:
    weights, recipe, spectra, bases, prices = worker.reader.take(), task.recipe, {}, {}, Tensors()
    keys = [task.statistics_keys[group.name] for group in task.groups]
    stored = read_ahead(lambda key: worker.store.read(key).tensors if recipe.needs_statistics else None, keys)
    for group, key, sums in zip(task.groups, keys, stored, strict=True):
        statistics = Statistics(worker, key, recipe, sums)
        pivots = _pivots(statistics, group) if recipe.predicts_kl else None
        for member in group.members:
            W, near = task.matrix(member, weights), statistics.near(member)
            far = statistics.far(member, W)
            if pivots is not None:
                ranges = statistics.output_diagonal(member).float() @ costs.squared_ranges(W)
                prices[f"{member.name}.rounding"] = costs.rounding_price(ranges, pivots)[None]
                if any(member == mlp.last for mlp in task.layout.mlps):
                    prices[f"{member.name}.channels"] = _channel_costs(
                        statistics, group, member, W, near, far
                    )
            del W
            if task.encoding.stock:  # nothing will be truncated
                continue
            sigma, V = whitening.spectrum(near, far)
            spectra[f"{member.name}.sigma"] = sigma
            if recipe.allocation == "first-order":
                spectra[f"{member.name}.scores"] = whitening.component_scores(
                    near, V, statistics.cross(member)
                )
            if recipe.keeps_basis:
                bases[member.name] = whitening.right_basis(is_wide(member, recipe), near, sigma, V).float()
            elif not recipe.sequential:
                spectra[f"{member.name}.V"] = V.float()
    artifacts = {task.basis_key: bases, task.costs_key: prices, task.spectrum_key: spectra}
    worker.publish({key: own for key, own in artifacts.items() if own and not worker.store.has(key)})
