"""Sizes and durations as people read them."""

from datetime import timedelta


def show_bytes(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.4g} {unit}"
    return f"{count:.0f} B"


def size_name(count: int) -> str:
    """As a job file would give it: 18GB, 93.5MB or 16GiB."""
    units = {"B": 1} | {
        f"{letter}{binary}B": (1024 if binary else 1000) ** power
        for power, letter in enumerate("KMGT", 1)
        for binary in ("", "i")
    }
    return min(
        (f"{count / size:.6g}{unit}" for unit, size in units.items() if 1 <= count / size < 1024), key=len
    )


def show_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
