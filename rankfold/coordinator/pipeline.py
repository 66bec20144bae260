"""A job from start to end. Every stage skips what the store holds, so resuming is running again."""

from contextlib import ExitStack
from functools import partial

from rankfold.cluster.digests import model_key, start_digests
from rankfold.cluster.engine import Engine
from rankfold.config.job_file import JobLike, load_job
from rankfold.coordinator.allocate import allocate
from rankfold.coordinator.calibrate import calibrate, decompose
from rankfold.coordinator.context import Context
from rankfold.coordinator.evaluate import check_gate, evaluate, score_tasks
from rankfold.coordinator.export import export, finished_budget, is_exported, refresh_runtime, staged
from rankfold.coordinator.fit import fit, round_tables
from rankfold.coordinator.keys import Keys, sequences_digest
from rankfold.coordinator.own_samples import job_windows
from rankfold.coordinator.remap import remap
from rankfold.coordinator.status_writer import status_writer
from rankfold.inference.tasks import Tasks
from rankfold.planning import checks
from rankfold.planning.plan import Budget, Plan
from rankfold.reporting.documents import read_report, write_documents, write_report
from rankfold.reporting.progress import Progress
from rankfold.reporting.report import Report
from rankfold.storage.folder import new_holder
from rankfold.storage.output import Output
from rankfold.storage.store import Store


def _prepare(plan: Plan, store: Store, engine: Engine) -> Context:
    with engine.progress.timed("data"):
        wait_for_digests = start_digests(engine, store, plan.checkpoint)

        def model() -> str:
            wait_for_digests()
            return model_key(store, plan.checkpoint)

        windows = job_windows(plan, engine, store, model)
        keys = Keys(plan, model, sequences_digest(windows.calibration), sequences_digest(windows.guard))
    return Context(plan, store, engine, windows, keys)


def _compress(context: Context, budget: Budget, finished: list[Report]) -> None:
    if Output(budget.output).is_finished() and is_exported(context, finished_budget(context, budget)):
        refresh_runtime(budget)
        return
    write_documents(finished, context.plan.checkpoint)  # this budget may take hours
    sequences = context.plan.job.calibration.samples + context.plan.guard_windows
    checks.check_again(context.plan, context.engine.resources(sequences), budget)
    calibrate(context)
    decompose(context, budget)
    allocation = allocate(context, budget)
    round_tables(context, allocation.choices)
    remapping = context.plan.job.precision == "remap"
    with staged(context, budget) as staging:
        fit(context, allocation.choices, context.keys.fitted(budget), None if remapping else staging.folder)
        if remapping:
            remap(context, budget, allocation.choices, staging.folder)
        export(context, budget, allocation, staging)


def _judge(context: Context, budget: Budget, tasks: Tasks | None) -> Report:
    job, output, seconds = context.plan.job, Output(budget.output), context.engine.progress.seconds
    report = read_report(output)
    report.output, report.size, report.job = budget.output, budget.limit, job.model_dump(mode="json")
    report.untouched, report.perplexity, report.tasks, report.samples = context.plan.untouched(), {}, {}, []
    if context.windows.evaluation:
        with output.folder.on_disk(job.cluster.scratch) as path:
            evaluate(context, str(path), report, tasks)
    # Running a finished job again leaves the times that it took.
    report.seconds = {stage: round(value, 2) for stage, value in seconds.items()} | report.seconds
    seconds.clear()
    write_report(report)
    return report


def run(job: JobLike) -> list[Report]:
    """Runs or resumes a job, given as a `Job`, a mapping or a YAML file. Returns a report for each budget."""
    job, progress, reports = load_job(job), Progress(), list[Report]()
    store, holder = Store(job.store_location), new_holder()
    with ExitStack() as held:
        with progress.timed("plan"):
            plan, tasks = checks.checked_plan(job), Tasks.of(job.evaluation)
            for location in job.output_folders:
                held.enter_context(Output(location).exclusive(holder))
            if not plan.checkpoint.files:
                plan = Plan(job, commit=plan.checkpoint.source.commit)  # fetches the weights
        store.create()
        held.enter_context(store.exclusive(holder))
        held.enter_context(status_writer(store, progress))
        engine = held.enter_context(Engine(job.cluster, store, progress))
        context = engine.persist(partial(_prepare, plan, store, engine))
        if tasks:  # first, so that a task which the model cannot take stops the job before hours of work
            score_tasks(context, plan.checkpoint, tasks)
        for budget in plan.budgets:
            engine.persist(partial(_compress, context, budget, reports))
            reports.append(engine.persist(partial(_judge, context, budget, tasks)))
        write_documents(reports, plan.checkpoint)
        check_gate(reports)
    return reports
