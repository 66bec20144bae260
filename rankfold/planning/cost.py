"""What a job stores, sends and computes, from the shapes alone."""

import time
from dataclasses import dataclass
from itertools import starmap

import torch

from rankfold.config.sources import HELD_OUT_WINDOWS, SELF
from rankfold.methods.products import linear
from rankfold.planning.plan import Budget, Plan
from rankfold.workers.sequential.moments import moment_shapes
from rankfold.workers.stages.sweep import gradient_kinds
from rankfold.workers.statistics import is_wide, statistics_shapes
from rankfold.workers.sums import sums_bytes

# Markers and Zarr's metadata, for each matrix in each artifact.
_STORE_TEXT = 4000
_DISK_RATE, _TRANSFER_RATE = 1e9, 1e9  # bytes a second, the latter for each worker


@dataclass(frozen=True)
class Speed:
    flops: float  # of whole layers, so with everything between the matmuls
    float64_flops: float
    eigh_seconds: float  # at width 4096
    eigh_power: float

    def shared_by(self, workers: int) -> "Speed":
        rates = self.flops / workers, self.float64_flops / workers
        return Speed(*rates, self.eigh_seconds * workers, self.eigh_power)


H100 = Speed(430e12, 26e12, 0.125, 2.4)


def cpu_speed() -> Speed:
    square = torch.ones(768, 768)
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    flops = 2 * 768**3 / min(seconds)
    return Speed(0.6 * flops, 0.5 * flops, 25 * 4096**3 / flops, 3)


def spectrum_flops(m: int, n: int) -> float:
    """Of the float64 products that lead to a matrix's `eigh`."""
    return min(m, n) ** 2 * (max(m, n) + 3 * min(m, n))


def solve_flops(m: int, n: int) -> float:
    """Of the float64 work that corrects, truncates and encodes a matrix, without its `eigh`."""
    return 7 * min(m, n) ** 2 * (m + n) + n**3 / 3 + 3 * min(m, n) * n**2


def stored_targets(plan: Plan, budget: Budget) -> int:
    """Where the budget has room for every matrix at full rank, the output is smaller than asked."""
    return min(budget.size, sum(plan.encoding.dense(member.m, member.n) for member in plan.matrices.values()))


def _statistics(plan: Plan) -> int:
    if not plan.recipe.needs_statistics:
        return 0
    tokens = plan.job.calibration.samples, plan.length
    return sum(
        sums_bytes(statistics_shapes(g, plan.recipe, tokens)) for groups in plan.targets for g in groups
    )


def _narrow_sides(plan: Plan) -> list[int]:
    return [member.m if is_wide(member, plan.recipe) else member.n for member in plan.matrices.values()]


def store_bytes(plan: Plan) -> int:
    recipe, remap = plan.recipe, plan.job.precision == "remap"
    spectra = sum(16 * side + 4 * side**2 * (not recipe.sequential) for side in _narrow_sides(plan))
    fitted = sum(
        stored_targets(plan, budget) + remap * plan.truncation_bytes(budget) for budget in plan.budgets
    )
    rows = sum(4 * (member.m + member.n) for member in plan.matrices.values()) * remap * len(plan.budgets)
    text = _STORE_TEXT * len(plan.matrices) * (2 + (1 + 2 * remap) * len(plan.budgets))
    tokens = 4 * (plan.job.calibration.samples + HELD_OUT_WINDOWS) * plan.length
    return _statistics(plan) + spectra * recipe.needs_spectra + fitted + rows + text + tokens


