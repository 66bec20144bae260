"""Rows with images, through the model's own processor and chat template."""

import heapq
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import AutoProcessor

from rankfold.config.section import suggest
from rankfold.config.sources import DataSource
from rankfold.data.corpus import Corpus, Record, reading
from rankfold.data.fields import Message, is_filled, listed
from rankfold.data.image_rows import ImageRow, image_cells
from rankfold.data.sequences import Extent, ImageSample, Question, Sequences
from rankfold.data.text import log_source
from rankfold.errors import InputError

_FIRST_ROWS = 1000
# A data set's rows carry their images, so looking through all of them could fetch terabytes.
_DATA_SET_ROWS = 10_000


def has_images(corpus: Corpus) -> bool:
    """Naming a `column` asks for its text alone."""
    if corpus.source.column:
        return False
    with closing(corpus.records()) as records:
        return any(image_cells(record.row) for record in islice(records, _FIRST_ROWS))


class ImageReader:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder, self._trust = folder, trust_remote_code

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)
        except (ImportError, OSError, ValueError) as error:
            raise InputError(f"model: cannot load the processor in {self._folder}: {error}") from None
        if not (hasattr(processor, "image_processor") and processor.chat_template):
            raise InputError(
                f"model: {self._folder} has no image processor with a chat template; add its files, or name "
                "the data's text `column` to leave the images out"
            )
        processor.tokenizer("")  # its first call changes its settings, which threads must not do
        return processor

    def _render(self, messages: list[Message]) -> str:
        return self._processor.apply_chat_template(messages, tokenize=False)

    def _inputs(self, row: ImageRow, source: DataSource, length: int | None = None) -> dict[str, Tensor]:
        text, bos = self._render(row.messages), self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=[text],
            images=[row.open_images()] if row.images else None,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
            **source.processor,
        )
        shape = inputs["input_ids"].shape
        return {name: value[:, :length] if value.shape == shape else value for name, value in inputs.items()}

    def _question(self, row: ImageRow, length: int) -> Question:
        """The answers' texts differ in one token. Counting from the end leaves the images' tokens out."""
        texts = [self._render([*row.messages[:-1], row.reply(choice)]) for choice in range(row.choices)]
        variants = self._processor.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        for back, letters in enumerate(zip(*map(reversed, variants), strict=False), 1):
            if len(set(letters)) == row.choices and len(set(map(len, variants))) == 1:
                return Question(length - back, letters)
        raise InputError("the tokenizer has no single token for each choice's letter")

    def _sample(self, source: DataSource, length: int, whole: bool, record: Record) -> Sequences:
        with reading(record.place):
            row = ImageRow.of(
                record.row, Path(source.images).expanduser() if source.images else record.folder
            )
            inputs = self._inputs(row, source)
            tokens = inputs["input_ids"][0].int()
            placeholder = self._processor.tokenizer.convert_tokens_to_ids(str(self._processor.image_token))
            start = max((tokens == placeholder).nonzero().flatten().tolist(), default=-1) + 1
            question = self._question(row, len(tokens)) if row.choices else None
            if len(tokens) > length and (start + 2 > length or (question and whole)):
                raise InputError(
                    f"it takes {len(tokens)} tokens, and `length` is {length}; raise that, or make the "
                    "images smaller with the source's `processor` settings"
                )
        digest = xxhash.xxh3_128(str(length if len(tokens) > length else None).encode())
        for value in inputs.values():
            digest.update(str(value.shape).encode() + value.numpy().tobytes())
        extent = Extent(start, min(len(tokens), length), question if len(tokens) <= length else None)
        sample = ImageSample(extent, digest.hexdigest(), partial(self._inputs, row, source, length))
        return Sequences(torch.nn.functional.pad(tokens, (0, length - len(tokens)))[None], {0: sample})

    def _sequences(
        self, source: DataSource, records: list[Record], length: int, needed: int, cut: int = 0
    ) -> Sequences:
        """The first `cut` rows are not scored, so they may lose their ends."""
        known = self._processor.image_processor.to_dict()
        for key in source.processor.keys() - known.keys():
            raise InputError(f"data: the image processor has no setting `{key}`; {suggest(key, known)}")
        if len(records) < needed:
            raise InputError(
                f"data: {source.name} has {len(records)} rows, and {needed} are needed; add rows, or lower "
                "`samples`"
            )
        scored = [number >= cut for number in range(len(records))]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            rows = Sequences.join(pool.map(partial(self._sample, source, length), scored, records))
        extents = [sample.extent for sample in rows.image_samples.values()]
        seen, asked = sum(e.start > 0 for e in extents), sum(e.question is not None for e in extents)
        columns = {name: None for record in records for name, cell in record.row.items() if is_filled(cell)}
        summary = f"{len(rows)} rows, {seen} with images, {asked} multiple-choice, from {listed(columns)}"
        # Before the processor, which repeats an image's placeholder hundreds of times.
        text = self._render(ImageRow.of(records[0].row, Path()).messages)
        tokenizer = self._processor.tokenizer
        log_source(
            source, summary, tokenizer, tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        )
        return rows

    def first(self, corpus: Corpus, length: int, samples: int | None) -> Sequences:
        return self._sequences(corpus.source, list(islice(corpus.records(), samples)), length, samples or 1)

    def draw(self, corpus: Corpus, length: int, samples: int, seed: int, spare: int) -> Sequences:
        """`samples` random rows, then up to `spare` others. The first do not depend on `spare`."""
        reach = None if corpus.files else max(_DATA_SET_ROWS, 2 * samples)
        records: Iterator[Record] = islice(corpus.records(), reach)
        keys = random.Random(seed)
        drawn = heapq.nsmallest(samples + spare, records, key=lambda _: keys.random())
        return self._sequences(corpus.source, drawn, length, samples, cut=samples)
