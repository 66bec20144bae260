"""A worker on a simulated GPU, for Ray's actors, that fails once in each of the given ways."""

import time
from pathlib import Path

import torch

from rankfold.workers.worker import Worker
from support.simulated_device import SimulatedDevice


def out_of_memory(gpu):
    gpu.limit = gpu.live


def cuda_error(gpu):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nand further advice")


def hang(gpu):
    time.sleep(3600)


class FaultyWorker(Worker):
    def __init__(self, device, faults, folder, **settings):
        """`faults` maps a layer to what befalls worker 1 in its fit. `folder` remembers which have."""
        self.faults, self.folder, self.gpu = faults, folder, None
        with SimulatedDevice():
            super().__init__(device, **settings)

    def __call__(self, step, *args):
        self.gpu = self.gpu or SimulatedDevice().__enter__()  # in the thread that runs the steps

        def faulty(worker, task, *others):
            marker = Path(self.folder, f"fault-{task.index}")
            if worker.group.id == 1 and task.index in self.faults and not marker.exists():
                marker.touch()
                self.faults[task.index](self.gpu)
            return step(worker, task, *others)

        return super().__call__(faulty if getattr(step, "__name__", "") == "fit_layer" else step, *args)