def network_bytes(plan: Plan, workers: int) -> int:
    """All that passes between processes, as if each worker had a node to itself."""
    if workers == 1:
        return 0
    recipe, job = plan.recipe, plan.job
    layers = sum(plan.checkpoint.layer_bytes)
    sweeps = recipe.needs_statistics * (1 + recipe.needs_backward) + bool(job.evaluation) * len(plan.budgets)
    sent = (
        sweeps * plan.model_bytes * workers
        + _statistics(plan) * (workers - 1)
        + layers * recipe.needs_spectra
    )
    groups = [group for groups in plan.targets for group in groups]
    moments = sum(sums_bytes(moment_shapes(group, recipe)) for group in groups)
    for budget in plan.budgets:
        fitted = stored_targets(plan, budget)
        sent += (layers + fitted) * workers + moments * (workers - 1) if recipe.sequential else layers
        sent += 2 * plan.model_bytes * workers * (job.precision == "remap")
        sent += 2 * recipe.refine_steps * 4 * fitted // plan.dtype.itemsize * (workers - 1) * job.refine
        sent += (plan.model_bytes - plan.target_bytes + fitted) * workers * bool(job.evaluation)
    return sent


def stage_seconds(plan: Plan, workers: int, speed: Speed) -> dict[str, float]:
    """Arithmetic over the device's speed. It leaves out the start of the workers."""
    recipe, job, structure = plan.recipe, plan.job, plan.structure
    depth, tokens = len(structure.layouts), job.calibration.samples * plan.length
    rate = speed.flops * workers
    # Seconds for one token.
    layers = depth * (2 * structure.layer_values + 2 * plan.length * structure.width) / rate
    head = 2 * structure.vocabulary * structure.width / rate
    eigh = sum(speed.eigh_seconds * (side / 4096) ** speed.eigh_power for side in _narrow_sides(plan))
    shapes = [(member.m, member.n) for member in plan.matrices.values()]
    spectra, solves = (sum(starmap(f, shapes)) / speed.float64_flops for f in (spectrum_flops, solve_flops))
    streams = len(gradient_kinds(recipe, structure.vocabulary))
    seconds = dict.fromkeys(("data", "calibrate", "decompose", "fit", "remap", "export", "evaluate"), 0.0)

    if any(source.path == SELF for source in job.calibration.sources):
        # Each decoding step reads every weight, which takes as long as about 100 tokens' arithmetic.
        seconds["data"] = plan.length * max(job.calibration.samples, 100) * (layers + head) * workers
    if recipe.needs_statistics:
        passes = layers + (layers + head + streams * (1.2 * layers + head)) * bool(streams)
        seconds["calibrate"] = tokens * (passes + _statistics(plan) / 2 / rate)
    seconds["decompose"] = (eigh + spectra) / min(workers, depth) * recipe.needs_spectra
    evaluated = plan.length * (job.evaluation.samples or HELD_OUT_WINDOWS) if job.evaluation else 0
    evaluated *= max(1, len(job.evaluation.data)) if job.evaluation else 0
    seconds["evaluate"] = evaluated * (layers + head) * 2 * len(plan.budgets)
    for budget in plan.budgets:
        if recipe.sequential:
            moments = sum(
                group.n * (group.n + 2 * structure.width) for groups in plan.targets for group in groups
            )
            seconds["fit"] += tokens * (2.5 * layers + moments / rate) + (eigh + solves) / min(workers, 1.25)
            # About 45 rounds of pruning, each with its refits, at half the model's width.
            refit = 3 * speed.eigh_seconds * (structure.width / 8192) ** speed.eigh_power
            rounds = 0.9 / recipe.prune_rate * recipe.refits * (recipe.qkv == "tucker")
            seconds["fit"] += depth * rounds * refit
            seconds["fit"] += job.refine * recipe.refine_steps * min(8192, tokens / 8) * 3 * layers
        else:
            seconds["fit"] += spectra / min(workers, depth)
        seconds["remap"] += (job.precision == "remap") * tokens * (4 * layers + 2 * head)
        seconds["export"] += (2 * plan.model_bytes + stored_targets(plan, budget)) / _DISK_RATE
    seconds["transfers"] = network_bytes(plan, workers) / (workers * _TRANSFER_RATE)
    return {stage: round(value, 1) for stage, value in seconds.items() if value}
