"""Progress on stderr: bars in a terminal, occasional lines in a log. Also keeps each stage's time."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from rankfold.units import show_seconds

log = logging.getLogger("rankfold")
console = Console(stderr=True)

_LINE_SECONDS = 10


class Progress:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[stage] += time.monotonic() - started

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[Callable[[str], None]]:
        """Yields a function to call with the name of each finished unit."""
        columns = (
            bars.TextColumn("{task.description:<20}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        started = spoken = time.monotonic()
        done = 0
        display = bars.Progress(
            *columns, console=console, disable=not console.is_terminal, speed_estimate_period=3600
        )
        task = display.add_task(label, total=total)

        def advance(unit: str) -> None:
            nonlocal done, spoken
            done, now = done + 1, time.monotonic()
            display.advance(task)
            if not console.is_terminal and (now - spoken > _LINE_SECONDS or done == total):
                left = show_seconds((now - started) / done * (total - done))
                log.info("%s: finished %s (%d of %d, %s left)", label, unit, done, total, left)
                spoken = now

        if console.is_terminal:
            display.start()
        try:
            yield advance
        finally:
            if console.is_terminal:
                display.stop()
