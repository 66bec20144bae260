"""Disjoint excerpts of a large corpus, in an order that depends on the seed and not on how many are taken."""

import heapq
import logging
import mmap
import random
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path

from rankfold.config.sources import format_of
from rankfold.data.corpus import Corpus, is_plain, reading
from rankfold.data.rows import GAP, Row, RowReader, parse_row

log = logging.getLogger(__name__)

# Less text than this is always read through.
SCAN_CHARACTERS = 256 << 20
# Local files that allow no seeking are read this far in all.
_REACH_CHARACTERS = 4 << 30
_PARTS = 32


def _blocks(corpus: Corpus, size: int, seed: int) -> Iterator[str]:
    """Goes through parts in random order, until it has seen enough of them and enough text."""
    parts = corpus.parts(_PARTS)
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


def _plain(data: mmap.mmap, start: int, stop: int) -> str:
    def boundary(at: int) -> int:
        """The next start of a UTF-8 character."""
        return next(
            (n for n in range(at, min(at + 4, len(data))) if data[n] >> 6 != 2), min(at + 3, len(data))
        )

    return data[boundary(start) : boundary(stop)].decode("utf-8-sig").replace("\r\n", "\n")


def _lines(data: mmap.mmap, start: int, stop: int) -> Iterator[tuple[int, int, Row]]:
    """The rows that touch a range of bytes, each with its own range."""
    begin = data.rfind(b"\n", 0, start) + 1
    while begin < min(stop, len(data)):
        end = data.find(b"\n", begin) + 1 or len(data)
        if line := data[begin:end].decode("utf-8-sig").strip():
            yield begin, end, parse_row(line, f"the line at byte {begin}")
        begin = end


def _rows(data: mmap.mmap, start: int, stop: int, rows: RowReader, columns: list[str]) -> str:
    """A row that lies partly in the range gives that share of its text, so long rows count by their size."""
    shares = []
    for begin, end, row in _lines(data, start, stop):
        text = rows.text(row, columns)
        first, last = (len(text) * max(at - begin, 0) // (end - begin) for at in (start, stop))
        shares.append(text[first:last])
    return GAP.join(filter(None, shares))


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _by_seeking(corpus: Corpus, size: int, seed: int) -> Iterator[str]:
    @cache
    def columns(path: Path) -> list[str]:
        with _mapped(path) as data:
            first = [row for _, _, row in _lines(data, 0, 1 << 16)]
        return corpus.rows.columns(first) if first else []

    starts = [0, *accumulate(-(-path.stat().st_size // size) for path in corpus.files)]
    draws, seen = random.Random(seed), set[int]()
    while len(seen) < starts[-1]:
        if (block := draws.randrange(starts[-1])) in seen:
            continue
        seen.add(block)
        index = bisect_right(starts, block) - 1
        path, start = corpus.files[index], (block - starts[index]) * size
        with reading(path), _mapped(path) as data:
            if is_plain(path):
                excerpt = _plain(data, start, start + size)
            else:
                excerpt = _rows(data, start, start + size, corpus.rows, columns(path))
        yield excerpt


def excerpts(corpus: Corpus, size: int, seed: int, expected: int) -> Iterator[str]:
    """Each is about `size` characters. `expected`, a guess at how many will be taken, affects only speed."""
    seekable = all(
        path.suffix.lower() != ".gz" and (is_plain(path) or format_of(path) in (".jsonl", ".ndjson"))
        for path in corpus.files
    )
    if seekable and sum(path.stat().st_size for path in corpus.files) > SCAN_CHARACTERS:
        return _by_seeking(corpus, size, seed)
    return _by_scanning(corpus, size, seed, expected)
