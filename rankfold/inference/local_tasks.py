"""The papers' nine tasks over local files: the harness's own prompts and metrics, with the data replaced."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankfold.config.section import suggest
from rankfold.data.lines import read_lines
from rankfold.errors import InputError

Row = dict[str, Any]


@dataclass(frozen=True)
class LocalTask:
    definition: str  # the harness's file
    fields: tuple[str, ...]
    few_shot: bool = False  # whether it draws examples from a train file


_ARC = ("question", "choices", "answerKey")
LOCAL_TASKS = {
    "arc_easy": LocalTask("arc/arc_easy.yaml", _ARC),
    "arc_challenge": LocalTask("arc/arc_challenge.yaml", _ARC),
    "piqa": LocalTask("piqa/piqa.yaml", ("goal", "sol1", "sol2", "label")),
    "hellaswag": LocalTask(
        "hellaswag/hellaswag.yaml", ("activity_label", "ctx_a", "ctx_b", "endings", "label")
    ),
    "winogrande": LocalTask("winogrande/default.yaml", ("sentence", "option1", "option2", "answer")),
    "openbookqa": LocalTask("openbookqa/openbookqa.yaml", ("question_stem", "choices", "answerKey")),
    "mathqa": LocalTask("mathqa/mathqa.yaml", ("Problem", "options", "correct")),
    "lambada_openai": LocalTask("lambada/lambada_openai.yaml", ("text",)),
    "gsm8k": LocalTask("gsm8k/gsm8k.yaml", ("question", "answer"), few_shot=True),
}
# HellaSwag as the harness leaves it after cleaning the text.
_CLEANED = ("query", "choices", "gold")


def _file(folder: Path, name: str, train: bool) -> Path:
    files = [p for p in sorted(folder.glob(f"{name}*.jsonl")) if p.name.startswith(f"{name}_train") == train]
    if not files:
        raise InputError(f"task data: {folder} holds no {name}_{'train' if train else 'test'}.jsonl")
    if len(files) > 1:
        raise InputError(f"task data: both {files[0]} and {files[1].name} could be meant; keep one there")
    return files[0]


def _rows(path: Path, schemas: list[tuple[str, ...]]) -> list[Row]:
    """The first row chooses among the schemas."""
    rows = []
    for place, line in read_lines(path, "task data"):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"{place} is not JSON") from None
        fitting = [s for s in schemas if isinstance(row, dict) and all(row.get(key) is not None for key in s)]
        if not fitting:
            raise InputError(f"{place} needs the fields {' or '.join(', '.join(s) for s in schemas)}")
        schemas = fitting[:1]
        rows.append({key: row[key] for key in schemas[0]})
    return rows


def local_task(name: str, folder: Path) -> dict[str, Any]:
    """The harness's configuration of that task, over the items in `folder`."""
    import lm_eval.tasks
    from datasets import Dataset, DatasetDict
    from lm_eval.tasks._yaml_loader import load_yaml

    if name not in LOCAL_TASKS:
        raise InputError(f"tasks: a folder of items cannot serve `{name}`; {suggest(name, LOCAL_TASKS)}")
    if not folder.is_dir():
        raise InputError(f"task data: {folder} is not a folder")
    task = LOCAL_TASKS[name]
    schemas = [task.fields, _CLEANED] if name == "hellaswag" else [task.fields]
    splits = {
        split: _rows(_file(folder, name, split == "train"), schemas)
        for split in (("test", "train") if task.few_shot else ("test",))
    }
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / task.definition) | {
        "custom_dataset": lambda **_: DatasetDict({s: Dataset.from_list(rows) for s, rows in splits.items()}),
        "test_split": "test",
        "validation_split": None,
        "training_split": "train" if task.few_shot else None,
    }
    cleaned = tuple(splits["test"][0]) == _CLEANED
    return config | ({"process_docs": None, "doc_to_target": "gold"} if cleaned else {})
