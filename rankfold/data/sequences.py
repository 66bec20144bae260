"""What a pass runs over: full windows of text, and shorter rows that come with images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Question:
    """A multiple-choice question, which the token at `position` answers."""

    position: int
    letters: tuple[int, ...]  # each choice's token


@dataclass(frozen=True)
class Extent:
    """The part of a row that is used. Predictions count from `start` on, which is after its last image."""

    start: int
    length: int
    question: Question | None = None


@dataclass(frozen=True)
class ImageSample:
    """A row that went through the model's processor."""

    extent: Extent
    digest: str
    # Pixels are far larger than their files, so they are made again when they are needed.
    inputs: Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class Sequences:
    tokens: Tensor  # [sequences, length]; a sample's row is cut to its extent before any layer sees it
    image_samples: dict[int, ImageSample] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def used_tokens(self) -> int:
        padding = sum(self.length - sample.extent.length for sample in self.image_samples.values())
        return self.tokens.numel() - padding

    def __getitem__(self, chosen: slice | list[int]) -> "Sequences":
        rows = range(len(self))[chosen] if isinstance(chosen, slice) else chosen
        image_samples = {
            new: self.image_samples[old] for new, old in enumerate(rows) if old in self.image_samples
        }
        return Sequences(self.tokens[chosen], image_samples)

    def windows(self) -> Tensor:
        """The tokens of the rows that are plain text."""
        return self[[row for row in range(len(self)) if row not in self.image_samples]].tokens

    def only_images(self, length: int) -> "Sequences":
        """`length` must hold each of them."""
        part = self[list(self.image_samples)]
        return Sequences(torch.nn.functional.pad(part.tokens, (0, length - self.length)), part.image_samples)

    @classmethod
    def join(cls, parts: Iterable["Sequences"]) -> "Sequences":
        tokens: list[Tensor] = []
        image_samples: dict[int, ImageSample] = {}
        rows = 0
        for part in parts:
            image_samples |= {rows + row: sample for row, sample in part.image_samples.items()}
            tokens.append(part.tokens)
            rows += len(part)
        return cls(torch.cat(tokens), image_samples)
