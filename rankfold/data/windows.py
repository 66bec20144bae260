"""The sequences that a job calibrates on and is judged on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankfold.config.job import Job
from rankfold.config.sources import HELD_OUT_WINDOWS, SELF, WeightedSource
from rankfold.data.reader import Reader
from rankfold.data.sequences import Sequences
from rankfold.data.text import Text, log_source
from rankfold.data.tokenizer_check import check_copied_files
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Structure

DEFAULT_LENGTH = 2048
HELD_OUT = "held-out"
_OVERLAP_RUN = 32


@dataclass(frozen=True)
class Windows:
    calibration: Sequences
    guard: Sequences  # decides whether a `refine` step is kept, so nothing is fitted to it
    evaluation: dict[str, Sequences]
    text: Text


def window_length(field: str, asked: int | None, structure: Structure) -> int:
    if asked and structure.context and asked > structure.context:
        raise InputError(f"{field}: {asked} is beyond the model's context of {structure.context} tokens")
    return asked or min(DEFAULT_LENGTH, structure.context or DEFAULT_LENGTH)


def guard_count(job: Job) -> int:
    return math.ceil(job.calibration.samples / 8) if job.refine else 0


def check_vocabulary(windows: Tensor, structure: Structure) -> None:
    if int(windows.max()) >= structure.vocabulary:
        raise InputError(
            f"model: its tokenizer gives id {int(windows.max())}, beyond its {structure.vocabulary} words"
        )


def _apportion(total: int, sources: list[WeightedSource]) -> list[int]:
    """Whole numbers in the proportion of the weights, by largest remainder."""
    weight = sum(Fraction(source.weight) for source in sources)
    quotas = [total * Fraction(source.weight) / weight for source in sources]
    rounded_up = sorted(range(len(quotas)), key=lambda i: -(quotas[i] % 1))[: total - sum(map(int, quotas))]
    return [int(quota) + (i in rounded_up) for i, quota in enumerate(quotas)]


def _check_mix(sources: list[WeightedSource], counts: list[int]) -> None:
    owners: dict[object, WeightedSource] = {}
    for source, count in zip(sources, counts, strict=True):
        if not count:
            raise InputError(
                f"calibration.data: {source.name} gets none of the {sum(counts)} windows; "
                "raise its `weight` or `calibration.samples`"
            )
        # Each source is drawn on its own, so one could hold out text that the other calibrates on.
        for place in {file.resolve() for file in source.files()} if source.is_local else [source.path]:
            owner = owners.setdefault((place, source.config, source.split, source.column), source)
            if owner is not source:
                raise InputError(
                    f"calibration.data: {owner.name} and {source.name} both hold {place}; "
                    "name it once, and give it a larger `weight`"
                )


def _mixed(parts: Sequence[Sequences], seed: int) -> Sequences:
    """Shuffled, so that any run of windows is a mix too."""
    windows = Sequences.join(parts)
    return (
        windows
        if len(parts) == 1
        else windows[np.random.default_rng(seed).permutation(len(windows)).tolist()]
    )


def _draw(
    job: Job, length: int, reader: Reader, own: Callable[[list[range]], list[Tensor]], spare: int
) -> list[Sequences]:
    """The calibration windows, the guard's, and up to `spare` others."""
    calibration = job.calibration
    sources, seed = calibration.sources, calibration.seed
    counts, guards, spares = (_apportion(n, sources) for n in (calibration.samples, guard_count(job), spare))
    _check_mix(sources, counts)
    parts = {}
    # Files come first: they may be refused, and sampling from the model is slow.
    for i in sorted(range(len(sources)), key=lambda i: sources[i].path == SELF):
        if sources[i].path == SELF:
            ends = pairwise(accumulate([0, counts[i], guards[i], spares[i]]))
            parts[i] = [Sequences(tokens) for tokens in own([range(*both) for both in ends])]
            log_source(
                sources[i], "written by the model", reader.text.tokenizer, parts[i][0].tokens[0].tolist()
            )
        else:
            drawn, others = reader.draw(sources[i], length, counts[i], seed, guards[i] + spares[i])
            parts[i] = [drawn, others[: guards[i]], others[guards[i] :]]
    return [_mixed(kind, seed) for kind in zip(*(parts[i] for i in range(len(sources))), strict=True)]


