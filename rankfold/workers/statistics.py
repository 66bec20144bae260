"""The narrow-side statistics of a group of projections: their shapes, and how they are read.

| Name           | Tall matrix            | Wide matrix |
|----------------|------------------------|-------------|
| `R`            | Σ w xxᵀ, for the group |             |
| `R_diagonal`   |                        | Σ w x²      |
| `*.C`          |                        | Σ ggᵀ       |
| `*.C_diagonal` | Σ g²                   | Σ g²        |
| `*.M`          | Σ (Wᵀg)(Wᵀg)ᵀ          | Σ w yyᵀ     |
| `*.G`          | Σ (Wᵀg_label) xᵀ       | Σ y g_labelᵀ |
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.products import packed_size, sums_of_squares, symmetric_product, unpack_gram
from rankfold.methods.whitening import far_moment
from rankfold.models.checkpoint import Tensors
from rankfold.models.structure import Group, Projection
from rankfold.workers.sums import Shapes, Sums, weighted
from rankfold.workers.worker import Worker

GradientKind = Literal["label", "probe"]


def has_gap(projection: Projection, recipe: Recipe) -> bool:
    return projection.residual and recipe.residual_gap


def is_wide(projection: Projection, recipe: Recipe) -> bool:
    """A target with the residual gap leaves W's column space, so it needs the full C whatever its shape."""
    return projection.m < projection.n or has_gap(projection, recipe)


def input_damping(recipe: Recipe) -> Damping:
    return Damping(recipe.input_damping, recipe.damping == "channel")


def output_damping(recipe: Recipe) -> Damping:
    return Damping(recipe.output_damping, recipe.damping == "channel")


def is_curvature(kind: GradientKind, recipe: Recipe) -> bool:
    """Whether this kind of gradient goes into C."""
    return kind == "probe" or recipe.output_metric == "label"


def draws(recipe: Recipe) -> int:
    """How many estimates of C each token adds to its sum."""
    return int(recipe.probes) if recipe.output_metric != "label" and recipe.probes != "exact" else 1


def solve_dtype(recipe: Recipe) -> torch.dtype:
    """Most 24 GB cards are 64 times slower in float64. A ridge as strong as `auto`'s, on each channel's own
    entry, makes float32 enough; the papers' ridges do not."""
    strong = recipe.damping == "channel" and min(recipe.input_damping, recipe.output_damping) >= 1e-3
    return torch.float32 if recipe.keeps_basis and strong else torch.float64


def statistics_shapes(group: Group, recipe: Recipe, tokens: Sequence[int]) -> Shapes:
    """`tokens` is the shape of all workers' calibration tokens. A bank has these for each expert."""
    wide = [is_wide(member, recipe) for member in group.members]
    shapes: Shapes = {"tokens": (1,), "weight": (1,)}
    if recipe.token_weights and not group.experts:
        shapes["token_weights"] = tuple(tokens)
    if recipe.input_metric and not all(wide):
        shapes["R"] = (packed_size(group.n),)
    if recipe.input_metric and any(wide):
        shapes["R_diagonal"] = (group.n,)
    for member, is_wide_one in zip(group.members, wide, strict=True):
        side = member.m if is_wide_one else member.n
        if recipe.output_metric != "none":
            shapes[f"{member.name}.C_diagonal"] = (member.m,)
            shapes[f"{member.name}.{'C' if is_wide_one else 'M'}"] = (packed_size(side),)
        if recipe.input_metric and is_wide_one:
            shapes[f"{member.name}.M"] = (packed_size(side),)
        if recipe.allocation == "first-order":
            shapes[f"{member.name}.G"] = (side, side)
    return shapes


def routing_shapes(experts: int, recipe: Recipe, tokens: Sequence[int]) -> Shapes:
    """What a bank stores besides its slices."""
    return {"routed": (experts,)} | ({"token_weights": tuple(tokens)} if recipe.token_weights else {})


def gradient_sums(member: Projection, recipe: Recipe) -> list[str]:
    """The names of those that `add_gradient_sums` adds to: C's diagonal, its Gram matrix, and G."""
    return [f"{member.name}.{name}" for name in ("C_diagonal", "C" if is_wide(member, recipe) else "M", "G")]


def add_gradient_sums(
    sums: Sums,
    member: Projection,
    recipe: Recipe,
    kind: GradientKind,
    g: Tensor,
    narrow: Tensor,
    other: Tensor,
) -> Tensor | None:
    """`narrow` is the gradient on the narrow side, g or Wᵀg, and `other` that side's value, y or x. Returns
    each token's ‖g‖², if this kind of gradient goes into C."""
    diagonal, gram, cross = gradient_sums(member, recipe)
    if kind == "label" and recipe.allocation == "first-order":
        sums.add_outer(cross, *((other, narrow) if is_wide(member, recipe) else (narrow, other)))
    if not is_curvature(kind, recipe):
        return None
    by_channel, by_token = sums_of_squares(g, 0, 1)
    sums.add(diagonal, by_channel)
    sums.add_gram(gram, narrow)
    return by_token


