"""Progress on stderr: bars in a terminal, occasional lines in a log. Also keeps each stage's time."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as bars
from rich.console import Console

from rankfold.reporting.position import Position

log = logging.getLogger("rankfold")
console = Console(stderr=True)

_LINE_SECONDS = 5


class Progress:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.position: Position | None = None
        self.workers = 1
        self._in_bars = 0.0  # seconds, so that a bar inside another is left out of that one's estimate

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """A stage inside another counts toward itself alone."""
        started = time.monotonic() - sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[stage] += time.monotonic() - sum(self.seconds.values()) - started

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[Callable[[str], None]]:
        """Yields a function to call with the name of each finished unit."""
        display = bars.Progress(
            bars.TextColumn("{task.description:<20}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            speed_estimate_period=3600,
        )
        task, started, spoken, done = display.add_task(label, total=total), time.monotonic(), 0.0, 0
        earlier = self._in_bars

        def advance(unit: str | None) -> None:
            nonlocal done, spoken
            done, now = done + (unit is not None), time.monotonic()
            display.update(task, completed=done)
            spent = now - started - (self._in_bars - earlier)
            self.position = Position.after(label, unit, done, total, self.workers, spent)
            if not console.is_terminal and (now - spoken > _LINE_SECONDS or done in (0, total)):
                log.info("%s", self.position)
                spoken = now

        with display if console.is_terminal else nullcontext():
            advance(None)
            yield advance
        self._in_bars = earlier + time.monotonic() - started
