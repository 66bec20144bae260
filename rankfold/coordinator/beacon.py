"""Keeps a running job's status in its store, for `rankfold status`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rankfold.progress import Progress
from rankfold.status import BEACON_SECONDS
from rankfold.storage.home import StoreHome

log = logging.getLogger(__name__)


@contextmanager
def beacon(home: StoreHome, progress: Progress) -> Iterator[None]:
    def tell(state: str, message: str | None = None) -> None:
        position = progress.position and asdict(progress.position)
        home.write_status({"state": state, "position": position, "message": message})

    def repeat() -> None:
        while not ending.wait(BEACON_SECONDS):
            tell("running")

    earlier = home.read_status()
    if earlier and earlier["state"] != "succeeded" and (position := earlier["position"]):
        log.info(
            "resuming; the last run had reached %s, %s", position["stage"], position["unit"] or "its start"
        )
    ending, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    state, message = "succeeded", None
    tell("running")
    thread.start()
    try:
        yield
    except BaseException as error:
        state, message = ("failed", str(error)) if isinstance(error, Exception) else ("stopped", None)
        if progress.position:
            log.warning("last step: %s", progress.position)
        raise
    finally:
        ending.set()
        thread.join()
        tell(state, message)
