"""The report's greedy samples: when one counts as a loop, and how much of it is kept."""

import json
from collections.abc import Sequence

from markupsafe import escape

from rankfold.errors import plain

# The most that one text takes in `report.json`, and again in the page. 128 tokens of English take about 600.
SAMPLE_BYTES = 700
_RUN, _RECENT, _REPEATED = 4, 48, 32


def repeats_itself(tokens: Sequence[int]) -> bool:
    """Whether 32 of the last 48 runs of four tokens occurred earlier. A loop need not be exact to count."""
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    earlier, recent = set(runs[:-_RECENT]), runs[-_RECENT:]
    return len(recent) - len(set(recent) - earlier) >= _REPEATED


def _escaped_bytes(character: str) -> int:
    forms = json.dumps(character, ensure_ascii=False)[1:-1], plain(escape(character))
    return max(len(form.encode(errors="replace")) for form in forms)


def clipped(text: str) -> str:
    """A token can be of any length, and `size` reserves a fixed room for the samples."""
    used = len("…".encode())
    for position, character in enumerate(text):
        if (used := used + _escaped_bytes(character)) > SAMPLE_BYTES:
            return text[:position] + "…"
    return text
