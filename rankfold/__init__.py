"""Shrinks large language models. The heavy imports wait until a name is used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankfold.coordinator.pipeline import run
    from rankfold.errors import InputError, RankfoldError
    from rankfold.job import Job
    from rankfold.models.loading import load

__all__ = ["InputError", "Job", "RankfoldError", "load", "run"]

_HOMES = {
    "InputError": "errors",
    "Job": "job",
    "RankfoldError": "errors",
    "load": "models.loading",
    "run": "coordinator.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankfold' has no attribute {name!r}")
    return getattr(import_module(f"rankfold.{_HOMES[name]}"), name)