def add_input_sums(
    sums: Sums,
    group: Group,
    recipe: Recipe,
    x: Tensor,
    y: Callable[[Projection], Tensor],
    weights: Tensor | None,
) -> None:
    sums.add("tokens", len(x))
    sums.add("weight", len(x) if weights is None else weights.sum())
    if not recipe.input_metric:
        return
    x, wide = weighted(x, weights), [member for member in group.members if is_wide(member, recipe)]
    if len(wide) < len(group.members):
        sums.add_gram("R", x)
    if wide:
        sums.add("R_diagonal", *sums_of_squares(x, 0))
    for member in wide:
        sums.add_gram(f"{member.name}.M", weighted(y(member), weights))


class Statistics:
    """A group's stored sums as damped metrics. Unless they are `loaded`, each is read when asked for."""

    def __init__(self, worker: Worker, key: str, recipe: Recipe, loaded: Tensors | None = None) -> None:
        self.worker, self.key, self.recipe = worker, key, recipe
        self._dtype, self._loaded = solve_dtype(recipe), loaded
        self._shared: Metric | None = None  # R's, which serves every tall matrix of the group

    def read(self, name: str) -> Tensor:
        tensors = self._loaded or self.worker.store.read(self.key, name.__eq__).tensors
        return tensors[name].to(self.worker.device)

    @cached_property
    def _tokens(self) -> float:
        return float(self.read("tokens").max())

    @cached_property
    def _input_count(self) -> float:
        # No token has weight where nothing downstream depends on the group.
        return float(self.read("weight").max()) or 1.0

    @property
    def _output_count(self) -> float:
        return self._tokens * draws(self.recipe)

    def damped_input_diagonal(self, group: Group) -> Tensor:
        gram = self.input_gram(group)
        diagonal = gram.diagonal() if gram else self.read("R_diagonal").to(self._dtype) / self._input_count
        return diagonal + input_damping(self.recipe).ridge(diagonal)

    def input_gram(self, group: Group) -> Gram | None:
        """R, which is stored only for a group with a tall matrix."""
        if all(is_wide(member, self.recipe) for member in group.members):
            return None
        return Gram.packed(self.read("R"), group.n, self._input_count, self._dtype)

    def output_gram(self, member: Projection) -> Tensor:
        return unpack_gram(self.read(f"{member.name}.C"), member.m, self._dtype).div_(self._output_count)

    def output_diagonal(self, member: Projection) -> Tensor:
        return self.read(f"{member.name}.C_diagonal").to(self._dtype) / self._output_count

    def damped_output_diagonal(self, member: Projection) -> Tensor:
        diagonal = self.output_diagonal(member)
        return diagonal + output_damping(self.recipe).ridge(diagonal)

    def near(self, member: Projection) -> Metric:
        """The narrow side's own metric: C for a wide matrix, R for a tall one."""
        if not is_wide(member, self.recipe):
            return self._input_metric(member.n)
        if self.recipe.output_metric == "none":
            return Metric()
        C = Gram.packed(self.read(f"{member.name}.C"), member.m, self._output_count, self._dtype)
        return Metric.of(C, output_damping(self.recipe))

    def _input_metric(self, width: int) -> Metric:
        if self._shared is None and self.recipe.input_metric:
            R = Gram.packed(self.read("R"), width, self._input_count, self._dtype)
            self._shared = Metric.of(R, input_damping(self.recipe))
        return self._shared or Metric()

    def far(self, member: Projection, W: Tensor) -> Tensor:
        """The other side's metric, seen through W: W R Wᵀ for a wide matrix, WᵀCW for a tall one."""
        wide = is_wide(member, self.recipe)
        A = W.mT if wide else W
        if not (self.recipe.input_metric if wide else self.recipe.output_metric != "none"):
            return symmetric_product(A, A)
        if wide:
            count = self._input_count
            ridge = input_damping(self.recipe).ridge(self.read("R_diagonal").to(self._dtype) / count)
        else:
            count, ridge = self._output_count, output_damping(self.recipe).ridge(self.output_diagonal(member))
        return far_moment(
            A, unpack_gram(self.read(f"{member.name}.M"), A.shape[-1], self._dtype).div_(count), ridge
        )

    def cross(self, member: Projection) -> Tensor:
        return self.read(f"{member.name}.G").to(self._dtype) / self._tokens
