"""What a job stores, from the shapes alone."""

from rankfold.config.sources import HELD_OUT_WINDOWS
from rankfold.planning.plan import Budget, Plan
from rankfold.workers.statistics import is_wide, routing_shapes, statistics_shapes
from rankfold.workers.sums import stacked, sums_bytes
from rankfold.workers.table_statistics import roles, table_shapes

# Markers and Zarr's metadata, for each matrix in each artifact.
_STORE_TEXT = 4000


def stored_targets(plan: Plan, budget: Budget) -> int:
    """Where the budget has room for every matrix at full rank, the output is smaller than asked."""
    return min(budget.size, plan.untruncated_bytes)


def statistics_bytes(plan: Plan) -> int:
    if not plan.recipe.needs_statistics:
        return 0
    tokens = plan.job.calibration.samples, plan.length
    groups = [group for own in plan.targets for group in own]
    shapes = [statistics_shapes(group, plan.recipe, tokens) for group in groups]
    shapes = [stacked(own, slice(0, group.experts or 1)) for group, own in zip(groups, shapes, strict=True)]
    shapes += [routing_shapes(group.experts, plan.recipe, tokens) for group in groups if group.experts]
    shapes += [table_shapes(table.columns) for table in plan.tables for _ in roles(table)]
    return sum(map(sums_bytes, shapes))


def _narrow_sides(plan: Plan) -> list[int]:
    members = plan.matrices.values()
    return [own.m if is_wide(own, plan.recipe) else own.n for own in members for _ in range(own.count)]


def basis_bytes(plan: Plan) -> int:
    """Of the singular vectors that decomposing keeps for the fit."""
    kept = plan.needs_spectra and (plan.recipe.keeps_basis or not plan.recipe.sequential)
    return kept * sum(4 * side**2 for side in _narrow_sides(plan))


def store_bytes(plan: Plan) -> int:
    remap = plan.job.precision == "remap"
    spectra = 16 * sum(_narrow_sides(plan)) + basis_bytes(plan)
    spectra += sum(5 * mlp.last.count * mlp.channels for _, mlp in plan.mlps.values())
    fitted = sum(
        stored_targets(plan, budget) + remap * plan.truncation_bytes(budget) for budget in plan.budgets
    )
    rows = (
        sum(4 * member.count * (member.m + member.n) for member in plan.matrices.values())
        * remap
        * len(plan.budgets)
    )
    text = _STORE_TEXT * len(plan.matrices) * (2 + (1 + 2 * remap) * len(plan.budgets))
    slices = sum(len(own.slices) for layout in plan.structure.layouts for own in layout.mixtures)
    text += 4 * _STORE_TEXT * slices
    tokens = 4 * (plan.job.calibration.samples + HELD_OUT_WINDOWS) * plan.length
    return statistics_bytes(plan) + spectra * plan.needs_spectra + fitted + rows + text + tokens
