"""Keeps a running job's status in its store, for `rankfold status`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rankfold.cluster.job_status import stored_status
from rankfold.errors import displayable
from rankfold.reporting.position import STATUS_SECONDS
from rankfold.reporting.progress import Progress
from rankfold.storage.store_root import StoreRoot

log = logging.getLogger(__name__)


@contextmanager
def status_writer(root: StoreRoot, progress: Progress) -> Iterator[None]:
    def tell(state: str, message: str | None = None) -> None:
        position = progress.position and asdict(progress.position)
        root.write_status({"state": state, "position": position, "message": message})

    def repeat() -> None:
        while not ending.wait(STATUS_SECONDS):
            tell("running")

    earlier = stored_status(root)
    if earlier and earlier.state != "succeeded" and (position := earlier.position):
        log.info("resuming; the last run had reached %s, %s", position.stage, position.unit or "its start")
    ending, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    state, message = "succeeded", None
    tell("running")
    thread.start()
    try:
        yield
    except BaseException as error:
        state, message = ("failed", displayable(error)) if isinstance(error, Exception) else ("stopped", None)
        if progress.position:
            log.warning("last step: %s", progress.position)
        raise
    finally:
        ending.set()
        thread.join()
        tell(state, message)
