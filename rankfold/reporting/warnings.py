"""What a reader must be told about a result: lost quality and its remedies, guards, untouched weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rankfold.config.units import show_bytes
from rankfold.reporting.report import Matrix, Quality, Report, Score, TaskQuality

# Much quality is lost at this ratio of perplexities, the KL that equals it, or this fall in accuracy.
_RATIO = 1.5
_KL = math.log(_RATIO)
_ACCURACY = 0.1
_OVERLAP = 0.01
_PAPERS_SAMPLES, _PAPERS_LENGTH = 256, 2048


@dataclass(frozen=True)
class Warnings:
    """`losses` and `cautions` are plain text. `remedies` hold no text of the user's, and `code` spans."""

    losses: list[str]
    remedies: list[str]
    cautions: list[str]


def _loss(quality: Quality) -> str | None:
    signs = []
    if quality.ratio >= _RATIO:
        signs.append(f"perplexity is {quality.ratio:.2f} times the dense model's")
    elif quality.kl is not None and quality.kl >= _KL:
        signs.append(f"the KL from the dense model is {quality.kl:.2f} nats a token")
    before, after = quality.dense_accuracy, quality.accuracy
    if before is not None and after is not None and round(before - after, 9) >= _ACCURACY:
        signs.append(f"accuracy fell from {before:.1%} to {after:.1%}")
    return ", and ".join(signs) or None


def accuracies(report: Report) -> dict[str, Score]:
    """Those of the corpora's questions, and those of the tasks."""
    found = {
        name: Score(dense=quality.dense_accuracy, compressed=quality.accuracy)
        for name, quality in report.perplexity.items()
        if quality.dense_accuracy is not None and quality.accuracy is not None
    }
    for name, task in report.tasks.items():
        found |= {f"{name} ({metric})": score for metric, score in task.accuracies.items()}
    return found


def _task_loss(task: TaskQuality) -> str | None:
    """A few items can differ by many points, so the fall must also be beyond its noise."""
    for metric, score in task.accuracies.items():
        if round(-score.change, 9) >= max(_ACCURACY, 2 * (score.change_stderr or 0)):
            return f"{metric} fell from {score.dense:.1%} to {score.compressed:.1%}"
    return None


def _losses(report: Report) -> list[str]:
    if not report.perplexity and (report.predicted_kl or 0) >= _KL:
        return [
            f"Much quality may be lost: nothing was measured, but the allocator estimates a KL of "
            f"{report.predicted_kl:.2f} nats a token."
        ]
    found = [(name, _loss(quality)) for name, quality in report.perplexity.items()]
    found += [(name, _task_loss(task)) for name, task in report.tasks.items()]
    return [f"Much quality is lost on {name}: {loss}." for name, loss in found if loss]


def _steps_to_auto_precision(report: Report) -> str:
    """`size` brings `precision: auto` with it, unless the job names another precision."""
    job = report.job
    steps = {
        "A `size` in place of `keep`": not report.size,
        "`precision: auto`": report.size or job["precision"] != "source",
        "`method: auto`": job["method"] != "auto",
        "no `refine`": job["refine"],
    }
    first, *others = (step for step, needed in steps.items() if needed)
    return f"{first}, with {' and '.join(others)}" if others else first


def _budget_remedies(report: Report) -> Iterator[str]:
    job, precision = report.job, report.job["precision"]
    budget = "`size`" if report.size else "`keep`"
    truncated = any(matrix.rank or matrix.kept_shape for matrix in report.matrices.values())
    if job.get("format") == "compressed-tensors":
        yield f"A higher {budget}." if precision == "auto" else "`method: auto` and `precision: auto`."
        if report.untouched.get("embeddings and head", 0) > report.bytes.model_after / 10:
            yield "`targets: [all, embedding]`, where only vLLM must load it: the embedding is now in floats."
        yield "`format: rankfold`: it can also drop ranks and channels, and pack any embedding."
        return
    if precision not in ("source", "auto") and not truncated:
        finer = "int8" if precision == "int4" else "source"
        finer = "auto" if report.size and job["method"] == "auto" and not job["refine"] else finer
        yield f"`precision: {finer}` and a higher {budget}: nothing is truncated, so rounding is the cause."
        return
    if precision != "auto":
        yield f"{_steps_to_auto_precision(report)}: ranks, channels and bit widths then share the same bytes."
    yield f"A higher {budget}" + (" or `kv_keep`." if job.get("kv_keep") else ".")
    if not job["refine"] and precision not in ("int4", "auto"):
        yield "`refine: true`: it gains a little, and takes much longer."


