"""Fits single matrices in the sequential pass."""

from dataclasses import dataclass

from torch import Tensor

from rankfold.methods import whitening
from rankfold.methods.factors import product_norm
from rankfold.methods.int4 import round_factors, round_int4
from rankfold.methods.products import symmetric_product
from rankfold.methods.whitening import Metric
from rankfold.models.structure import Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.statistics import input_damping, is_wide


@dataclass(frozen=True)
class Truncation:
    """Factors that carry Σ^½ each, with the metrics that they were fitted under."""

    left: Tensor
    right: Tensor
    last_sigma: float
    input_metric: Metric
    output_metric: Metric  # the identity where only C's diagonal is stored


def _truncate(targets: Targets, member: Projection, target: Tensor, rank: int) -> tuple[Truncation, int]:
    recipe, wide = targets.recipe, is_wide(member, targets.recipe)
    output_metric = targets.statistics.near(member) if wide else Metric()

    def under(metric: Metric) -> tuple[Truncation, Tensor]:
        if wide:
            whitened = metric.whiten(target)
            near, far = output_metric, symmetric_product(whitened.T, whitened.T)
            del whitened
        else:
            near, far, T = metric, targets.statistics.far(member, targets.source(member)), targets.input_map
            far = far if T is None else symmetric_product(T, far @ T)
        sigma, V = whitening.spectrum(near, far)
        left, right = whitening.truncate(target, wide, near, sigma, V, rank)
        truncation = Truncation(left, right, float(sigma[rank - 1]), metric, output_metric)
        return truncation, product_norm(left, right)

    whiten = recipe.input_metric and (recipe.qkv_whitening or targets.group.heads is None)
    truncation, _, retries = targets.guarded(under, target, whiten)
    return truncation, retries


def solve(targets: Targets, member: Projection) -> tuple[Fitted, Truncation | None]:
    task, encoder = targets.task, targets.task.encoder(targets.worker, targets.group)
    target, rank = targets.target(member), task.choices[member.name].rank
    int4, damping = task.encoding.rounding == "int4", input_damping(task.recipe)
    if rank is None and int4:
        rounded = round_int4(target, targets.gram(), damping, task.dtype)
        return encoder.form(member, {"form": "dense"}, {"matrix": encoder.int4_part(rounded)}), None
    if rank is None:
        return encoder.dense(member, target, changed=targets.is_corrected(member)), None

    truncation, retries = _truncate(targets, member, target, rank)
    if int4:
        seed = hash((task.seed, task.index, task.layout.projections.index(member)))
        left, right = round_factors(target, truncation.right, targets.gram(), damping, task.dtype, seed)
        fitted = encoder.low_rank(member, encoder.int4_part(left), encoder.int4_part(right), rank)
    else:
        fitted = encoder.factored(member, truncation.left, truncation.right)
    return fitted.noting(
        member.name, damping=truncation.input_metric.damping, guard_retries=retries
    ), truncation
