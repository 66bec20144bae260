"""Everything that `rankfold eval` measures, of a checkpoint or of a job's outputs."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from rankfold.cluster.digests import model_key
from rankfold.cluster.engine import Engine
from rankfold.config.job import Cluster, Job
from rankfold.config.sources import SELF, DataSource, as_source
from rankfold.coordinator.own_samples import job_windows
from rankfold.data.sequences import Sequences
from rankfold.data.windows import check_vocabulary, window_length
from rankfold.errors import InputError
from rankfold.inference.model_handle import ModelHandle, start_engine
from rankfold.inference.scoring import score
from rankfold.inference.task_scores import compare
from rankfold.inference.tasks import Tasks
from rankfold.planning.plan import Plan
from rankfold.reporting.documents import read_report
from rankfold.reporting.progress import Progress
from rankfold.storage.output import Output
from rankfold.storage.store import Store

Corpora = dict[str, Sequences]


@dataclass(frozen=True)
class EvalRequest:
    """What to measure."""

    data: Sequence[str | DataSource] = ()
    length: int | None = None
    samples: int | None = None
    reference: ModelHandle | None = None
    tasks: Tasks | None = None

    def corpora(self, handle: ModelHandle) -> Corpora:
        length = window_length("--length", self.length, handle.structure)
        corpora = {s.name: handle.reader.first(s, length, self.samples) for s in map(as_source, self.data)}
        for sequences in corpora.values():
            check_vocabulary(sequences.tokens, handle.structure)
        return corpora


def _check_reference(handle: ModelHandle, reference: ModelHandle, corpora: Corpora) -> None:
    sizes = handle.structure.vocabulary, reference.structure.vocabulary
    if sizes[0] != sizes[1] or handle.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        raise InputError(
            f"--reference: {reference.checkpoint.source.name} has another vocabulary, so its predictions "
            "cannot be compared; name the model that this one was made from"
        )
    window_length("--reference", next(iter(corpora.values())).length, reference.structure)


def _flat(figures: Iterable[tuple[str, float, float | None]]) -> dict[str, float]:
    """From (name, value, error), under the harness's keys: `acc,filter` and `acc_stderr,filter`."""
    flat: dict[str, float] = {}
    for name, value, error in figures:
        metric, comma, kind = name.partition(",")
        flat |= {name: value} | ({} if error is None else {f"{metric}_stderr{comma}{kind}": error})
    return flat


def _task_measures(
    engine: Engine, handle: ModelHandle, tasks: Tasks, reference: ModelHandle | None
) -> dict[str, Any]:
    sides = {"tasks": tasks.score(engine, handle)}
    if reference:
        sides["reference_tasks"] = tasks.score(engine, reference)
    result: dict[str, Any] = {
        side: {
            name: _flat((k, m.value, m.stderr) for k, m in own.metrics.items()) for name, own in found.items()
        }
        for side, found in sides.items()
    }
    if reference:
        changes = {name: compare(sides["reference_tasks"][name], own) for name, own in sides["tasks"].items()}
        result["task_changes"] = {
            name: _flat((key, score.change, score.change_stderr) for key, score in task.scores.items())
            for name, task in changes.items()
        }
    return result | {
        "task_items": {n: {"items": own.items, "chat": own.chat} for n, own in sides["tasks"].items()}
    }


def measure(engine: Engine, handle: ModelHandle, request: EvalRequest, corpora: Corpora) -> dict[str, Any]:
    """Each measure of text maps the corpora to values, and each of tasks maps a task to its metrics."""
    own, reference = (engine, handle.checkpoint, handle.structure), request.reference
    result: dict[str, Any] = {"perplexity": {}}
    if reference and corpora:
        _check_reference(handle, reference, corpora)
    if reference and request.tasks:
        request.tasks.check_comparable(handle, reference)
    if corpora:
        other = (reference.checkpoint, reference.structure) if reference else None
        for name, scores in engine.persist(partial(score, *own, corpora, other)).items():
            for key, value in asdict(scores).items():
                if isinstance(value, float):
                    result.setdefault(key, {})[name] = value
    if request.tasks:
        result |= _task_measures(engine, handle, request.tasks, reference)
    return result


def score_checkpoint(
    handle: ModelHandle, request: EvalRequest, cluster: Cluster, corpora: Corpora | None = None
) -> dict[str, Any]:
    corpora = corpora or request.corpora(handle)
    with start_engine(cluster) as engine:
        return measure(engine, handle, request, corpora)


def _held_out(job: Job) -> Corpora:
    """Drawn again as the job drew it. Only text that the model wrote itself needs the store."""
    plan = Plan(job, commit=read_report(Output(job.outputs[0])).commit)
    store = Store(job.store_location)
    with ExitStack() as stack:
        if any(source.path == SELF for source in job.calibration.sources):
            store.create()
            stack.enter_context(store.exclusive())
        engine = stack.enter_context(Engine(job.cluster, store, Progress()))
        return job_windows(plan, engine, store, partial(model_key, store, plan.checkpoint)).evaluation


def score_job(job: Job, request: EvalRequest) -> list[dict[str, Any]]:
    """Where the request names no text, the job's own evaluation text serves."""
    for location in job.outputs:
        if not Output(location).is_finished():
            raise InputError(f"output: {location} holds no finished checkpoint; run the job first")
    results = []
    corpora = _held_out(job) if job.evaluation and not request.data else None
    for location in job.outputs:
        with Output(location).folder.on_disk(job.cluster.scratch) as path:
            handle = ModelHandle(str(path), job.trust_remote_code)
            results.append({"model": location} | score_checkpoint(handle, request, job.cluster, corpora))
    return results
