"""The result of `rankfold eval` as text for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType

from rankfold.reporting.figures import Row, Section, asked_how, with_error
from rankfold.reporting.terminal_tables import sectioned_table, unbroken

_TEXT_MEASURES = {
    "perplexity": "perplexity",
    "accuracy": "accuracy",
    "kl": "KL",
    "top1_agreement": "top-1 agreement",
}


def _text_rows(result: dict[str, Any], corpus: str) -> Iterator[Row]:
    def cell(key: str) -> str:
        value, error = (result.get(name, {}).get(corpus) for name in (key, f"{key}_stderr"))
        return "" if value is None else with_error(value, error, ".4f")

    for key, name in _TEXT_MEASURES.items():
        if own := cell(key):
            ratio = cell("ratio") if key == "perplexity" else ""
            yield Row(name, cell(f"reference_{key}"), own, ratio and f"× {ratio}")


def _task_rows(result: dict[str, Any], task: str) -> Iterator[Row]:
    def cell(side: str, key: str, form: str = ".4f") -> str:
        metrics, (metric, comma, kind) = result.get(side, {}).get(task, {}), key.partition(",")
        error = metrics.get(f"{metric}_stderr{comma}{kind}")
        return with_error(metrics[key], error, form) if key in metrics else ""

    for key in result["tasks"][task]:
        if not key.partition(",")[0].endswith("_stderr"):
            yield Row(
                key, cell("reference_tasks", key), cell("tasks", key), cell("task_changes", key, "+.4f")
            )


def summarise_eval(result: dict[str, Any]) -> RenderableType:
    """`result` is what `eval --json` prints for one model."""
    parts = [Section(name, "", [*_text_rows(result, name)]) for name in result["perplexity"]]
    for name, asked in result.get("task_items", {}).items():
        parts.append(Section(name, asked_how(**asked), [*_task_rows(result, name)]))
    compared = "kl" in result or "reference_tasks" in result
    header = Row("", "reference", "model", "change") if compared else Row("", "", "model")
    title = [unbroken(result["model"], "bold")] if "model" in result else []
    errors = any("±" in row.after for part in parts for row in part.rows)
    return Group(*title, sectioned_table(header, parts), *[unbroken("± is one standard error.")] * errors)
