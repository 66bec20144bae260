"""The Ray actor around a worker's state."""

import itertools
import os
import threading
import time
import warnings
from typing import Any

import numpy as np
import ray
import torch
from ray.experimental import internal_kv
from torch import Tensor

from rankfold.cluster.pool import StateFactory, Step
from rankfold.errors import WorkerLostError

HEARTBEAT_SECONDS = 1.0


class SkippedStepError(WorkerLostError):
    """A worker's steps count only in an unbroken row."""


def _to_arrays(tensor: Tensor) -> tuple[np.ndarray[Any, Any], str]:
    raw = tensor.detach().cpu()
    return (raw.view(torch.uint16) if raw.dtype == torch.bfloat16 else raw).numpy(), str(raw.dtype)


def _from_arrays(packed: tuple[np.ndarray[Any, Any], str]) -> Tensor:
    with warnings.catch_warnings(
        action="ignore"
    ):  # the array is read-only, and no step writes to an argument
        tensor = torch.from_numpy(packed[0])
    return tensor.view(torch.bfloat16) if packed[1] == "torch.bfloat16" else tensor


def send_tensors_as_arrays() -> None:
    """Ray shares numpy arrays without a copy, and pickles tensors 25 times slower."""
    ray.util.register_serializer(Tensor, serializer=_to_arrays, deserializer=_from_arrays)


def last_heartbeat(name: str) -> bytes | None:
    return internal_kv._internal_kv_get(name, namespace="rankfold")


def forget_heartbeat(name: str) -> None:
    internal_kv._internal_kv_del(name, namespace="rankfold")


class Actor:
    def __init__(self, make_state: StateFactory, device: str, name: str, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        send_tensors_as_arrays()
        self._state = make_state(device)
        self._done = 0
        # From a thread, because a call would wait behind a step that may take minutes.
        threading.Thread(target=self._beat, args=(name,), daemon=True).start()

    @staticmethod
    def _beat(name: str) -> None:
        for count in itertools.count():
            internal_kv._internal_kv_put(name, str(count), namespace="rankfold")
            time.sleep(HEARTBEAT_SECONDS)

    def locate(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def start_over(self) -> None:
        self._done = 0

    def run(self, number: int, step: Step, *args: Any) -> Any:
        # Ray skips a step whose argument failed and runs the next, which could publish half a result.
        if number != self._done:
            raise SkippedStepError("an earlier step of a worker failed")
        result = self._state(step, *args)
        self._done += 1
        return result
