"""What `rankfold plan` says of a job."""

from collections import Counter
from dataclasses import replace

import torch

from rankfold.config.job_file import JobLike, load_job
from rankfold.config.paths import local_files
from rankfold.config.units import show_bytes
from rankfold.errors import InputError
from rankfold.methods.sizes import Encoding
from rankfold.planning import cost
from rankfold.planning.checks import check_places, disk_problems, expected_resources, resource_problems
from rankfold.planning.memory import compute_dtype, footprint
from rankfold.planning.plan import Budget, Plan
from rankfold.planning.serving import cache_tokens, engines
from rankfold.planning.timing import rates_for, seconds_by_cause
from rankfold.planning.work import Work
from rankfold.reporting.forecast import Forecast, PlannedOutput

# The most that integers grow by when they are loaded for torch's kernels, where 2 bits take the room of 4.
_WIDENING = {"int4": 0.07, "auto": 0.95}


def _rank_share(plan: Plan, encoding: Encoding, keep: float) -> float | None:
    """With the same share of bytes for every matrix; the mean is weighted by size."""
    kept = 0.0
    for member, count in Counter(plan.matrices.values()).items():
        m, n = member.m, member.n
        if not (rank := encoding.rank_within(m, n, keep * m * n * encoding.value_bytes)):
            return None
        kept += count * member.values * rank / min(m, n)
    return round(kept / sum(member.values for member in plan.matrices.values()), 3)


def _planned(plan: Plan, budget: Budget) -> PlannedOutput:
    targets, plain = cost.stored_targets(plan, budget), Encoding(plan.dtype.itemsize)
    pivot = plan.job.model_copy(update={"precision": "source"}).recipe.form == "pivot"
    tensors = plan.model_bytes - plan.target_bytes + targets
    sparse = plan.recipe.qkv == "tucker" and plan.recipe.core != "dense"
    widened = plan.encoding.widths and plan.dtype == torch.bfloat16 and not plan.job.is_stock
    growth = targets * _WIDENING[plan.job.precision] if widened else 0
    return PlannedOutput(
        output=budget.output,
        keep=budget.keep,
        size=budget.limit,
        targets=targets,
        tensors=tensors,
        resident=None if sparse or widened else tensors - plan.carried_bytes,
        cache_tokens=None if sparse else cache_tokens(plan, int(tensors - plan.carried_bytes + growth)),
        folder=plan.other_bytes + targets,
        rank_by_precision={}
        if plan.job.is_stock
        else {
            "source": _rank_share(plan, replace(plain, pivot=pivot), budget.keep),
            "remap": _rank_share(plan, plain, plan.remap_bytes(budget) / plan.target_bytes),
            "int8": _rank_share(plan, replace(plain, rounding="int8"), budget.keep),
            "int4": _rank_share(plan, replace(plain, rounding="int4"), budget.keep),
        },
    )


def forecast(job: JobLike) -> Forecast:
    """Sizes, memory, disk and time of a job, without reading or fetching the weights."""
    plan = Plan(load_job(job), fetch=False)
    resources, workers, here = expected_resources(plan)
    device = "cuda" if resources.host.device_memory else "cpu"
    workload = plan.workload(compute_dtype(device, plan.dtype, True))
    needs, problems = footprint(workload, resources), resource_problems(plan, resources)
    if here:
        check_places(plan)
        try:
            local_files(plan.job)
        except InputError as error:  # the job may be meant for another machine
            problems.append(str(error))
        problems += disk_problems(plan, plan.budgets)
    terms = list(Work(plan, workload, resources, workers).terms())
    rates = rates_for(device, workers, here)
    stages = {
        stage: round(sum(causes.values()), 1)
        for stage, causes in seconds_by_cause(terms, rates, workers).items()
    }
    card = plan.job.cluster.device_memory
    gpu = f" and a GPU of {show_bytes(card)} as fast as an H100" if card else " and an 80 GiB H100"
    return Forecast(
        model=plan.job.model,
        layers=plan.checkpoint.depth,
        matrices=len(plan.shapes),
        model_bytes=plan.model_bytes - plan.copied_bytes,
        quantised_bytes=plan.checkpoint.quantised_bytes or None,
        target_bytes=plan.keep_base,
        untouched=plan.untouched(),
        outputs=[_planned(plan, budget) for budget in plan.budgets],
        engines=engines(plan),
        card=card,
        device=device,
        workers=workers,
        assumed=None if here else f"128 GiB of host memory{gpu * (device == 'cuda')} for each worker",
        device_memory=needs.device,
        least_device_memory=needs.least_device,
        host_memory=needs.host,
        least_host_memory=needs.least_host,
        scratch=needs.scratch,
        store=cost.store_bytes(plan),
        network=int((workers - 1) * sum(term.amount for term in terms if term.kind == "collective bytes")),
        seconds={stage: seconds for stage, seconds in stages.items() if seconds},
        problems=problems,
    )
