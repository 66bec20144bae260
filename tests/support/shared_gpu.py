"""Several Ray workers on one real GPU, so that a machine with a single card tests NCCL too."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from rankfold.cluster import engine, ray_pool, start
from rankfold.planning import checks
from rankfold.workers.worker import Worker


class _OnItsOwnHost(Worker):
    def __init__(self, *args, **kwargs):
        # NCCL refuses two workers on one GPU, unless it takes them for two hosts. They then talk by socket.
        os.environ["NCCL_HOSTID"] = f"worker-{os.getpid()}"
        super().__init__(*args, **kwargs)


@contextmanager
def shared_gpu(count):
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1"))
        stack.enter_context(patch.object(engine, "Worker", _OnItsOwnHost))
        for module in (checks, start, ray_pool):
            stack.enter_context(patch.object(module, "choose_workers", return_value=("cuda", count)))
        yield
