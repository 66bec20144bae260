"""The statistics of the embedding and of the head. Each is summed for its role; a tied table has both.

An error δ in row i of either costs ½ c_i δᵀNδ, so all rows are rounded under one metric N.

| Name     | Head                                     | Embedding                                    |
|----------|------------------------------------------|----------------------------------------------|
| `N`      | Σ ‖g‖² hhᵀ, with g the logits' gradient  | Σ ggᵀ, with g the gradient at a token's row  |
| `weight` | Σ c_i, with c_i = Σ g_i²                 | Σ c_i, with c_i = Σ ‖g‖² where the token is i |
| `ranges` | Σ c_i range_i², for each group of a row  | likewise                                     |
"""

from collections.abc import Sequence

import torch

from rankfold.config.recipe import Recipe
from rankfold.methods import costs
from rankfold.methods.metric import Gram, Metric
from rankfold.methods.products import packed_size
from rankfold.methods.sizes import GROUP
from rankfold.models.checkpoint import Tensors
from rankfold.models.tables import Table
from rankfold.workers.statistics import draws, input_damping, solve_dtype
from rankfold.workers.sums import Shapes


def roles(table: Table) -> list[str]:
    return [role for role, module in (("embedding", table.embedding), ("head", table.head)) if module]


def table_shapes(columns: int) -> Shapes:
    return {"tokens": (1,), "weight": (1,), "ranges": (-(-columns // GROUP),), "N": (packed_size(columns),)}


def table_metric(stored: Sequence[Tensors], columns: int, recipe: Recipe, device: torch.device) -> Metric:
    """From the sums of each role."""
    N = torch.stack([sums["N"].to(device) for sums in stored]).sum(0)
    gram = Gram.packed(N, columns, float(stored[0]["tokens"]) * draws(recipe), solve_dtype(recipe))
    return Metric.of(gram, input_damping(recipe), weakest_first=True)


def table_price(stored: Sequence[Tensors], columns: int, recipe: Recipe) -> float:
    ranges = torch.stack([sums["ranges"] / sums["weight"].clamp_min(1e-30) for sums in stored]).mean(0)
    pivots = costs.pivots_of(table_metric(stored, columns, recipe, ranges.device))
    return float(costs.rounding_price(ranges, pivots))
