"""The token windows that a job calibrates on and is judged on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.coordinator.plan import Plan, window_length
from rankfold.errors import InputError
from rankfold.models.sampling import sample_windows
from rankfold.models.structure import Structure
from rankfold.models.text import Text
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Artifact, Store
from rankfold.units import show_bytes
from rankfold.workers.host import describe_host

HELD_OUT = "held-out"
_HELD_OUT_WINDOWS = 32
_OVERLAP_RUN = 32


@dataclass(frozen=True)
class Windows:
    calibration: Tensor
    evaluation: dict[str, Tensor]


def check_vocabulary(windows: Tensor, structure: Structure) -> Tensor:
    if int(windows.max()) >= structure.vocabulary:
        raise InputError(
            f"model: its tokenizer gives id {int(windows.max())}, beyond its {structure.vocabulary} words"
        )
    return windows


def _own_samples(plan: Plan, text: Text, store: Store, model: str, sequences: range) -> Tensor:
    job, tokenizer = plan.job, text.tokenizer
    start = next((id for id in (tokenizer.bos_token_id, tokenizer.eos_token_id) if id is not None), None)
    if start is None:
        raise InputError(
            "calibration.data: `self` needs a tokenizer with a BOS or EOS token; give a text file"
        )

    def sample() -> Artifact:
        host = describe_host(torch.device("cuda" if torch.cuda.is_available() else "cpu"), None)
        needed = 2 * plan.model_bytes * (1 if host.device_memory else 4 // plan.dtype.itemsize)
        if needed > (room := min(job.cluster.memory or host.memory, host.device_memory or host.memory)):
            raise InputError(
                f"calibration.data: `self` loads the whole model, which needs {show_bytes(needed)} of the "
                f"{show_bytes(room)} there are; give a text file"
            )
        folder = str(plan.checkpoint.source.folder)
        windows = sample_windows(
            folder, job.trust_remote_code, start, sequences, plan.length, job.calibration.seed
        )
        return Artifact({"tokens": windows})

    settings = [start, sequences.start, sequences.stop, plan.length, job.calibration.seed]
    return store.cached(artifact_key("tokens", model=model, settings=settings), sample).tensors["tokens"]


def load_windows(plan: Plan, store: Store, model: str) -> Windows:
    job, calibration = plan.job, plan.job.calibration
    text = Text(plan.checkpoint.source.folder, job.trust_remote_code)
    evaluation, spare, length = {}, 0, plan.length
    if job.evaluation is not None:
        length = window_length("evaluation.length", job.evaluation.length or plan.length, plan.structure)
        evaluation = {
            data: text.first_windows(data, length, job.evaluation.samples) for data in job.evaluation.data
        }
        wanted = job.evaluation.samples or _HELD_OUT_WINDOWS
        spare = (
            0 if evaluation else -(-wanted * (length - len(text.prefix)) // (plan.length - len(text.prefix)))
        )

    samples = calibration.samples
    if calibration.data == "self":
        drawn = _own_samples(plan, text, store, model, range(samples))
        held_out = (
            _own_samples(plan, text, store, model, range(samples, samples + spare)) if spare else drawn[:0]
        )
    else:
        drawn, held_out = text.draw(calibration.data, plan.length, samples, calibration.seed, spare)
    if spare:
        evaluation[HELD_OUT] = text.cut(held_out[:, len(text.prefix) :].flatten(), length)[:wanted]
        if not len(evaluation[HELD_OUT]):
            raise InputError(
                f"evaluation: calibration takes {samples} windows of {calibration.data} and leaves too few to hold "
                "out; lower `calibration.samples`, name `evaluation.data`, or set `evaluation: null`"
            )
    for windows in (drawn, *evaluation.values()):
        check_vocabulary(windows, plan.structure)
    return Windows(drawn, evaluation)


def overlap(windows: Tensor, calibration: Tensor) -> float:
    """The share of runs of 32 tokens in `windows` that also stand in `calibration`."""
    run = min(_OVERLAP_RUN, windows.shape[1], calibration.shape[1])
    multipliers = torch.randint(1 << 62, (run,), generator=torch.Generator().manual_seed(0))

    def hashes(rows: Tensor, step: int) -> Tensor:
        return torch.cat([(row.unfold(0, run, step) * multipliers).sum(1) for row in rows])

    return float(torch.isin(hashes(windows, run), hashes(calibration, 1)).double().mean())
