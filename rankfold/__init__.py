"""Shrinks large language models. The heavy imports wait until a name is used."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankfold.config.job import Job
    from rankfold.coordinator.pipeline import run
    from rankfold.errors import GateError, InputError, RankfoldError
    from rankfold.models.loading import load
    from rankfold.planning.forecasting import forecast as plan

__all__ = ["GateError", "InputError", "Job", "RankfoldError", "load", "plan", "run"]

# Torch then asks for huge pages, which make a large tensor's first use four times as quick. It reads this
# when it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_HOMES = {
    "GateError": "errors:GateError",
    "InputError": "errors:InputError",
    "Job": "config.job:Job",
    "RankfoldError": "errors:RankfoldError",
    "load": "models.loading:load",
    "plan": "planning.forecasting:forecast",
    "run": "coordinator.pipeline:run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankfold' has no attribute {name!r}")
    return resolve_name(f"rankfold.{_HOMES[name]}")
