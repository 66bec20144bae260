"""A source as a model reads it: windows of text, or rows with images where the model can see."""

import logging

from rankfold.data import Source
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.corpus import CALIBRATION_SPLITS, EVALUATION_SPLITS, Corpus
from rankfold.models.scenes import Scenes, has_images
from rankfold.models.sequences import Sequences
from rankfold.models.text import Text

log = logging.getLogger(__name__)


class Reader:
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self.text = Text(checkpoint.source.folder, trust_remote_code)
        self._scenes = Scenes(checkpoint.source.folder, trust_remote_code)
        self._sees = checkpoint.blueprint.sees

    def _with_images(self, source: Source, splits: tuple[str, ...]) -> Corpus | None:
        if self._sees and has_images(corpus := Corpus(source, self.text.tokenizer, splits)):
            return corpus
        if source.images or source.processor:
            cause = "has no `image` column, or names a text `column`" if self._sees else "meets a text model"
            raise InputError(f"data: {source.name} {cause}, so `images` and `processor` do not apply")
        if self._sees:
            log.info("%s is read as text, without images", source.name)
        return None

    def first(self, source: Source, length: int, samples: int | None) -> Sequences:
        if corpus := self._with_images(source, EVALUATION_SPLITS):
            return self._scenes.first(corpus, length, samples)
        return Sequences(self.text.first_windows(source, length, samples))

    def draw(
        self, source: Source, length: int, samples: int, seed: int, spare: int
    ) -> tuple[Sequences, Sequences]:
        """`samples` random sequences, and up to `spare` others."""
        if corpus := self._with_images(source, CALIBRATION_SPLITS):
            rows = self._scenes.draw(corpus, length, samples, seed, spare)
            return rows[:samples], rows[samples:]
        drawn, others = self.text.draw(source, length, samples, seed, spare)
        return Sequences(drawn), Sequences(others)
