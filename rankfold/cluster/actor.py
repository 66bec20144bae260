"""The Ray actor around a worker."""

import gc
import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from rankfold.cluster.pool import MakeWorker, Step
from rankfold.workers.activity import Pulse
from rankfold.workers.device_errors import device_errors


def _to_arrays(tensor: Tensor) -> tuple[np.ndarray[Any, Any], str]:
    raw = tensor.detach()
    return (raw.view(torch.uint16) if raw.dtype == torch.bfloat16 else raw).numpy(), str(raw.dtype)


def _from_arrays(packed: tuple[np.ndarray[Any, Any], str]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # it is read-only, and no step writes to it
        tensor = torch.from_numpy(packed[0])
    return tensor.view(torch.bfloat16) if packed[1] == "torch.bfloat16" else tensor


def send_tensors_as_arrays() -> None:
    """Ray shares numpy arrays without a copy, and pickles tensors 25 times slower."""
    ray.util.register_serializer(Tensor, serializer=_to_arrays, deserializer=_from_arrays)


@dataclass(frozen=True)
class Earlier:
    """Another step's result. Were Ray to wait for it, it would hold back the pulses too."""

    reference: Any


@ray.remote(concurrency_groups={"watch": 1})
class Actor:
    def __init__(self, make_worker: MakeWorker, device: str, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        send_tensors_as_arrays()
        self._worker = make_worker(device)
        gc.freeze()  # all workers would wait whenever one of them scans the libraries' objects

    def locate(self) -> tuple[str, str, int]:
        """Its node, that node's address, and its process."""
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), os.getpid()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def run(self, step: Step, *args: Any) -> Any:
        result = self._worker(
            step, *(ray.get(arg.reference) if isinstance(arg, Earlier) else arg for arg in args)
        )
        with device_errors():  # a kernel's failure may show only at this copy
            return result.cpu() if isinstance(result, Tensor) else result

    @ray.method(concurrency_group="watch")  # type: ignore[untyped-decorator]
    def pulse(self) -> Pulse:
        """Answered in a thread of its own, beside a step that may take minutes."""
        return self._worker.activity.pulse()
