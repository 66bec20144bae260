"""Text that the model writes itself, as calibration data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankfold.cluster.engine import Engine
from rankfold.data.windows import Windows, load_windows
from rankfold.errors import InputError
from rankfold.inference.generation import Prompt, generate
from rankfold.planning.plan import Plan
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Artifact, Store
from rankfold.workers.stages.generate import Sampling


def own_samples(
    plan: Plan, engine: Engine, store: Store, model_key: str, tokenizer: Any, sequences: range
) -> Tensor:
    """Samples at temperature 1 from the whole vocabulary, and goes on past the end of a text."""
    start = next((id for id in (tokenizer.bos_token_id, tokenizer.eos_token_id) if id is not None), None)
    if start is None:
        raise InputError(
            "calibration.data: `self` needs a tokenizer with a BOS or EOS token; give a text file"
        )
    if start >= plan.structure.vocabulary:
        raise InputError(
            f"model: its tokenizer gives id {start}, beyond its {plan.structure.vocabulary} words"
        )
    sampling = Sampling(temperature=1.0, seed=plan.job.calibration.seed)

    def sample() -> Artifact:
        prompts = [Prompt(number, [start], plan.length - 1) for number in sequences]
        written = generate(engine, plan.checkpoint, plan.structure, prompts, sampling, label="write samples")
        windows = torch.tensor([[start, *tokens] for tokens in written], dtype=torch.int32)
        return Artifact({"tokens": windows.view(-1, plan.length)})

    settings = [start, sequences.start, sequences.stop, plan.length, sampling.seed]
    return store.cached(artifact_key("tokens", model=model_key, settings=settings), sample).tensors["tokens"]


def job_windows(plan: Plan, engine: Engine, store: Store, model_key: Callable[[], str]) -> Windows:
    """`model_key` reads the weights, so it is called only for `data: self`."""

    def own(tokenizer: Any, sequences: range) -> Tensor:
        return own_samples(plan, engine, store, model_key(), tokenizer, sequences)

    return load_windows(plan.job, plan.checkpoint, plan.structure, own)
