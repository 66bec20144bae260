"""Evaluate: perplexity from a checkpoint's files, one layer at a time on the workers."""

import math
from functools import partial

import torch
from torch import Tensor

from rankfold.coordinator.context import Context
from rankfold.coordinator.engine import Engine
from rankfold.coordinator.keys import model_key
from rankfold.coordinator.plan import window_length
from rankfold.coordinator.resources import Workload, object_bytes
from rankfold.coordinator.windows import check_vocabulary, overlap
from rankfold.errors import RankfoldError
from rankfold.job import Cluster
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Structure, find_structure
from rankfold.models.text import Text
from rankfold.progress import Progress
from rankfold.report import Quality
from rankfold.storage.hashing import artifact_key, tensor_digest
from rankfold.storage.store import Artifact
from rankfold.workers import scoring, sweep


def perplexities(
    engine: Engine, checkpoint: Checkpoint, structure: Structure, corpora: dict[str, Tensor], label: str
) -> dict[str, float]:
    """All corpora go through each layer together, so their windows have one length."""
    pool, tokens = engine.pool, torch.cat(list(corpora.values()))
    dtype = engine.compute_dtype(checkpoint.dtype, gradients=False)
    with engine.stage("evaluate", checkpoint.depth, label) as advance:
        engine.begin(Workload(checkpoint, structure, tokens.shape[1], dtype.itemsize), dtype, tokens)
        for index, weights in engine.walk(checkpoint, range(checkpoint.depth), advance):
            pool.send_all(sweep.forward, index, weights, False)
        shards = pool.fetch(
            pool.call_all(scoring.window_losses, checkpoint.depth, pool.share(checkpoint.head()))
        )
    losses = torch.tensor([loss for shard in shards for loss in shard], dtype=torch.float64)
    results = {}
    for name, part in zip(corpora, losses.split([len(windows) for windows in corpora.values()]), strict=True):
        results[name] = float((part.mean() / (tokens.shape[1] - 1)).exp())
        if not math.isfinite(results[name]):
            raise RankfoldError(f"the loss of {checkpoint.source.name} on {name} is not finite")
    return results


def _stored_perplexities(context: Context, checkpoint: Checkpoint, label: str) -> dict[str, float]:
    corpora = context.windows.evaluation
    digests = {name: tensor_digest(windows) for name, windows in corpora.items()}
    key = artifact_key("perplexity", model=model_key(context.store, checkpoint), corpora=digests)
    measure = partial(perplexities, context.engine, checkpoint, context.plan.structure, corpora, label)
    return context.store.cached(key, lambda: Artifact(facts=measure())).facts


def evaluate(context: Context, output: str) -> dict[str, Quality]:
    if not context.windows.evaluation:
        return {}
    dense = _stored_perplexities(context, context.plan.checkpoint, "evaluate dense")
    exported = Checkpoint(output, context.plan.job.trust_remote_code)
    compressed = _stored_perplexities(context, exported, "evaluate compressed")
    return {
        name: Quality(
            dense=dense[name],
            compressed=compressed[name],
            windows=len(windows),
            length=windows.shape[1],
            calibration_overlap=overlap(windows, context.windows.calibration),
        )
        for name, windows in context.windows.evaluation.items()
    }


def evaluate_checkpoint(
    model: str,
    data: list[str],
    length: int | None,
    samples: int | None,
    cluster: Cluster,
    trust_remote_code: bool,
) -> dict[str, float]:
    checkpoint = Checkpoint(model, trust_remote_code)
    structure = find_structure(checkpoint.blueprint)
    length = window_length("--length", length, structure)
    text = Text(checkpoint.source.folder, trust_remote_code)
    corpora = {name: check_vocabulary(text.first_windows(name, length, samples), structure) for name in data}
    in_flight = partial(object_bytes, Workload(checkpoint, structure, length, 4))
    with Engine(cluster, None, in_flight, Progress()) as engine:
        return engine.persist(lambda: perplexities(engine, checkpoint, structure, corpora, "evaluate"))
