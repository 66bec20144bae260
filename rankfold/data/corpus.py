"""A source as one text, which arrives in pieces."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankfold.config.sources import FORMATS, DataSource, format_of
from rankfold.data.characters import PIECE_CHARACTERS, checked_text, open_text
from rankfold.data.fields import Row
from rankfold.data.rows import GAP, RowReader, Tally
from rankfold.data.tables import open_data_set, open_table
from rankfold.errors import InputError

CALIBRATION_SPLITS, EVALUATION_SPLITS = ("train",), ("test", "validation")


def is_plain(path: Path) -> bool:
    return format_of(path) == ".txt" or format_of(path) not in FORMATS


@contextmanager
def reading(what: object, advice: str = "") -> Iterator[None]:
    """Turns a failure to read into an `InputError` that names `what`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"data: {what}: {error}") from None
    except UnicodeError:
        raise InputError(
            f"data: {what} is not UTF-8 text; save it as UTF-8. The formats are {', '.join(FORMATS)}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # The parsers and the hub's client share no narrower class.
        cause = str(error).strip()[:600] or type(error).__name__
        raise InputError(f"data: cannot read {what}: {cause}{advice}") from None


@dataclass(frozen=True)
class _Named:
    name: object
    pieces: Iterable[str]

    def __iter__(self) -> Iterator[str]:
        with reading(self.name):
            yield from self.pieces


@dataclass(frozen=True)
class _File:
    path: Path
    rows: RowReader

    def __iter__(self) -> Iterator[str]:
        if not is_plain(self.path):
            yield from open_table(self.path, self.rows)
            return
        with open_text(self.path) as file:
            while piece := file.read(PIECE_CHARACTERS):
                yield checked_text(piece)

    def shards(self, wanted: int) -> Iterable[Iterable[str]]:
        return (
            open_table(self.path, self.rows).shards(wanted) if format_of(self.path) == ".parquet" else [self]
        )


@dataclass(frozen=True)
class Record:
    row: Row
    place: str  # in messages
    folder: Path  # that paths in the row start from


class Corpus:
    def __init__(self, source: DataSource, tokenizer: Any, splits: tuple[str, ...]) -> None:
        self.source, self.rows = source, RowReader(source.column, tokenizer)
        self.files = [] if source.is_data_set else source.files()
        if source.is_data_set:
            advice = "\nIt was taken for a hub data set, as no such path exists." if source.on_hub else ""
            with reading(source.name, advice):
                self._data_set = open_data_set(source, splits, self.rows)
        elif source.config or source.split:
            raise InputError(
                f"data: {source.path} is no data set or folder, so it has no `config` or `split`"
            )
        elif source.column and all(map(is_plain, self.files)):
            raise InputError(f"data: {source.path} is plain text, so it has no `column`")

    def parts(self, wanted: int = 1) -> list[Iterable[str]]:
        """Stretches that can be read on their own, in order; files are split if fewer than `wanted`."""
        if not self.files:
            with reading(self.source.name):
                return [_Named(self.source.name, shard) for shard in self._data_set.shards(wanted)]
        parts: list[Iterable[str]] = []
        for file in (_File(path, self.rows) for path in self.files):
            with reading(file.path):
                shards = file.shards(wanted) if len(self.files) < wanted else [file]
            parts += [_Named(file.path, shard) for shard in shards]
        return parts

    def records(self) -> Generator[Record, None, None]:
        """The rows that are not blank, whole. Plain text has none."""
        for path in [path for path in self.files if not is_plain(path)] if self.files else [None]:
            name, folder = (path, path.parent) if path else (self.source.name, self.source.location)
            with reading(name):
                table = open_table(path, self.rows) if path else self._data_set
                for number, row in enumerate(table.records(), 1):
                    if any(cell not in (None, "") for cell in row.values()):
                        yield Record(row, f"row {number} of {name}", folder)

    def summary(self) -> str:
        """What has been read so far."""
        plain, tally = sum(map(is_plain, self.files)), self.rows.tally
        kinds = [f"{len(self.files):,} files"] if len(self.files) > 1 else []
        kinds += ["plain text"] if plain else []
        kinds += [str(tally)] if not plain or plain < len(self.files) else []
        others = sorted(set(self.source.matches()) - set(self.files)) if self.files else []
        unread = f"; other files, not read: {len(others):,}, such as `{others[0].name}`" if others else ""
        return ", ".join(kinds) + unread

    def __iter__(self) -> Iterator[str]:
        self.rows.tally = Tally()
        gap = ""
        for part in self.parts():
            for number, piece in enumerate(part):
                yield piece if number else gap + piece
                gap = GAP
