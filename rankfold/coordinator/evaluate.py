"""Evaluate: the exported files against their source, in scores and in what they write."""

import logging
from dataclasses import asdict
from functools import partial

import torch

from rankfold.cluster.digests import model_key
from rankfold.coordinator.context import Context
from rankfold.coordinator.keys import sequences_digest
from rankfold.data.windows import check_vocabulary, overlap
from rankfold.errors import GateError, InputError
from rankfold.inference.generation import Prompt, generate
from rankfold.inference.model_handle import ModelHandle
from rankfold.inference.scoring import Scores, score
from rankfold.inference.task_scores import TaskScores, compare
from rankfold.inference.tasks import Tasks
from rankfold.models.checkpoint import Checkpoint
from rankfold.reporting.report import Quality, Report, Sample, TaskQuality
from rankfold.reporting.samples import clipped, repeats_itself
from rankfold.reporting.verdict import gate_failure
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Artifact
from rankfold.workers.stages.generate import Sampling

log = logging.getLogger(__name__)

# Not taken from the user's data, because reports are published with their checkpoints.
_PROMPTS = ("The three primary colours are", "Why do the seasons change?", "Once upon a time, a young fox")
# Enough for a loop of several sentences to come round twice. A short context gets fewer.
_SAMPLE_TOKENS, _FEWEST_SAMPLE_TOKENS = 128, 32


def _qualities(context: Context, exported: Checkpoint) -> dict[str, Quality]:
    plan, corpora = context.plan, context.windows.evaluation

    def measure() -> Artifact:
        source = plan.checkpoint, plan.structure
        found = score(context.engine, exported, plan.structure, corpora, source, with_drift=True)
        return Artifact(facts={name: asdict(scores) for name, scores in found.items()})

    models = [model_key(context.store, exported), context.keys.model]
    digests = {name: sequences_digest(sequences) for name, sequences in corpora.items()}
    stored = context.store.cached(artifact_key("scores", models=models, corpora=digests), measure).facts
    qualities = {}
    for name, sequences in corpora.items():
        scores = Scores(**stored[name])
        assert scores.reference_perplexity is not None
        qualities[name] = Quality(
            dense=scores.reference_perplexity,
            compressed=scores.perplexity,
            windows=len(sequences),
            image_rows=len(sequences.image_samples),
            length=sequences.length,
            calibration_overlap=overlap(sequences, context.windows.calibration),
            kl=scores.kl,
            top1_agreement=scores.top1_agreement,
            dense_stderr=scores.reference_perplexity_stderr,
            compressed_stderr=scores.perplexity_stderr,
            ratio_stderr=scores.ratio_stderr,
            kl_stderr=scores.kl_stderr,
            drift=[round(value, 5) for value in scores.drift],
            dense_accuracy=scores.reference_accuracy,
            accuracy=scores.accuracy,
        )
    return qualities


def _samples(context: Context, exported: Checkpoint) -> list[Sample]:
    plan, text = context.plan, context.windows.text
    ends = text.end_tokens(plan.checkpoint.blueprint.config)
    starts = [text.prompt(prompt) for prompt in _PROMPTS]
    count = min(_SAMPLE_TOKENS, (plan.structure.context or 1 << 30) - max(map(len, starts)))
    if count < _FEWEST_SAMPLE_TOKENS:
        raise InputError("the model's context is too short")
    check_vocabulary(torch.tensor(max(map(max, starts))), plan.structure)
    prompts = [Prompt(number, tokens, count) for number, tokens in enumerate(starts)]

    def stop(tokens: list[int]) -> bool:
        return tokens[-1] in ends or repeats_itself(tokens)

    def write(checkpoint: Checkpoint) -> Artifact:
        own = (context.engine, checkpoint, plan.structure, prompts, Sampling())
        return Artifact(facts={"tokens": generate(*own, stop, "write samples", resident=True)})

    def written(checkpoint: Checkpoint) -> list[list[int]]:
        settings = [starts, sorted(ends), count]
        key = artifact_key("samples", model=model_key(context.store, checkpoint), settings=settings)
        return context.store.cached(key, partial(write, checkpoint)).facts["tokens"]

    return [
        Sample(
            prompt=prompt,
            dense=clipped(text.decode(dense)),
            compressed=clipped(text.decode(compressed)),
            dense_repeats=repeats_itself(dense),
            compressed_repeats=repeats_itself(compressed),
        )
        for prompt, dense, compressed in zip(
            _PROMPTS, written(plan.checkpoint), written(exported), strict=True
        )
    ]


def score_tasks(context: Context, checkpoint: Checkpoint, tasks: Tasks) -> dict[str, TaskScores]:
    return tasks.score(context.engine, ModelHandle(checkpoint, context.plan.job.trust_remote_code))


def _task_qualities(context: Context, exported: Checkpoint, tasks: Tasks) -> dict[str, TaskQuality]:
    before, after = (score_tasks(context, own, tasks) for own in (context.plan.checkpoint, exported))
    return {
        name: compare(before[name], own) for name, own in after.items() if own.metrics and not own.in_group
    }


def evaluate(context: Context, output: str, report: Report, tasks: Tasks | None) -> None:
    """Fills in what `report` says of quality."""
    exported = Checkpoint(output, context.plan.job.trust_remote_code)
    report.perplexity = _qualities(context, exported)
    report.tasks = _task_qualities(context, exported, tasks) if tasks else {}
    try:
        report.samples = _samples(context, exported)
    except InputError as error:
        log.info("the report has no samples: %s", error)


def check_gate(reports: list[Report]) -> None:
    if failures := [f"{report.output}: {why}" for report in reports if (why := gate_failure(report))]:
        raise GateError(f"evaluation.max_kl: {'; '.join(failures)}. The output is kept", reports)
