"""A source as a model reads it: windows of text, or rows with images where the model can see."""

import logging

from rankfold.config.sources import DataSource
from rankfold.data.corpus import CALIBRATION_SPLITS, EVALUATION_SPLITS, Corpus
from rankfold.data.image_samples import ImageReader, has_images
from rankfold.data.sequences import Sequences
from rankfold.data.text import Text
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Reader:
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self.text = Text(checkpoint.source.folder, trust_remote_code)
        self._images = ImageReader(checkpoint.source.folder, trust_remote_code)
        self._sees = checkpoint.blueprint.sees

    def _with_images(self, source: DataSource, splits: tuple[str, ...]) -> Corpus | None:
        if self._sees and has_images(corpus := Corpus(source, self.text.tokenizer, splits)):
            return corpus
        if source.images or source.processor:
            cause = "has no `image` column, or names a text `column`" if self._sees else "meets a text model"
            raise InputError(f"data: {source.name} {cause}, so `images` and `processor` do not apply")
        if self._sees:
            log.info("%s is read as text, without images", source.name)
        return None

    def first(self, source: DataSource, length: int, samples: int | None) -> Sequences:
        if corpus := self._with_images(source, EVALUATION_SPLITS):
            return self._images.first(corpus, length, samples)
        return Sequences(self.text.first_windows(source, length, samples))

    def draw(
        self, source: DataSource, length: int, samples: int, seed: int, spare: int
    ) -> tuple[Sequences, Sequences]:
        """`samples` random sequences, and up to `spare` others."""
        if corpus := self._with_images(source, CALIBRATION_SPLITS):
            rows = self._images.draw(corpus, length, samples, seed, spare)
            return rows[:samples], rows[samples:]
        drawn, others = self.text.draw(source, length, samples, seed, spare)
        return Sequences(drawn), Sequences(others)
