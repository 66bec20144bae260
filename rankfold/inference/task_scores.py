"""The harness's results as figures, and the change in them between two models."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankfold.reporting.report import Score, TaskQuality


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None
    items: list[float] | None  # each item's score, where `value` is their mean


@dataclass(frozen=True)
class TaskScores:
    metrics: dict[str, Metric]  # by `metric`, or `metric,filter` where a task has several filters
    items: int | None  # None for a group
    chat: bool
    in_group: bool  # whether a group's scores sum it up


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value)


def _metrics(values: dict[str, Any], samples: list[dict[str, Any]]) -> dict[str, Metric]:
    """The harness writes `metric,filter`, with the filter `none` where a task has only one."""
    metrics = {}
    for key, value in values.items():
        name, _, kind = key.partition(",")
        if not kind or name.endswith("_stderr") or not _is_number(value):
            continue
        error = values.get(f"{name}_stderr,{kind}")
        items = [sample.get(name) for sample in samples if sample["filter"] == kind]
        scores = [float(item) for item in items if item is not None and _is_number(item)]
        is_mean = 0 < len(scores) == len(items) and math.isclose(sum(scores) / len(scores), value)
        metrics[key.removesuffix(",none")] = Metric(
            float(value), float(error or 0) if _is_number(error) else None, scores if is_mean else None
        )
    return metrics


def read_results(results: dict[str, Any], chat: bool) -> dict[str, TaskScores]:
    metrics = {
        name: _metrics(values, results["samples"].get(name, []))
        for name, values in results["results"].items()
    }
    grouped = {
        name for group, names in results["group_subtasks"].items() if metrics.get(group) for name in names
    }
    counts = {name: count["effective"] for name, count in results["n-samples"].items()}
    return {name: TaskScores(own, counts.get(name), chat, name in grouped) for name, own in metrics.items()}


def _change_stderr(before: Metric, after: Metric) -> float | None:
    """Paired by item where it can be. The other way ignores that both met the same items, and errs high."""
    if before.items and after.items and len(before.items) == len(after.items) > 1:
        return float(np.subtract(after.items, before.items).std(ddof=1)) / math.sqrt(len(after.items))
    return None if before.stderr is None or after.stderr is None else math.hypot(before.stderr, after.stderr)


def compare(before: TaskScores, after: TaskScores) -> TaskQuality:
    scores = {
        name: Score(
            dense=old.value,
            compressed=new.value,
            dense_stderr=old.stderr,
            compressed_stderr=new.stderr,
            change_stderr=_change_stderr(old, new),
        )
        for name, new in after.metrics.items()
        if (old := before.metrics.get(name))
    }
    return TaskQuality(items=after.items, chat=after.chat, scores=scores)
