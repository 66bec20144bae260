"""From a group's reduced moments to what is fitted, and the metric that it is fitted under."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from rankfold.methods.least_squares import correct_by_output
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.products import linear
from rankfold.methods.stacks import pick
from rankfold.methods.team import Team, by_rows
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.structure import Group, Projection
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.statistics import input_damping, solve_dtype
from rankfold.workers.sums import Sums
from rankfold.workers.task import LayerTask

_STRONGEST_RIDGE = 1.0


class Targets:
    """Every worker of `team` must ask for the same things in the same order."""

    def __init__(
        self,
        task: LayerTask,
        group: Group,
        source: Weights,
        sums: Sums,
        team: Team,
        tokens: Tensor | None = None,
    ) -> None:
        """`tokens` has each expert's count, [experts, 1], for a slice of a bank."""
        self.task, self.recipe, self.group, self.team = task, task.recipe, group, team
        self.what, self.dtype = f"{group.name} in layer {task.index}", solve_dtype(task.recipe)
        self._source, self._sums = source, sums
        self._columns = task.columns(group, sums.flat.device)
        self._width = group.n if self._columns is None else self._columns.shape[-1]
        # With few tokens for each input, a fit follows the calibration text's accidents.
        scarcity = min(_STRONGEST_RIDGE, self.recipe.ridge_per_width * self._width / task.tokens)
        self.damping = replace(input_damping(self.recipe), strength=max(self.recipe.input_damping, scarcity))
        if tokens is not None:
            own = (self.recipe.ridge_per_width * self._width / tokens.clamp_min(1)).clamp_max(
                _STRONGEST_RIDGE
            )
            factors = own.clamp_min(self.recipe.input_damping) / self.damping.strength
            self.damping = replace(self.damping, factors=factors)
        require_all([is_finite(sums.flat)], f"a moment of {self.what}")
        self._count = float(sums["weight"].max()) or 1.0

    def _gram(self, sums: Tensor) -> Gram:
        return Gram.packed(sums, self._width, self._count, self.dtype)

    def damped(self, damping: Damping) -> Metric:
        """R_s, or for the attention output its mix with the teacher's (FTC, appendix B.5)."""
        R = self._sums["R"]
        gram = self._gram(R.lerp(self._sums["R_t"], self.recipe.anchor) if "R_t" in self._sums else R)
        return Metric.of(gram, damping, self.team, weakest_first=bool(self.task.encoding.widths))

    @cached_property
    def metric(self) -> Metric:
        return self.damped(self.damping)

    def _corrected(self, base: Tensor, cross: Tensor) -> Tensor:
        """base + strength · E[e x_sᵀ] (R_s + ridge)⁻¹, which adds the map of the student's input that best
        predicts the error e. With an absolute ridge μ this is FTC's equation 6."""
        mu = self.recipe.correction_ridge
        if mu is None and "R_t" not in self._sums:
            metric = self.metric
        else:
            # Rounding leaves a float32 Gram matrix indefinite by a share of its diagonal, which can exceed μ.
            damping = self.damping if mu is None else Damping(1e-6, per_channel=True, least=mu)
            metric = Metric.of(self._gram(self._sums["R"]), damping, self.team)
        strength = self.recipe.correction_strength / self._count

        def correct(own_base: Tensor, own_cross: Tensor) -> Tensor:
            kept = own_base if self._columns is None else pick(own_base, -1, self._columns)
            return metric.solve(own_cross.to(self.dtype)).mul_(strength).add_(kept)

        return by_rows(self.team, correct, base, cross)

    def _corrected_by_output(self, base: Tensor, cross: Tensor) -> Tensor:
        """The same from the sums of (e + W x_s) x_sᵀ."""
        metric, strength = self.metric, self.recipe.correction_strength
        diagonal = self._gram(self._sums["R"]).diagonal()

        def correct(own_base: Tensor, own_cross: Tensor) -> Tensor:
            kept = own_base if self._columns is None else pick(own_base, -1, self._columns)
            return correct_by_output(kept.to(self.dtype), own_cross / self._count, diagonal, metric, strength)

        return by_rows(self.team, correct, base, cross)

    @cached_property
    def input_map(self) -> Tensor:
        """T, where the group's targets are W·T."""
        identity = torch.eye(self.group.n, dtype=self.dtype, device=self._sums.flat.device)
        identity = identity.expand(*self._sums["R"].shape[:-1], -1, -1)
        return self._corrected(identity, self._sums["shift"]) if "shift" in self._sums else identity

    def source(self, member: Projection) -> Tensor:
        """The kept rows of W, in its stored dtype."""
        return self.task.choices[member.name].kept_rows(
            member.weight(self._source.tensors)[self.task.experts]
        )

    def narrowed_bias(self, member: Projection) -> Tensors:
        """Empty where the source's bias still serves."""
        choice, name = self.task.choices[member.name], member.bias
        unchanged = choice.rows is None or name not in self._source.tensors
        return {} if unchanged else {name: choice.kept_rows(self._source.tensors[name][self.task.experts])}

    def source_times(self, member: Projection, matrix: Tensor) -> Tensor:
        return by_rows(self.team, lambda rows: linear(rows.to(self.dtype), matrix.mT), self.source(member))

    def differs(self, member: Projection) -> bool:
        """Whether W* differs from W."""
        return not self._sums.keys().isdisjoint(["shift", f"{member.name}.error", f"{member.name}.output"])

    def target(self, member: Projection) -> Tensor:
        """W*."""
        if "shift" in self._sums:
            return self.source_times(member, self.input_map)
        for name, corrected in (("error", self._corrected), ("output", self._corrected_by_output)):
            if (cross := self._sums.get(f"{member.name}.{name}")) is not None:
                return corrected(self.source(member), self.task.choices[member.name].kept_rows(cross))
        return self.source(member).to(self.dtype)