def _recut(held_out: Sequences, text: Text, length: int, wanted: int) -> Sequences:
    """Up to `wanted` held-out sequences at the evaluation's length. Rows with images keep their share."""
    if length == held_out.length:
        return held_out[:wanted]
    if (
        longest := max((sample.extent.length for sample in held_out.image_samples.values()), default=0)
    ) > length:
        raise InputError(f"evaluation.length: a held-out row with images takes {longest} tokens; raise it")
    windows = text.cut(held_out.windows()[:, len(text.prefix) :].flatten(), length, single_bos=True)
    image_samples = max(wanted * len(held_out.image_samples) // max(1, len(held_out)), wanted - len(windows))
    return Sequences.join([held_out.only_images(length)[:image_samples], Sequences(windows)])[:wanted]


def load_windows(
    job: Job,
    checkpoint: Checkpoint,
    structure: Structure,
    own_samples: Callable[[Any, list[range]], list[Tensor]],
) -> Windows:
    """`own_samples` has the model write the numbered windows of `data: self`, given its tokenizer."""
    calibration = job.calibration
    drawn_length = window_length("calibration.length", calibration.length, structure)
    reader = Reader(checkpoint, job.trust_remote_code)
    check_copied_files(checkpoint, reader.text.tokenizer, job.trust_remote_code)
    text, evaluation, spare, length = reader.text, {}, 0, drawn_length
    if job.evaluation is not None:
        length = window_length("evaluation.length", job.evaluation.length or drawn_length, structure)
        evaluation = {
            source.name: reader.first(source, length, job.evaluation.samples)
            for source in job.evaluation.sources
        }
        wanted = job.evaluation.samples or HELD_OUT_WINDOWS
        if not evaluation:
            spare = -(-wanted * (length - len(text.prefix)) // (drawn_length - len(text.prefix)))
            # A row with images cannot be cut into several.
            spare = max(spare, wanted * checkpoint.blueprint.sees)

    drawn, guard, held_out = _draw(job, drawn_length, reader, partial(own_samples, text.tokenizer), spare)
    if guard_count(job) and not len(guard):
        raise InputError(
            f"refine: it is judged on further windows, and calibration takes all {len(drawn)} of them; "
            "lower `calibration.samples`, or add text"
        )
    if spare:
        evaluation[HELD_OUT] = _recut(held_out, text, length, wanted)
        if not len(evaluation[HELD_OUT]):
            names = ", ".join(source.name for source in calibration.sources)
            raise InputError(
                f"evaluation: calibration takes {len(drawn)} windows of {names} and leaves too few to hold "
                "out; lower `calibration.samples`, name `evaluation.data`, or set `evaluation: null`"
            )
    for sequences in (Sequences.join([drawn, guard]), *evaluation.values()):
        check_vocabulary(sequences.tokens, structure)
    return Windows(drawn, guard, evaluation, text)


def _shared_runs(windows: Tensor, calibration: Tensor) -> float:
    """The share of runs of 32 tokens in `windows` that also stand in `calibration`."""
    if not (len(windows) and len(calibration)):
        return 0
    run = min(_OVERLAP_RUN, windows.shape[1], calibration.shape[1])
    multipliers = torch.randint(1 << 62, (run,), generator=torch.Generator().manual_seed(0))

    def hashes(rows: Tensor, step: int) -> Tensor:
        return torch.cat([(row.unfold(0, run, step) * multipliers).sum(1) for row in rows])

    return float(torch.isin(hashes(windows, run), hashes(calibration, 1)).double().mean())


def overlap(sequences: Sequences, calibration: Sequences) -> float:
    """The share of `sequences` that calibration has seen. A row with images counts whole or not at all."""
    seen, windows = {sample.digest for sample in calibration.image_samples.values()}, sequences.windows()
    image_samples = sum(sample.digest in seen for sample in sequences.image_samples.values())
    return (image_samples + len(windows) * _shared_runs(windows, calibration.windows())) / len(sequences)
