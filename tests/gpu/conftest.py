"""These tests run on a simulated GPU, and under `make test-gpu` on real ones."""

import os
from contextlib import ExitStack, contextmanager

import pytest
import torch
from support.forked import forked
from support.shared_gpu import shared_gpu
from support.simulated_device import SimulatedDevice

REAL = bool(os.environ.get("RANKFOLD_TEST_GPU"))


def pytest_configure(config):
    if REAL and not torch.cuda.is_available():
        pytest.exit(f"No GPU: torch {torch.__version__} finds none, so nothing was tested.", returncode=1)


@pytest.fixture
def gpus():
    """`with gpus(n) as cluster` gives the settings that run on n GPUs."""

    @contextmanager
    def use(count):
        with ExitStack() as stack:
            if REAL and torch.cuda.device_count() < count:
                stack.enter_context(shared_gpu(count))
            if not REAL:
                stack.enter_context(SimulatedDevice(gpus=count))
            if not REAL and count > 1:
                stack.enter_context(forked(count, device="cuda"))
            yield {"device": "cuda", "workers": count}

    return use
