"""Tables and data sets, streamed through `datasets`, so that no copy of them is left on disk."""

import csv
import glob
import gzip
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from rankfold.config.sources import DataSource, format_of
from rankfold.data.rows import GAP, IMAGE_COLUMNS, RowReader, parse_row
from rankfold.errors import InputError

_BATCH_ROWS = 64
_HEAD_CHARACTERS = 1 << 16
_HEADER_ROWS = 20
_SEPARATORS = ",;\t|"
_MAX_ARRAY_BYTES = 256 << 20


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError("this format needs `datasets`; run `pip install datasets`") from None
    # Otherwise it reports each load to a server, even of a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def _stream(path: str, **options: Any) -> Any:
    datasets = _datasets()
    # A stream caches no rows, but does leave lock files.
    with tempfile.TemporaryDirectory() as cache:
        return datasets.load_dataset(path, streaming=True, cache_dir=cache, **options)


@dataclass(frozen=True)
class Table:
    stream: Any
    rows: RowReader

    def shards(self, wanted: int) -> list["Table"]:
        """Parts that can be read on their own: files, or Parquet's row groups if the files are too few."""
        stream = self.stream if self.stream.num_shards >= wanted else self.stream.reshard()
        count = stream.num_shards
        return [self] if count == 1 else [_Shard(stream, self.rows, index) for index in range(count)]

    def records(self) -> Iterator[dict[str, Any]]:
        # Pictures and sounds stay undecoded.
        return iter(self.stream.decode(False) if self.stream.features else self.stream)

    def __iter__(self) -> Iterator[str]:
        stream, columns, gap = self.records(), None, ""
        while batch := list(islice(stream, _BATCH_ROWS)):
            if not any(cell is not None for row in batch for cell in row.values()):
                continue
            columns = columns or self.rows.columns(batch)
            if texts := [text for row in batch if (text := self.rows.text(row, columns))]:
                yield gap + GAP.join(texts)
                gap = GAP


@dataclass(frozen=True)
class _Shard(Table):
    index: int

    def records(self) -> Iterator[dict[str, Any]]:
        return Table(self.stream.shard(self.stream.num_shards, self.index), self.rows).records()


@dataclass(frozen=True)
class _Sheet(Table):
    header: list[str]

    def records(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.header, row.values(), strict=True)) for row in islice(self.stream, 1, None))


class _Lines(Table):
    """JSON Lines at a path. `datasets` fixes all columns early, and fails on a row whose metadata differs."""

    def records(self) -> Iterator[dict[str, Any]]:
        with open_text(self.stream) as file:
            yield from (parse_row(line, f"line {n}") for n, line in enumerate(file, 1) if line.strip())


def _heads_images(cells: list[str]) -> bool:
    names = {cell.casefold() for cell in cells}
    return bool(names & set(IMAGE_COLUMNS) and names & {"question", "caption", "conversations"})


def _header(head: str, rows: RowReader) -> tuple[int, str, list[str]]:
    """The header's row, separator and cells: the first row to name a known column, else the first of all."""
    candidates = [
        (number, separator, [cell.strip() for cell in cells])
        for separator in _SEPARATORS
        for number, cells in enumerate(
            islice(csv.reader(head.split("\n"), delimiter=separator), _HEADER_ROWS)
        )
    ]
    number, separator, cells = min(
        candidates,
        key=lambda row: (
            not rows.named(row[2]),
            not _heads_images(row[2]),
            not "".join(row[2]).strip(_SEPARATORS),
            row[0],
            -len(row[2]),
        ),
    )
    if len(named := rows.named(cells)) > len(set(named)):
        raise InputError(f"two columns are named `{named[0]}`; rename one")
    if len(cells) == 1 and not named:
        for other in _SEPARATORS:
            widths = {len(row) for n, used, row in candidates if n > number and used == other and row}
            if len(widths) == 1 and widths != {1}:
                raise InputError(f"`{cells[0][:40]}` looks like a title above the header; set `column`")
    # In a single column, a comma is part of the text.
    return number, separator if len(cells) > 1 else "\x1f", cells


def open_table(path: Path, rows: RowReader) -> Table | None:
    """None for a blank file."""
    kind = format_of(path)[1:]
    where = {"data_files": glob.escape(str(path.absolute())), "split": "train"}
    if kind == "parquet":
        # By default a batch is a row group, which can be the whole file.
        return Table(_stream(kind, **where, batch_size=1000), rows)
    if kind == "arrow":
        return Table(_stream(kind, **where), rows)
    with open_text(path) as file:
        head = file.read(_HEAD_CHARACTERS)
    if not head.strip("[] \t\n"):
        return None
    if kind in ("csv", "tsv"):
        number, separator, header = _header(head, rows)
        # Read as a row, the header fixes the width, so that a longer row is an error and not a shifted one.
        names = [str(position) for position in range(len(header))]
        datasets = _datasets()
        strings = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
        layout = {"sep": separator, "skiprows": number, "header": None, "names": names, "chunksize": 1000}
        return _Sheet(
            _stream("csv", **where, **layout, features=strings, skipinitialspace=True), rows, header
        )
    first, _, others = head.strip().partition("\n")
    if first.startswith("{") and (first.rstrip().endswith("}") or not others):
        return _Lines(path, rows)
    if first.startswith("[") and path.stat().st_size > _MAX_ARRAY_BYTES:
        raise InputError(
            "a JSON array can only be loaded whole, and this one is too large; save it as .jsonl"
        )
    return Table(_stream("json", **where), rows)


def open_data_set(source: DataSource, splits: tuple[str, ...], rows: RowReader) -> Table:
    """Takes the source's split, else the first of `splits` that exists, else the only one."""
    found = _stream(source.path if source.on_hub else str(source.location.absolute()), name=source.config)
    wanted = [source.split] if source.split else [*splits, *(found if len(found) == 1 else ())]
    for split in wanted:
        if split in found:
            return Table(found[split], rows)
    raise InputError(f"there is no split `{wanted[0]}`; set `split` to one of {', '.join(found)}")
