"""Connects to a Ray cluster, or starts a private one that talks on loopback only."""

import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import ray
from huggingface_hub.constants import HF_HOME
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from rankfold.errors import InputError

# It carries tokens, images and generation's hidden states. What does not fit goes through the disk.
_OBJECT_STORE_BYTES = 256 << 20
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


def _start_private(home: str, workers: int, gpus: int) -> None:
    # By default Ray listens on the routable address and, even with usage statistics off, asks the clouds'
    # metadata servers where it runs. It does not ask if it finds this file, nor without its API server.
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # by default any other busy process starves the workers
        "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
        "HOME": home,
        "HF_HOME": HF_HOME,
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=workers,
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            **_QUIET,
        )


@contextmanager
def _own_signal_handler() -> Iterator[None]:
    """`ray.init` takes over SIGTERM, which would skip our own way of stopping."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def ray_session(address: str | None, workers: int, gpus: int) -> Iterator[None]:
    if ray.is_initialized():  # by the program that called us, which keeps it
        yield
        return
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        # Ray remembers a token for the life of the process, and a private cluster has its own.
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.callback(ray.shutdown)
        # The peers of a failed worker fail too, and the first failure has been dealt with.
        stack.enter_context(patch.dict(os.environ, RAY_IGNORE_UNHANDLED_ERRORS="1"))
        with _own_signal_handler():
            if address is None:
                _start_private(home, workers, gpus)
            else:
                try:
                    ray.init(address=address, **_QUIET)
                except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                    raise InputError(f"cluster.address: cannot join {address}: {error}") from None
        yield
