"""The token windows that a job calibrates on and is judged on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from rankfold.coordinator.engine import Engine
from rankfold.coordinator.own_samples import own_samples
from rankfold.coordinator.plan import Plan, window_length
from rankfold.data import SELF, Share
from rankfold.errors import InputError
from rankfold.models.structure import Structure
from rankfold.models.text import Text
from rankfold.storage.store import Store

HELD_OUT = "held-out"
_HELD_OUT_WINDOWS = 32
_OVERLAP_RUN = 32


@dataclass(frozen=True)
class Windows:
    calibration: Tensor
    guard: Tensor  # on which `refine` is judged. Nothing is fitted to them, or the first fit would always win
    evaluation: dict[str, Tensor]


def check_vocabulary(windows: Tensor, structure: Structure) -> Tensor:
    if int(windows.max()) >= structure.vocabulary:
        raise InputError(
            f"model: its tokenizer gives id {int(windows.max())}, beyond its {structure.vocabulary} words"
        )
    return windows


def _apportion(total: int, sources: list[Share]) -> list[int]:
    """Whole numbers in the proportion of the weights, by largest remainder."""
    weight = sum(Fraction(source.weight) for source in sources)
    quotas = [total * Fraction(source.weight) / weight for source in sources]
    rounded_up = sorted(range(len(quotas)), key=lambda i: -(quotas[i] % 1))[: total - sum(map(int, quotas))]
    return [int(quota) + (i in rounded_up) for i, quota in enumerate(quotas)]


def _check_mix(sources: list[Share], counts: list[int]) -> None:
    owners: dict[object, Share] = {}
    for source, count in zip(sources, counts, strict=True):
        if not count:
            raise InputError(
                f"calibration.data: {source.name} gets none of the {sum(counts)} windows; "
                "raise its `weight` or `calibration.samples`"
            )
        # Sources are drawn from apart, so one would hold out what the other calibrates on.
        for place in {file.resolve() for file in source.files()} if source.is_local else [source.path]:
            owner = owners.setdefault((place, source.config, source.split, source.column), source)
            if owner is not source:
                raise InputError(
                    f"calibration.data: {owner.name} and {source.name} both hold {place}; "
                    "name it once, and give it a larger `weight`"
                )


def _mixed(parts: Sequence[Tensor], seed: int) -> Tensor:
    """Shuffled, so that any run of windows is a mix too."""
    windows = torch.cat(list(parts))
    if len(parts) == 1:
        return windows
    return windows[torch.from_numpy(np.random.default_rng(seed).permutation(len(windows)))]


def _draw(plan: Plan, text: Text, own: Callable[[range], Tensor], spare: int) -> list[Tensor]:
    """The calibration windows, the guard's, and up to `spare` others."""
    calibration = plan.job.calibration
    sources, seed = calibration.sources, calibration.seed
    counts, guards, spares = (
        _apportion(n, sources) for n in (calibration.samples, plan.guard_windows, spare)
    )
    _check_mix(sources, counts)
    parts = {}
    # Files come first: they may be refused, and sampling from the model is slow.
    for i in sorted(range(len(sources)), key=lambda i: sources[i].path == SELF):
        if sources[i].path == SELF:
            ends = pairwise(accumulate([0, counts[i], guards[i], spares[i]]))
            none = torch.empty(0, plan.length, dtype=torch.int32)
            parts[i] = [own(range(start, stop)) if stop > start else none for start, stop in ends]
        else:
            drawn, others = text.draw(sources[i], plan.length, counts[i], seed, guards[i] + spares[i])
            parts[i] = [drawn, others[: guards[i]], others[guards[i] :]]
    return [_mixed(kind, seed) for kind in zip(*(parts[i] for i in range(len(sources))), strict=True)]


def load_windows(plan: Plan, engine: Engine, store: Store, model: str) -> Windows:
    job, calibration = plan.job, plan.job.calibration
    text = Text(plan.checkpoint.source.folder, job.trust_remote_code)
    evaluation, spare, length = {}, 0, plan.length
    if job.evaluation is not None:
        length = window_length("evaluation.length", job.evaluation.length or plan.length, plan.structure)
        evaluation = {
            source.name: text.first_windows(source, length, job.evaluation.samples)
            for source in job.evaluation.sources
        }
        wanted = job.evaluation.samples or _HELD_OUT_WINDOWS
        spare = (
            0 if evaluation else -(-wanted * (length - len(text.prefix)) // (plan.length - len(text.prefix)))
        )

    drawn, guard, held_out = _draw(
        plan, text, partial(own_samples, plan, engine, store, model, text.tokenizer), spare
    )
    if plan.guard_windows and not len(guard):
        raise InputError(
            f"refine: it is judged on further windows, and calibration takes all {len(drawn)} of them; "
            "lower `calibration.samples`, or add text"
        )
    if spare:
        tokens = held_out[:, len(text.prefix) :].flatten()
        evaluation[HELD_OUT] = text.cut(tokens, length, single_bos=length != plan.length)[:wanted]
        if not len(evaluation[HELD_OUT]):
            names = ", ".join(source.name for source in calibration.sources)
            raise InputError(
                f"evaluation: calibration takes {len(drawn)} windows of {names} and leaves too few to hold "
                "out; lower `calibration.samples`, name `evaluation.data`, or set `evaluation: null`"
            )
    for windows in (torch.cat([drawn, guard]), *evaluation.values()):
        check_vocabulary(windows, plan.structure)
    return Windows(drawn, guard, evaluation)


def overlap(windows: Tensor, calibration: Tensor) -> float:
    """The share of runs of 32 tokens in `windows` that also stand in `calibration`."""
    run = min(_OVERLAP_RUN, windows.shape[1], calibration.shape[1])
    multipliers = torch.randint(1 << 62, (run,), generator=torch.Generator().manual_seed(0))

    def hashes(rows: Tensor, step: int) -> Tensor:
        return torch.cat([(row.unfold(0, run, step) * multipliers).sum(1) for row in rows])

    return float(torch.isin(hashes(windows, run), hashes(calibration, 1)).double().mean())
