"""Loads and scores tasks of lm-evaluation-harness, an extra that is imported only when it is needed."""

import logging
import math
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
from rankfold.errors import InputError
from rankfold.inference.local_tasks import LOCAL_TASKS, local_task
from rankfold.inference.model_handle import ModelHandle

Scores = dict[str, dict[str, float]]

# The harness's own defaults, so that few-shot examples are the ones that it would draw.
_SEED, _OTHER_SEED = 0, 1234
_BOOTSTRAP_ROUNDS = 1000


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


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
        raise InputError(f"--tasks: cannot {doing}: {type(error).__name__}: {error}") from error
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
            raise InputError(f"--tasks: the harness has no task `{name}`; {advice}")
    return manager


class Tasks:
    """`names` are the harness's, or its YAML files. With a `folder`, named tasks read their items there."""

    def __init__(self, names: list[str], folder: Path | None = None, limit: int | None = None) -> None:
        if find_spec("lm_eval") is None:
            raise InputError("--tasks needs lm-evaluation-harness; install rankfold's `tasks` extra")
        # `datasets` would report each load, even of a local file, and the bootstrap would fork.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        os.environ.setdefault("DISABLE_MULTIPROC", "1")
        names, self._limit = list(dict.fromkeys(names)), limit
        files = list(filter(_is_file, names))
        for file in files:
            if not Path(file).is_file():
                raise InputError(f"--tasks: no task file at {file}")
        specs = [local_task(name, folder) if folder and name not in files else name for name in names]
        from_hub = [] if folder else [name for name in names if name not in files]
        manager, hint = (
            _manager(from_hub, files),
            " from the hub (offline, give --task-data)" * bool(from_hub),
        )
        with _in_harness(f"load {', '.join(names)}{hint}"):
            self.loaded = manager.load(specs)

    def score(self, engine: Engine, handle: ModelHandle) -> Scores:
        from lm_eval.evaluator import evaluate

        from rankfold.inference.adapter import StreamedLM

        model = StreamedLM(engine, handle)
        random.seed(_SEED)
        np.random.seed(_OTHER_SEED)
        for task in self.loaded["tasks"].values():
            if task.get_config("num_fewshot") is None:
                task.set_config("num_fewshot", 0)
            task.set_fewshot_seed(_OTHER_SEED)
        with _in_harness("score the items"):
            results = evaluate(
                model, self.loaded, self._limit, bootstrap_iters=_BOOTSTRAP_ROUNDS, log_samples=False
            )
        return {name: _metrics(values) for name, values in results["results"].items()}


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """The harness writes `metric,filter`, with the filter `none` where a task has only one."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in values.items()
        if "," in key and isinstance(value, int | float | np.number) and math.isfinite(value)
    }
