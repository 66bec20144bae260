"""Opening a text file, and telling text from other bytes that happen to decode."""

import gzip
from pathlib import Path
from typing import TextIO

from rankfold.errors import InputError

PIECE_CHARACTERS = 1 << 16
# All but white space and the escape character, which terminal logs are full of.
_CONTROLS = bytes(code for code in [*range(32), 127] if code not in b"\t\n\v\f\r\x1b")
# Random bytes have about ten times this share of control characters.
_MAX_CONTROL_SHARE = 0.02


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def cleaned(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    return text.encode(errors="replace").decode()


def checked_text(piece: str) -> str:
    data = piece.encode()
    if data.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, and not the data; run `git lfs pull`")
    odd = len(data) - len(data.translate(None, _CONTROLS)) + piece.count("\N{REPLACEMENT CHARACTER}")
    if odd > max(8, _MAX_CONTROL_SHARE * len(piece)) or bytes(16) in data:
        raise InputError(
            f"it is not UTF-8 text: {odd} of {len(piece)} characters in a row are control or replacement "
            "characters, as in binary, damaged or UTF-16 files; save it as UTF-8"
        )
    return piece
