"""Rows, saved in each data format, and a reader for them."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rankfold.data.text import Text


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, separator=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=max(2, len(rows) // 10))
    return out.getvalue()


def from_windows(content):
    return "\ufeff" + content.replace("\n", "\r\n")


def save(name, content):
    content = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def text_for(tokenizer, template=None):
    tokenizer.chat_template = template
    tokenizer.save_pretrained("tokenizer")
    return Text(Path("tokenizer"), False)
