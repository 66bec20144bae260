"""Files with one item a line."""

from pathlib import Path

from rankfold.errors import InputError


def read_lines(path: Path, option: str) -> list[tuple[str, str]]:
    """The lines that are not blank, each after words that locate it in a message."""
    try:
        lines = path.expanduser().read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"{option}: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{option}: {path} is not UTF-8 text; save it as UTF-8") from None
    found = [(f"{option}: line {n} of {path}", line) for n, line in enumerate(lines, 1) if line.strip()]
    if not found:
        raise InputError(f"{option}: {path} is empty")
    return found
