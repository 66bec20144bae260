"""Disjoint excerpts of a large corpus, in an order that depends on the seed and not on how many are taken."""

import codecs
import heapq
import logging
import random
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import BinaryIO

from rankfold.config.sources import format_of
from rankfold.data.characters import PIECE_CHARACTERS, checked_text
from rankfold.data.corpus import Corpus, is_plain, reading
from rankfold.data.json_rows import has_a_row_a_line, json_rows, line_blocks, parse_line
from rankfold.data.long_text import LongText
from rankfold.data.rows import BATCH_ROWS, GAP, RowReader, Tally

log = logging.getLogger(__name__)

# Less text than this is always read through.
SCAN_CHARACTERS = 256 << 20
# Local files that allow no seeking are read this far in all.
_REACH_CHARACTERS = 4 << 30
_PARTS = 32


def _blocks(corpus: Corpus, size: int, seed: int) -> Iterator[str]:
    """Goes through parts in random order, until it has seen enough of them and enough text."""
    parts, corpus.rows.tally = corpus.parts(_PARTS), Tally()
    random.Random(seed).shuffle(parts)
    reach = (_REACH_CHARACTERS if corpus.files else SCAN_CHARACTERS) // min(len(parts), _PARTS)
    total, rest, cut_short = 0, "", False
    for number, part in enumerate(parts):
        if number >= _PARTS and total > SCAN_CHARACTERS:
            break
        read = 0
        for piece in part:
            text, read = rest + piece, read + len(piece)
            end = len(text) // size * size
            yield from (text[start : start + size] for start in range(0, end, size))
            rest = text[end:]
            if read > reach:
                cut_short = True
                break
        total, rest = total + read, rest + GAP
    yield rest
    if cut_short and len(parts) < _PARTS:
        log.warning(
            f"{corpus.source.name} allows no seeking, so only the first {reach:,} characters of each file "
            "are sampled; plain .txt and .jsonl, Parquet, or many smaller files are sampled throughout"
        )


def _by_scanning(corpus: Corpus, size: int, seed: int, count: int) -> Iterator[str]:
    """Gives each block a random key and keeps the smallest; reads again if those run out."""
    done = 0
    while True:
        keys = random.Random(f"keys {seed}")
        kept = heapq.nsmallest(count, ((keys.random(), block) for block in _blocks(corpus, size, seed)))
        yield from (block for _, block in kept[done:])
        if len(kept) < count:
            return
        done, count = count, 4 * count


def _plain(file: BinaryIO, start: int, size: int) -> str:
    file.seek(start)
    data = file.read(size + 4)

    def boundary(at: int) -> int:
        """The next start of a UTF-8 character."""
        return next((n for n in range(at, min(at + 4, len(data))) if data[n] >> 6 != 2), at + 3)

    return data[boundary(0) : boundary(size)].decode("utf-8-sig").replace("\r\n", "\n")


def _line_start(file: BinaryIO, at: int, earliest: int) -> int:
    """The start of the line that holds byte `at`. A line is known to start at `earliest`."""
    while at > earliest:
        size = min(at - earliest, PIECE_CHARACTERS)
        at = file.seek(at - size)
        if (found := file.read(size).rfind(b"\n")) >= 0:
            return at + found + 1
    return earliest


def _rows(file: BinaryIO, starts: list[int], size: int, rows: RowReader, other: str | None) -> Iterator[str]:
    """The text of each range of bytes. `starts` ascend, so a row that spans many ranges is parsed once.

    A row that lies partly in a range gives that share of its text, so long rows count by their size.
    """
    begin, end = 0, 0
    text: str | LongText = ""
    for start in starts:
        if start >= end:
            begin = end = _line_start(file, start, end)
            file.seek(end)
        shares = []
        while True:
            if end > begin:
                first, last = (
                    len(text) * max(at - begin, 0) // (end - begin) for at in (start, start + size)
                )
                shares.append(text[first:last])
            if end >= start + size or not (block := file.readline(PIECE_CHARACTERS)):
                break
            line = codecs.iterdecode(line_blocks(file, block), "utf-8")
            row = parse_line(line, f"the line at byte {end}")
            begin, end, text = end, file.tell(), "" if row is None else rows.text(row, other)
        yield GAP.join(filter(None, shares))


def _read_ranges(path: Path, starts: list[int], size: int, rows: RowReader) -> list[str]:
    with reading(path), path.open("rb") as file:
        if is_plain(path):
            return [checked_text(_plain(file, start, size)) for start in starts]
        with closing(json_rows(path)) as records:
            other = rows.other_column(list(islice(records, BATCH_ROWS)))
        return list(map(checked_text, _rows(file, starts, size, rows, other)))


def _shuffled(count: int, seed: int) -> Iterator[int]:
    """`range(count)` in random order, without listing it."""
    draws, seen = random.Random(seed), set[int]()
    while len(seen) < count:
        if (number := draws.randrange(count)) not in seen:
            seen.add(number)
            yield number


def _by_seeking(corpus: Corpus, size: int, seed: int, count: int) -> Iterator[str]:
    """Picks `count` random blocks at a time, and reads them in the order of the files."""
    firsts = [0, *accumulate(-(-path.stat().st_size // size) for path in corpus.files)]
    order, corpus.rows.tally = _shuffled(firsts[-1], seed), Tally()
    while blocks := list(islice(order, count)):
        texts: dict[int, str] = {}
        for index, group in groupby(sorted(blocks), lambda block: bisect_right(firsts, block) - 1):
            own = list(group)
            starts = [(block - firsts[index]) * size for block in own]
            texts.update(zip(own, _read_ranges(corpus.files[index], starts, size, corpus.rows), strict=True))
        yield from (texts[block] for block in blocks)


def _allows_seeking(path: Path) -> bool:
    if path.suffix.lower() == ".gz":
        return False
    with reading(path):
        return is_plain(path) or (format_of(path) in (".jsonl", ".ndjson") and has_a_row_a_line(path))


def excerpts(corpus: Corpus, size: int, seed: int, expected: int) -> Iterator[str]:
    """Each is about `size` characters. `expected`, a guess at how many will be taken, affects only speed."""
    large = sum(path.stat().st_size for path in corpus.files) > SCAN_CHARACTERS
    read = _by_seeking if large and all(map(_allows_seeking, corpus.files)) else _by_scanning
    return read(corpus, size, seed, expected)
