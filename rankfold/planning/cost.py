"""What a job stores, from the shapes alone."""

from rankfold.config.sources import HELD_OUT_WINDOWS
from rankfold.planning.plan import Budget, Plan
from rankfold.workers.statistics import is_wide, statistics_shapes
from rankfold.workers.sums import sums_bytes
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
    shapes = [statistics_shapes(group, plan.recipe, tokens) for groups in plan.targets for group in groups]
    shapes += [table_shapes(table.columns) for table in plan.tables for _ in roles(table)]
    return sum(map(sums_bytes, shapes))


def _narrow_sides(plan: Plan) -> list[int]:
    return [member.m if is_wide(member, plan.recipe) else member.n for member in plan.matrices.values()]


def basis_bytes(plan: Plan) -> int:
    """Of the singular vectors that decomposing keeps for the fit."""
    kept = plan.needs_spectra and (plan.recipe.keeps_basis or not plan.recipe.sequential)
    return kept * sum(4 * side**2 for side in _narrow_sides(plan))


def store_bytes(plan: Plan) -> int:
    remap = plan.job.precision == "remap"
    spectra = 16 * sum(_narrow_sides(plan)) + basis_bytes(plan)
    spectra += sum(5 * mlp.channels for _, mlp in plan.mlps.values())
    fitted = sum(
        stored_targets(plan, budget) + remap * plan.truncation_bytes(budget) for budget in plan.budgets
    )
    rows = sum(4 * (member.m + member.n) for member in plan.matrices.values()) * remap * len(plan.budgets)
    text = _STORE_TEXT * len(plan.matrices) * (2 + (1 + 2 * remap) * len(plan.budgets))
    tokens = 4 * (plan.job.calibration.samples + HELD_OUT_WINDOWS) * plan.length
    return statistics_bytes(plan) + spectra * plan.needs_spectra + fitted + rows + text + tokens