def _method_remedies(job: dict[str, Any]) -> Iterator[str]:
    if job["method"] != "auto":
        yield "`method: auto`: at equal precision it loses the least in rankfold's benchmarks."
    elif job["options"]:
        yield "The method's own settings, without `options`."
    if "all" not in (job["targets"] or ["attention" if job["method"] in ("ftc", "seq-svd") else "all"]):
        yield "`targets: all` at the same total size: each matrix then gives up less."


def _data_remedies(job: dict[str, Any]) -> Iterator[str]:
    calibration = job["calibration"]
    if calibration["samples"] * (calibration["length"] or _PAPERS_LENGTH) < _PAPERS_SAMPLES * _PAPERS_LENGTH:
        yield (
            f"More calibration text: this job drew {calibration['samples']} samples, and the papers draw "
            f"{_PAPERS_SAMPLES} of {_PAPERS_LENGTH} tokens (`calibration.samples`, `calibration.length`)."
        )
    if job["evaluation"] and job["evaluation"]["data"]:
        yield "Other text of the kind that suffered, in `calibration.data`: a model loses more outside it."
    if calibration["data"] != "self":
        yield "For a chat model, conversations in `calibration.data`: rows of `messages`, or `self`."


def _asked_damping(matrix: Matrix, recipe: dict[str, Any]) -> float:
    """A one-shot fit records the damping of its narrow side, which may be the output's."""
    m, n = matrix.shape
    if matrix.first_damping:
        return matrix.first_damping
    if recipe["sequential"] or recipe["output_metric"] == "none":
        return recipe["input_damping"]
    if m < n:
        return recipe["output_damping"]
    return max(recipe["input_damping"], recipe["output_damping"] * recipe["residual_gap"])


def _guards_of(matrix: Matrix, recipe: dict[str, Any]) -> Iterator[tuple[str, str]]:
    asked = _asked_damping(matrix, recipe)
    if matrix.guard_retries:
        end = "the identity metric" if matrix.damping is None else f"damping {matrix.damping:g}"
        yield "The stability guard refitted", f"retries: {matrix.guard_retries}, ending at {end}"
    elif matrix.damping is not None and matrix.damping > asked:
        yield "A failed Cholesky factorisation raised the damping of", f"from {asked:g} to {matrix.damping:g}"
    if matrix.refined is False:
        yield "Refinement did not help on held-out windows, and was dropped for", ""


def guards(report: Report) -> dict[str, dict[str, str]]:
    """A sentence for each guard that fired, with the details for each matrix."""
    fired: dict[str, dict[str, str]] = {}
    for name, matrix in report.matrices.items():
        for guard, detail in _guards_of(matrix, report.recipe):
            fired.setdefault(guard, {})[name] = detail
    return {
        f"{guard} {len(found)} {'matrix' if len(found) == 1 else 'matrices'}.": found
        for guard, found in fired.items()
    }


def loops(report: Report) -> list[str]:
    if not (
        count := sum(sample.compressed_repeats and not sample.dense_repeats for sample in report.samples)
    ):
        return []
    return [
        f"The compressed model repeats itself in {count} of {len(report.samples)} greedy samples, "
        "where the dense model does not."
    ]


def starved(report: Report) -> list[str]:
    # Both banks of a layer count the same experts.
    banks = {name.rpartition(".")[0]: own for name, own in report.matrices.items() if own.experts}.values()
    if not (count := sum(bank.starved_experts or 0 for bank in banks)):
        return []
    experts, idle = sum(bank.experts or 0 for bank in banks), sum(bank.idle_experts or 0 for bank in banks)
    return [
        f"{count} of {experts} routed experts were chosen by fewer calibration tokens than they have inputs, "
        f"and {idle} by none. More text, or more varied text, would fit them better."
    ]


def warnings_of(report: Report) -> Warnings:
    losses = _losses(report)
    remedies = [*_method_remedies(report.job), *_budget_remedies(report), *_data_remedies(report.job)]
    overlaps = [
        f"{quality.calibration_overlap:.0%} of {name} is also calibration text, so its perplexity flatters."
        for name, quality in report.perplexity.items()
        if quality.calibration_overlap >= _OVERLAP
    ]
    return Warnings(
        losses, remedies if losses else [], [*loops(report), *overlaps, *starved(report), *guards(report)]
    )


def untouched_sentence(untouched: dict[str, int], model_bytes: int) -> str:
    """Empty if nothing is known to be untouched."""
    kinds = sorted(((size, kind) for kind, size in untouched.items() if size), reverse=True)
    if not kinds:
        return ""
    total, parts = sum(untouched.values()), ", ".join(f"{kind} {show_bytes(size)}" for size, kind in kinds)
    return f"{total / model_bytes:.1%} of the model ({show_bytes(total)}) is left untouched: {parts}."
