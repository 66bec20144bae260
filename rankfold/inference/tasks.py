"""Loads and scores tasks of lm-evaluation-harness, an extra that is imported only when it is needed."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy as np

from rankfold.cluster.engine import Engine
from rankfold.config.sources import Evaluation, is_task_file
from rankfold.errors import InputError
from rankfold.inference.local_tasks import LOCAL_TASKS, local_task
from rankfold.inference.model_handle import ModelHandle
from rankfold.inference.task_scores import TaskScores, read_results

# The harness's own defaults, so that few-shot examples are the ones that it would draw.
_SEED, _OTHER_SEED = 0, 1234
_BOOTSTRAP_ROUNDS = 1000


@contextmanager
def _in_harness(doing: str) -> Iterator[None]:
    """Its failures come from task files and data sets, under any class. Its chatter must stay off stdout."""
    logger = logging.getLogger("lm_eval.api.task")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        modules = {frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)}
        if f"{__package__}.adapter" in modules:
            raise  # the engine's own
        raise InputError(f"tasks: cannot {doing}: {type(error).__name__}: {error}") from error
    finally:
        logger.setLevel(level)


def _manager(names: list[str], files: list[str]) -> Any:
    import lm_eval.tasks

    # Indexing all of the harness's thousands of tasks takes long.
    known = all(name in LOCAL_TASKS for name in names)
    root = Path(lm_eval.tasks.__file__).parent
    paths = [*map(Path, files), *(root / LOCAL_TASKS[name].definition for name in names if known)]
    with _in_harness("list the tasks"):
        manager = lm_eval.tasks.TaskManager(
            include_path=sorted({path.parent for path in paths}), include_defaults=not known
        )
    for name in names:
        if name not in manager.all_tasks:
            near = get_close_matches(name, manager.all_tasks, n=1)
            advice = f"did you mean `{near[0]}`?" if near else "`lm-eval ls tasks` lists those it has"
            raise InputError(f"tasks: the harness has no task `{name}`; {advice}")
    return manager


class Tasks:
    """`names` are the harness's, or its YAML files. With a `folder`, named tasks read their items there."""

    def __init__(
        self, names: list[str], folder: Path | None = None, limit: int | None = None, chat: bool = True
    ) -> None:
        if find_spec("lm_eval") is None:
            raise InputError("tasks: they need lm-evaluation-harness; install rankfold's `tasks` extra")
        # `datasets` would report each load, even of a local file, and the bootstrap would fork.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        os.environ.setdefault("DISABLE_MULTIPROC", "1")
        self._limit, self._chat = limit, chat
        self._scored: dict[str, dict[str, TaskScores]] = {}  # by checkpoint: one source serves many outputs
        names = list(dict.fromkeys(os.path.expanduser(name) for name in names))  # noqa: PTH111
        files = list(filter(is_task_file, names))
        for file in files:
            if not Path(file).is_file():
                raise InputError(f"tasks: no task file at {file}")
        specs = [local_task(name, folder) if folder and name not in files else name for name in names]
        from_hub = [] if folder else [name for name in names if name not in files]
        manager, hint = (
            _manager(from_hub, files),
            " from the hub (offline, give --task-data or `evaluation.task_data`)" * bool(from_hub),
        )
        with _in_harness(f"load {', '.join(names)}{hint}"):
            self.loaded = manager.load(specs)

    @classmethod
    def of(cls, evaluation: Evaluation | None) -> "Tasks | None":
        if not (evaluation and evaluation.tasks):
            return None
        folder = Path(os.path.expanduser(evaluation.task_data)) if evaluation.task_data else None  # noqa: PTH111
        return cls(evaluation.tasks, folder, evaluation.task_limit, evaluation.chat)

    def check_comparable(self, handle: ModelHandle, reference: ModelHandle) -> None:
        if self._chat and bool(handle.tokenizer.chat_template) != bool(reference.tokenizer.chat_template):
            raise InputError(
                "--reference: only one of the two models has a chat template, so they would be asked in "
                "different ways; give --no-chat"
            )

    def score(self, engine: Engine, handle: ModelHandle) -> dict[str, TaskScores]:
        if handle.checkpoint.id not in self._scored:
            self._scored[handle.checkpoint.id] = self._evaluate(engine, handle)
        return self._scored[handle.checkpoint.id]

    def _evaluate(self, engine: Engine, handle: ModelHandle) -> dict[str, TaskScores]:
        from lm_eval.evaluator import evaluate

        from rankfold.inference.adapter import StreamedLM

        model, chat = StreamedLM(engine, handle), self._chat and bool(handle.tokenizer.chat_template)
        random.seed(_SEED)
        np.random.seed(_OTHER_SEED)
        for task in self.loaded["tasks"].values():
            if task.get_config("num_fewshot") is None:
                task.set_config("num_fewshot", 0)
            task.set_fewshot_seed(_OTHER_SEED)
        with _in_harness("score the items"):
            results = evaluate(
                model,
                self.loaded,
                self._limit,
                bootstrap_iters=_BOOTSTRAP_ROUNDS,
                apply_chat_template=chat,
                fewshot_as_multiturn=chat,
            )
        return read_results(results, chat)
