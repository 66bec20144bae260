"""The papers' truncation inside the sequential pass: an eigendecomposition for each matrix, on one worker."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from rankfold.errors import RankfoldError
from rankfold.methods import whitening
from rankfold.methods.factors import product_norm
from rankfold.methods.metric import Metric
from rankfold.methods.products import symmetric_product
from rankfold.models.structure import Projection
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.statistics import Statistics, input_damping, is_wide

_NORM_LIMIT = 10


def _metrics(targets: Targets) -> Iterator[Metric]:
    metric = targets.metric
    yield metric
    while metric.damping is not None and metric.damping < 0.99:
        metric = targets.damped(replace(input_damping(targets.recipe), strength=10 * metric.damping))
        yield metric


def guarded[Fit](
    targets: Targets, fit: Callable[[Metric], tuple[Fit, Tensor]], reference: Tensor, whiten: bool
) -> tuple[Fit, Metric, int]:
    """FTC's stability guard. While the norm that `fit` returns is not finite or over ten times the
    reference's, the damping rises tenfold; the identity comes last. Also returns the count of retries."""
    retries = 0
    for metrics in (_metrics(targets) if whiten else (), [Metric()]):
        for metric in metrics:
            result, norm = fit(metric)
            if (norm <= _NORM_LIMIT * reference.norm(dim=(-2, -1))).all():
                return result, metric, retries
            retries += 1
    raise RankfoldError(f"{targets.what} has no stable fit at any damping")


def truncate(
    targets: Targets, statistics: Statistics, member: Projection, target: Tensor, rank: int
) -> tuple[tuple[Tensor, Tensor, Tensor], Metric, int]:
    """The left and right factors and their last singular value, as `guarded` returns them."""
    recipe, wide = targets.recipe, is_wide(member, targets.recipe)
    output_metric = statistics.near(member) if wide else Metric()

    def under(metric: Metric) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        if wide:
            whitened = metric.whiten(target)
            near, far = output_metric, symmetric_product(whitened.mT, whitened.mT)
            del whitened
        else:
            near, far = metric, statistics.far(member, targets.source(member).to(targets.dtype))
            if targets.differs(member):
                far = symmetric_product(targets.input_map, far @ targets.input_map)
        sigma, V = whitening.spectrum(near, far)
        left, right = whitening.truncate(target, wide, near, sigma, V, rank)
        return (left, right, sigma[..., rank - 1]), product_norm(left, right)

    whiten = recipe.input_metric and (recipe.qkv_whitening or targets.group.heads is None)
    return guarded(targets, under, target, whiten)
