"""Everything that `rankfold eval` measures, of a checkpoint or of a job's outputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from rankfold.coordinator.engine import Engine
from rankfold.coordinator.keys import model_key
from rankfold.coordinator.plan import Plan, window_length
from rankfold.coordinator.resources import object_bytes
from rankfold.coordinator.scoring import score
from rankfold.coordinator.windows import check_vocabulary, load_windows
from rankfold.data import SELF, Source, as_source
from rankfold.errors import InputError
from rankfold.inference.subject import Subject, start_engine
from rankfold.inference.tasks import Tasks
from rankfold.job import Cluster, Job
from rankfold.models.sequences import Sequences
from rankfold.progress import Progress
from rankfold.storage.output import Output
from rankfold.storage.store import Store

Corpora = dict[str, Sequences]


@dataclass(frozen=True)
class Exam:
    """What to measure."""

    data: Sequence[str | Source] = ()
    length: int | None = None
    samples: int | None = None
    reference: Subject | None = None
    tasks: Tasks | None = None

    def corpora(self, subject: Subject) -> Corpora:
        length = window_length("--length", self.length, subject.structure)
        corpora = {s.name: subject.reader.first(s, length, self.samples) for s in map(as_source, self.data)}
        for sequences in corpora.values():
            check_vocabulary(sequences.tokens, subject.structure)
        return corpora


def _check_reference(subject: Subject, reference: Subject, corpora: Corpora) -> None:
    if not corpora:
        raise InputError("--reference compares predictions on text; give --data")
    sizes = subject.structure.vocabulary, reference.structure.vocabulary
    if sizes[0] != sizes[1] or subject.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        raise InputError(
            f"--reference: {reference.checkpoint.source.name} has another vocabulary, so its predictions "
            "cannot be compared; name the model that this one was made from"
        )
    window_length("--reference", next(iter(corpora.values())).length, reference.structure)


def measure(engine: Engine, subject: Subject, exam: Exam, corpora: Corpora) -> dict[str, Any]:
    """Each measure of text maps the corpora to values; `tasks` maps each task to its metrics."""
    own, reference = (engine, subject.checkpoint, subject.structure), exam.reference
    result: dict[str, Any] = {"perplexity": {}}
    if reference:
        _check_reference(subject, reference, corpora)
    if corpora:
        other = (reference.checkpoint, reference.structure) if reference else None
        for name, scores in engine.persist(partial(score, *own, corpora, other)).items():
            for key, value in asdict(scores).items():
                if isinstance(value, float):
                    result.setdefault(key, {})[name] = value
    if exam.tasks:
        result["tasks"] = exam.tasks.score(engine, subject)
    return result


def score_checkpoint(
    subject: Subject, exam: Exam, cluster: Cluster, corpora: Corpora | None = None
) -> dict[str, Any]:
    corpora = corpora or exam.corpora(subject)
    with start_engine(cluster, subject, *filter(None, [exam.reference])) as engine:
        return measure(engine, subject, exam, corpora)


def _held_out(job: Job) -> Corpora:
    """Drawn again as the job drew it. Only text that the model wrote itself needs the store."""
    plan, store, model = Plan(job), Store(job.store_location), ""
    with ExitStack() as stack:
        if any(source.path == SELF for source in job.calibration.sources):
            store.create()
            stack.enter_context(store.exclusive())
            model = model_key(store, plan.checkpoint)
        in_flight = partial(object_bytes, plan.workload(torch.float32))
        engine = stack.enter_context(Engine(job.cluster, store, in_flight, Progress()))
        return load_windows(plan, engine, store, model).evaluation


def score_job(job: Job, exam: Exam) -> list[dict[str, Any]]:
    """Where the exam names no text, the job's own evaluation text serves."""
    for location in job.outputs:
        if not Output(location).is_finished():
            raise InputError(f"output: {location} holds no finished checkpoint; run the job first")
    results = []
    corpora = _held_out(job) if job.evaluation and not exam.data else None
    for location in job.outputs:
        with Output(location).folder.on_disk(job.cluster.scratch) as path:
            subject = Subject(str(path), job.trust_remote_code)
            results.append({"model": location} | score_checkpoint(subject, exam, job.cluster, corpora))
    return results
