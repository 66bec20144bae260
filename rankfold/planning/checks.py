"""Refuses a job that could not finish or would overwrite something."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from rankfold.config.job import Cluster, Job
from rankfold.config.paths import local_files
from rankfold.config.units import show_bytes
from rankfold.errors import InputError
from rankfold.planning import cost
from rankfold.planning.memory import LIBRARIES, WorkerResources, compute_dtype, footprint, host_allowance
from rankfold.planning.plan import Budget, Plan
from rankfold.reporting.documents import DOCUMENT_BYTES
from rankfold.storage.locations import check_apart, is_remote, open_folder
from rankfold.storage.output import Output
from rankfold.storage.store_root import StoreRoot
from rankfold.workers.host import CUDA_OWN_BYTES, Host, describe_host

_ASSUMED_GPU = Host(memory=128 << 30, resident=int(LIBRARIES), scratch=1 << 40, device_memory=80 << 30)


def choose_workers(cluster: Cluster, gpus: int) -> tuple[str, int]:
    """The device and the number of workers, given how many GPUs there are."""
    device = ("cuda" if gpus else "cpu") if cluster.device == "auto" else cluster.device
    workers = cluster.workers or (max(gpus, 1) if device == "cuda" else 1)
    if device == "cuda" and workers > gpus and cluster.is_here:
        raise InputError(
            f"cluster: {workers} workers need a GPU each, and this machine has {gpus}; "
            "lower `cluster.workers`, or set `cluster.device: cpu`"
        )
    return device, workers


def _check_room(plan: Plan, budget: Budget) -> None:
    """`size` counts the whole folder, so what stays in it must fit beside the new checkpoint."""
    output = Output(budget.output)
    if not budget.limit or not (others := output.other_files()):
        return
    if output.is_finished() and output.size() <= budget.limit:
        return  # it may need no work; a new checkpoint is measured before it is published
    needed = plan.other_bytes + cost.stored_targets(plan, budget) - DOCUMENT_BYTES
    if needed + sum(others.values()) > budget.limit:
        raise InputError(
            f"size: {output.folder.location} also holds {', '.join(others)} "
            f"({show_bytes(sum(others.values()))}), and would be over {show_bytes(budget.limit)}; "
            "move that away, or name another output"
        )


def check_places(plan: Plan) -> None:
    job, model = plan.job, [plan.checkpoint.source.folder, *plan.checkpoint.files]
    check_apart("store", job.store_location, "model", model)
    for location in job.output_folders:
        check_apart("output", location, "model", model)
        check_apart("output", location, "store", [job.store_location])
        Output(location).check()
    StoreRoot(job.store_location).check()
    for budget in plan.budgets:
        _check_room(plan, budget)


def resource_problems(plan: Plan, resources: WorkerResources) -> list[str]:
    """What a worker would lack in this place. A cap that no machine could meet is raised at once."""
    host = resources.host
    needs = footprint(
        plan.workload(compute_dtype("cuda" if host.device_memory else "cpu", plan.dtype, True)), resources
    )
    if resources.cap and resources.cap < needs.least_host:
        raise InputError(
            f"cluster.memory: a worker needs {show_bytes(needs.least_host)} for this job, and the cap is "
            f"{show_bytes(resources.cap)}; raise it, or lower `calibration.length`"
        )
    memory = min(
        host_allowance(host, resources.cap, resources.neighbours), host.memory / resources.neighbours
    )
    amounts = [
        ("host memory", needs.least_host, memory, "use fewer workers on a machine, or a larger one"),
        (
            "device memory",
            needs.least_device,
            host.device_memory,
            "use a larger GPU or `cluster.device_memory`, or `cluster.device: cpu`",
        ),
        (
            "scratch disk",
            needs.scratch,
            host.scratch / resources.neighbours,
            "point `cluster.scratch` at a larger disk",
        ),
    ]
    return [
        f"{what}: each worker needs {show_bytes(needed)} and has {show_bytes(there)}; {remedy}"
        for what, needed, there, remedy in amounts
        if needed > there
    ]


def _existing(location: str) -> Path:
    path = Path(location).expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())


def disk_problems(plan: Plan, budgets: list[Budget]) -> list[str]:
    """For the `budgets` that are still to be written."""
    job = plan.job
    stored = 0 if is_remote(job.store_location) else open_folder(job.store_location).size()
    folders = [plan.other_bytes + cost.stored_targets(plan, budget) for budget in budgets]
    needs = {
        "store": (job.store_location, max(0, cost.store_bytes(plan) - stored)),
        "output": (job.output, sum(folders)),
    }
    if is_remote(job.output):
        needs["output"] = job.cluster.scratch or tempfile.gettempdir(), max(folders)
    if plan.checkpoint.source.on_hub and not plan.checkpoint.files:
        needs["model"] = (
            str(plan.checkpoint.source.folder),
            plan.checkpoint.quantised_bytes or plan.model_bytes,
        )
    by_disk: dict[int, dict[str, tuple[Path, int]]] = {}
    for field, (location, size) in needs.items():
        if not is_remote(location):
            by_disk.setdefault(_existing(location).stat().st_dev, {})[field] = _existing(location), size
    problems = []
    for fields in by_disk.values():
        folder, needed = next(iter(fields.values()))[0], sum(size for _, size in fields.values())
        if needed > (free := shutil.disk_usage(folder).free):
            problems.append(
                f"{' and '.join(fields)}: {show_bytes(needed)} of disk are needed under {folder}, and "
                f"{show_bytes(free)} are free; make room, or choose another place"
            )
    return problems


def expected_resources(plan: Plan) -> tuple[WorkerResources, int, bool]:
    """The busiest worker's place, the number of workers, and whether that place is on this machine."""
    cluster, gpus = plan.job.cluster, torch.cuda.device_count()
    cuda = cluster.device == "cuda" or (
        cluster.device == "auto" and bool(gpus or not cluster.is_here or cluster.device_memory)
    )
    workers = cluster.workers or (max(gpus, 1) if cuda else 1)
    shard = range(-(-(plan.job.calibration.samples + plan.guard_windows) // workers))
    if here := cluster.is_here and (not cuda or workers <= gpus):
        host = describe_host(torch.device("cuda" if cuda else "cpu"), cluster.scratch)
    else:
        host = replace(
            _ASSUMED_GPU, device_memory=(cluster.device_memory or _ASSUMED_GPU.device_memory) * cuda
        )
    if cluster.device_memory and cuda:
        host = replace(
            host, device_memory=min(host.device_memory, max(1, cluster.device_memory - CUDA_OWN_BYTES))
        )
    return (
        WorkerResources(
            replace(host, resident=int(LIBRARIES)), workers if here else 1, cluster.memory, shard
        ),
        workers,
        here,
    )


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def checked_plan(job: Job) -> Plan:
    """The plan of a job that has passed every check that needs no weights. It fetches none."""
    plan = Plan(job, fetch=False)
    check_places(plan)
    local_files(job)
    if pending := [budget for budget in plan.budgets if not Output(budget.output).is_finished()]:
        if job.cluster.is_here:
            device, _ = choose_workers(job.cluster, torch.cuda.device_count())
            if job.cluster.device_memory and device == "cpu" and job.cluster.device == "auto":
                raise InputError(
                    "cluster.device_memory: this machine has no GPU; remove it, or set `cluster.device: cpu`"
                )
            _refuse(resource_problems(plan, expected_resources(plan)[0]))
        _refuse(disk_problems(plan, pending))
    return plan


def check_again(plan: Plan, workers: list[WorkerResources], budget: Budget) -> None:
    """Once it is known that `budget` needs work, and on the machines where the workers have started."""
    _refuse(disk_problems(plan, [budget]))
    _refuse([problem for resources in workers for problem in resource_problems(plan, resources)])
