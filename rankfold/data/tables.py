"""Files of rows and data sets, as streams, so that no copy of them is left on disk."""

import atexit
import glob
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rankfold.config.sources import DataSource, format_of
from rankfold.data.csv_rows import csv_rows
from rankfold.data.fields import Row
from rankfold.data.json_rows import json_rows
from rankfold.data.rows import RowReader
from rankfold.errors import InputError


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


def _records(stream: Any, shard: int | None = None) -> Iterator[Row]:
    stream = stream if shard is None else stream.shard(stream.num_shards, shard)
    # Pictures and sounds stay undecoded.
    return iter(stream.decode(False) if stream.features else stream)


@dataclass(frozen=True)
class Table:
    """Iterating gives its text, in pieces."""

    records: Callable[[], Iterator[Row]]
    rows: RowReader
    stream: Any = None  # if `datasets` reads it

    @classmethod
    def of(cls, stream: Any, rows: RowReader) -> "Table":
        return cls(partial(_records, stream), rows, stream)

    def shards(self, wanted: int) -> list["Table"]:
        """Parts that can be read on their own: files, or Parquet's row groups if the files are too few."""
        stream = self.stream if self.stream.num_shards >= wanted else self.stream.reshard()
        if stream.num_shards == 1:
            return [self]
        return [Table(partial(_records, stream, index), self.rows) for index in range(stream.num_shards)]

    def __iter__(self) -> Iterator[str]:
        return self.rows.pieces(self.records())


def open_table(path: Path, rows: RowReader) -> Table:
    kind = format_of(path)[1:]
    where = {"data_files": glob.escape(str(path.absolute())), "split": "train"}
    if kind == "parquet":
        # By default a batch is a row group, which can be the whole file.
        return Table.of(_stream(kind, **where, batch_size=1000), rows)
    if kind == "arrow":
        return Table.of(_stream(kind, **where), rows)
    if kind in ("csv", "tsv"):
        return Table(partial(csv_rows, path, rows.in_header), rows)
    return Table(partial(json_rows, path), rows)


def _local_data_set(source: DataSource) -> Any:
    """`datasets` picks the files itself, so it is shown a folder of links that lacks any store or output."""
    folder = source.location.absolute()
    if not source.holds_results:
        return _stream(str(folder), name=source.config)
    view = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, view, ignore_errors=True)  # streams open their files late
    for file in source.files():
        link = Path(view) / file.absolute().relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())
    return _stream(view, name=source.config)


def open_data_set(source: DataSource, splits: tuple[str, ...], rows: RowReader) -> Table:
    """Takes the source's split, else the first of `splits` that exists, else the only one."""
    found = _stream(source.path, name=source.config) if source.on_hub else _local_data_set(source)
    wanted = [source.split] if source.split else [*splits, *(found if len(found) == 1 else ())]
    for split in wanted:
        if split in found:
            return Table.of(found[split], rows)
    raise InputError(f"there is no split `{wanted[0]}`; set `split` to one of {', '.join(found)}")
