"""How far a job has come. It is kept in the store, and written to the log as a line that can be read back."""

import re
from dataclasses import dataclass

from rankfold.config.units import show_seconds

STATUS_SECONDS = 2
_LINE = re.compile(
    r"^(?P<stage>[a-z ]+): (?:started|finished (?P<unit>.+)) \((?P<done>\d+) of (?P<total>\d+), "
    r"(?P<workers>\d+) workers?(?:, (?P<left>.+) left)?\)$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Position:
    stage: str
    unit: str | None  # the last one finished, such as "layer 12"
    done: int
    total: int
    workers: int
    left: str | None  # of this stage

    @classmethod
    def after(
        cls, stage: str, unit: str | None, done: int, total: int, workers: int, spent: float
    ) -> "Position":
        return cls(
            stage, unit, done, total, workers, show_seconds(spent / done * (total - done)) if done else None
        )

    @classmethod
    def last_in(cls, log: str) -> "Position | None":
        lines = _LINE.findall(log)
        if not lines:
            return None
        stage, unit, done, total, workers, left = lines[-1]
        return cls(stage, unit or None, int(done), int(total), int(workers), left or None)

    def __str__(self) -> str:
        event = f"finished {self.unit}" if self.unit else "started"
        workers = f"{self.workers} worker{'s' * (self.workers != 1)}"
        left = f", {self.left} left" if self.left else ""
        return f"{self.stage}: {event} ({self.done} of {self.total}, {workers}{left})"
