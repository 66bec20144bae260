"""Shrinks large language models. The heavy imports wait until a name is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankfold.coordinator.forecasting import forecast as plan
    from rankfold.coordinator.pipeline import run
    from rankfold.errors import InputError, RankfoldError
    from rankfold.job import Job
    from rankfold.models.loading import load

__all__ = ["InputError", "Job", "RankfoldError", "load", "plan", "run"]

_HOMES = {
    "InputError": "errors:InputError",
    "Job": "job:Job",
    "RankfoldError": "errors:RankfoldError",
    "load": "models.loading:load",
    "plan": "coordinator.forecasting:forecast",
    "run": "coordinator.pipeline:run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankfold' has no attribute {name!r}")
    return resolve_name(f"rankfold.{_HOMES[name]}")
