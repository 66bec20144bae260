"""Evaluate: the exported files against their source, in scores and in what they write."""

import logging
from dataclasses import asdict
from functools import partial

import torch

from rankfold.cluster.digests import model_key
from rankfold.coordinator.context import Context
from rankfold.coordinator.keys import sequences_digest
from rankfold.data.windows import check_vocabulary, overlap
from rankfold.errors import InputError
from rankfold.inference.generation import Prompt, generate
from rankfold.inference.scoring import Scores, score
from rankfold.models.checkpoint import Checkpoint
from rankfold.reporting.report import Quality, Sample
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Artifact
from rankfold.workers.stages.generate import Sampling

log = logging.getLogger(__name__)

# Not taken from the user's data, because reports are published with their checkpoints.
_PROMPTS = ("The three primary colours are", "Why do the seasons change?", "Once upon a time, a young fox")
_SAMPLE_TOKENS = 32


def _qualities(context: Context, exported: Checkpoint) -> dict[str, Quality]:
    plan, corpora = context.plan, context.windows.evaluation

    def measure() -> Artifact:
        found = score(context.engine, exported, plan.structure, corpora, (plan.checkpoint, plan.structure))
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
            drift=[round(value, 5) for value in scores.drift],
            dense_accuracy=scores.reference_accuracy,
            accuracy=scores.accuracy,
        )
    return qualities


def _samples(context: Context, exported: Checkpoint) -> list[Sample]:
    plan, text = context.plan, context.windows.text
    ends = text.end_tokens(plan.checkpoint.blueprint.config)
    starts = [text.prompt(prompt) for prompt in _PROMPTS]
    if max(map(len, starts)) + _SAMPLE_TOKENS > (plan.structure.context or 1 << 30):
        raise InputError("the model's context is too short")
    check_vocabulary(torch.tensor(max(map(max, starts))), plan.structure)
    prompts = [Prompt(number, tokens, _SAMPLE_TOKENS) for number, tokens in enumerate(starts)]

    def write(checkpoint: Checkpoint) -> Artifact:
        own = (context.engine, checkpoint, plan.structure, prompts, Sampling())
        written = generate(*own, lambda tokens: tokens[-1] in ends, "write samples", resident=True)
        return Artifact(facts={"tokens": written})

    texts = []
    for checkpoint in (plan.checkpoint, exported):
        settings = [starts, sorted(ends), _SAMPLE_TOKENS]
        key = artifact_key("samples", model=model_key(context.store, checkpoint), settings=settings)
        texts.append(map(text.decode, context.store.cached(key, partial(write, checkpoint)).facts["tokens"]))
    return [Sample(prompt=p, dense=d, compressed=c) for p, d, c in zip(_PROMPTS, *texts, strict=True)]


def evaluate(context: Context, output: str) -> tuple[dict[str, Quality], list[Sample]]:
    exported = Checkpoint(output, context.plan.job.trust_remote_code)
    qualities = _qualities(context, exported)
    try:
        return qualities, _samples(context, exported)
    except InputError as error:
        log.info("the report has no samples: %s", error)
        return qualities, []
