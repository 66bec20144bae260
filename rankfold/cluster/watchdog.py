"""Decides when a group that has not finished its step has failed."""

from rankfold.errors import WorkerLostError
from rankfold.workers.activity import Pulse


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._timeout = self._patience = timeout
        self.restart(0)

    def restart(self, now: float) -> None:
        self._pulses: list[Pulse | None] = []
        self._answered = self._moved = now

    def check(self, now: float, pulses: list[Pulse | None]) -> None:
        """`pulses` has None for a worker that has not answered since all last did."""
        if None in pulses:
            if now - self._answered > self._timeout:
                raise WorkerLostError(f"worker {pulses.index(None)} has not answered for {self._timeout:g} s")
            return
        self._answered = now
        # One busy worker is enough, as the others may be waiting for it in a collective.
        if pulses != self._pulses or any(pulse and pulse.computing for pulse in pulses):
            self._pulses, self._moved = pulses, now
        elif now - self._moved > self._patience:
            # In case it was only slow, such as an upload to a distant store.
            waited, self._patience = self._patience, 2 * self._patience
            raise WorkerLostError(f"no worker has made progress for {waited:g} s")
