"""Text that is too long to hold in memory, such as a whole corpus in one JSON string."""

import json
import re
import tempfile
import uuid
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from rankfold.data.characters import PIECE_CHARACTERS, cleaned
from rankfold.errors import InputError

LONG_CHARACTERS = 1 << 20
_END_CHARACTERS = 1024
# What has to be held whole: a CSV cell, or a JSON row without its long strings.
MAX_ROW_CHARACTERS = 32 << 20

_UP_TO_OPEN_STRING = re.compile(r'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
# Stops short of an escape that a block's end may have split. The longest, a surrogate pair, takes 12.
_STRING_BODY = re.compile(r'(?:[^"\\]++|(?=.{12})\\(?:u[dD][89abAB]..\\u....|r\\n|u....|.))*+', re.DOTALL)


def too_long(what: str) -> InputError:
    return InputError(f"{what} has over {MAX_ROW_CHARACTERS:,} characters; split it into several rows")


class LongText:
    """Kept in a temporary file. Iterating gives it in pieces, and a slice reads only the pieces it needs."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(LONG_CHARACTERS)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._characters, self._bytes = [0], [0]  # where each piece starts

    def append(self, piece: str) -> None:
        piece = cleaned(piece)
        self._characters.append(len(self) + len(piece))
        self._bytes.append(self._bytes[-1] + self._file.write(piece.encode()))

    def _piece(self, index: int) -> str:
        self._file.seek(self._bytes[index])
        return self._file.read(self._bytes[index + 1] - self._bytes[index]).decode()

    def __len__(self) -> int:
        return self._characters[-1]

    def __iter__(self) -> Iterator[str]:
        return map(self._piece, range(len(self._bytes) - 1))

    def __getitem__(self, part: slice) -> str:
        start, stop, _ = part.indices(len(self))
        if start >= stop:
            return ""
        first, last = (bisect_right(self._characters, at) - 1 for at in (start, stop - 1))
        offset = self._characters[first]
        return "".join(map(self._piece, range(first, last + 1)))[start - offset : stop - offset]

    def __str__(self) -> str:
        if len(self) > MAX_ROW_CHARACTERS:
            raise too_long("a message")
        return "".join(self)


def take(pieces: Iterable[str], characters: int) -> LongText:
    """The first pieces, with more than `characters` in all unless the text ends first."""
    taken = LongText()
    for piece in pieces:
        taken.append(piece)
        if len(taken) > characters:
            break
    return taken


def spilled(text: str) -> str | LongText:
    """Moves a long text out of memory."""
    if len(text) <= LONG_CHARACTERS:
        return text
    long, text = LongText(), text.replace("\r\n", "\n")
    for start in range(0, len(text), PIECE_CHARACTERS):
        long.append(text[start : start + PIECE_CHARACTERS])
    return long


class LongStrings:
    """Takes the long strings out of JSON before it is parsed, and puts them back into the parsed rows."""

    def __init__(self) -> None:
        self._taken: dict[str, LongText] = {}

    def take_out(self, blocks: Iterable[str]) -> Iterator[str]:
        """The same JSON, with a short key in place of each long string."""
        text, long = "", None
        for block in chain(blocks, [" " * 12]):  # the spaces let the last escape through
            text += block
            while True:
                if long is None:
                    end = _matched(_UP_TO_OPEN_STRING, text)
                    yield text[:end]
                    if len(text := text[end:]) <= LONG_CHARACTERS:
                        break
                    text, long = text[1:], LongText()
                end = _matched(_STRING_BODY, text)
                long.append(json.loads(f'"{text[:end]}"'))
                if not (text := text[end:]).startswith('"'):
                    break
                self._taken[key := uuid.uuid4().hex] = long
                text, long = f'"{key}{text}', None
        yield text if long is None else '"'

    def put_back(self, value: Any) -> Any:
        if not self._taken:
            return value
        return _mapped(value, lambda leaf: self._taken.pop(leaf, leaf) if isinstance(leaf, str) else leaf)


def rendered(value: Any, render: Callable[[Any], str]) -> str | LongText:
    """`render(value)`, as if its long texts were strings. It sees their ends, and a mark for the middle."""
    middles: dict[str, LongText] = {}

    def shortened(leaf: Any) -> Any:
        if not isinstance(leaf, LongText):
            return leaf
        # With characters that escaping would change, so that a mark which survives stood for plain text.
        middles[mark := f'{uuid.uuid4().hex}"\n<'] = leaf
        return leaf[:_END_CHARACTERS] + mark + leaf[-_END_CHARACTERS:]

    text = render(_mapped(value, shortened))
    if not middles:
        return text
    if not all(mark in text for mark in middles):
        return render(_mapped(value, lambda leaf: str(leaf) if isinstance(leaf, LongText) else leaf))
    long = LongText()
    for part in re.split(f"({'|'.join(middles)})", text):
        source, margin = (middles[part], _END_CHARACTERS) if part in middles else (cleaned(part), 0)
        for start in range(margin, len(source) - margin, PIECE_CHARACTERS):
            long.append(source[start : min(start + PIECE_CHARACTERS, len(source) - margin)])
    return long


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def _matched(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    assert match  # both patterns match the empty string
    return match.end()
