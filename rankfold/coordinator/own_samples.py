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
    plan: Plan, engine: Engine, store: Store, model_key: str, tokenizer: Any, parts: list[range]
) -> list[Tensor]:
    """Samples at temperature 1 from the whole vocabulary, and goes on past the end of a text.

    Each part is stored on its own. They are written together, as a step costs little more for more rows.
    """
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
    keys = {
        part: artifact_key(
            "tokens", model=model_key, settings=[start, part.start, part.stop, plan.length, sampling.seed]
        )
        for part in parts
        if part
    }
    if missing := [part for part, key in keys.items() if not store.has(key)]:
        prompts = [Prompt(number, [start], plan.length - 1) for part in missing for number in part]
        written = generate(engine, plan.checkpoint, plan.structure, prompts, sampling, label="write samples")
        windows = torch.tensor([[start, *tokens] for tokens in written], dtype=torch.int32)
        for part, own in zip(missing, windows.split([len(part) for part in missing]), strict=True):
            store.write(keys[part], Artifact({"tokens": own}))
    none = torch.empty(0, plan.length, dtype=torch.int32)
    return [store.read(keys[part]).tensors["tokens"] if part else none for part in parts]


def job_windows(plan: Plan, engine: Engine, store: Store, model_key: Callable[[], str]) -> Windows:
    """`model_key` reads the weights, so it is called only for `data: self`."""

    def own(tokenizer: Any, parts: list[range]) -> list[Tensor]:
        return own_samples(plan, engine, store, model_key(), tokenizer, parts)

    return load_windows(plan.job, plan.checkpoint, plan.structure, own)
