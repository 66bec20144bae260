"""A job from start to end. Every stage skips what the store holds, so resuming is running again."""

import logging
from functools import partial
from pathlib import Path

import torch

from rankfold.coordinator.allocate import allocate
from rankfold.coordinator.calibrate import calibrate, decompose
from rankfold.coordinator.context import Context, job_workload
from rankfold.coordinator.engine import Engine
from rankfold.coordinator.evaluate import evaluate
from rankfold.coordinator.export import export, is_exported
from rankfold.coordinator.fit import fit
from rankfold.coordinator.keys import Keys, model_key
from rankfold.coordinator.plan import Budget, Plan
from rankfold.coordinator.remap import remap
from rankfold.coordinator.resources import object_bytes
from rankfold.coordinator.windows import load_windows
from rankfold.errors import InputError
from rankfold.jobfile import JobLike, load_job
from rankfold.models.writing import to_json
from rankfold.progress import Progress
from rankfold.report import Report
from rankfold.storage.hashing import tensor_digest
from rankfold.storage.lock import exclusive
from rankfold.storage.output import Output
from rankfold.storage.store import Store

log = logging.getLogger(__name__)


def _check_places(plan: Plan, store: Store) -> None:
    output = Output(plan.job.output)
    places = {
        "model": plan.checkpoint.source.folder,
        "output": output.folder.path,
        "store": store.folder.path,
    }
    for inner, outer in (
        ("output", "model"),
        ("model", "output"),
        ("store", "model"),
        ("store", "output"),
        ("output", "store"),
    ):
        if Path(places[inner]).is_relative_to(places[outer]):
            raise InputError(
                f"{inner}: {places[inner]} is, or lies inside, the {outer} folder; keep the two apart"
            )
    for location in {plan.job.output, *(budget.output for budget in plan.budgets)}:
        Output(location).check()
    store.check()


def _compress(context: Context, budget: Budget) -> Report:
    if not is_exported(context, budget):
        calibrate(context)
        decompose(context)
        allocation = allocate(context, budget)
        fit(context, allocation.shares, context.keys.fitted(budget))
        if context.plan.job.precision == "remap":
            remap(context, budget, allocation.shares)
        export(context, budget, allocation)

    folder, seconds = Output(budget.output).folder, context.engine.progress.seconds
    report = Report.model_validate_json(folder.read("report.json"))
    report.perplexity = evaluate(context, folder.location)
    report.output, report.job = budget.output, context.plan.job.model_dump(mode="json")
    report.seconds = {stage: round(value, 2) for stage, value in seconds.items()} | report.seconds
    seconds.clear()
    folder.write("report.json", to_json(report.model_dump()))
    return report


def run(job: JobLike) -> list[Report]:
    """Runs or resumes a job, given as a `Job`, a mapping or a YAML file. Returns a report for each budget."""
    job, progress = load_job(job), Progress()
    with progress.timed("plan"):
        plan, store = Plan(job), Store(job.store_location)
        _check_places(plan, store)
    store.create()
    in_flight = partial(object_bytes, job_workload(plan, torch.float32))
    with exclusive(store.folder), Engine(job.cluster, store, in_flight, progress) as engine:

        def prepare() -> Context:
            with progress.timed("data"):
                model = model_key(store, plan.checkpoint)
                windows = load_windows(plan, store, model)
            return Context(
                plan, store, engine, windows, Keys(plan, model, tensor_digest(windows.calibration))
            )

        context = engine.persist(prepare)
        return [engine.persist(partial(_compress, context, budget)) for budget in plan.budgets]
