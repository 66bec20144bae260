"""From text to token ids: prompts, and windows that are packed and never padded."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer

from rankfold.config.sources import DataSource, as_source
from rankfold.data.chat import Chat
from rankfold.data.corpus import CALIBRATION_SPLITS, EVALUATION_SPLITS, Corpus, take
from rankfold.data.rows import GAP
from rankfold.data.sampling import SCAN_CHARACTERS, excerpts
from rankfold.errors import InputError

# The most that is tokenised in one call; a tokenizer needs over 100 bytes for each character.
WHOLE_CHARACTERS = 12 << 20
# Twice what English takes, so that an excerpt nearly always fills a window.
_CHARACTERS_PER_TOKEN = 8
# Where a text is cut off, its last tokens can differ from those of the whole.
_UNSETTLED_TOKENS = 1024


def _require(windows: Tensor, needed: int, tokens: int, source: DataSource) -> None:
    if len(windows) < needed:
        raise InputError(
            f"data: {source.name} has {tokens} tokens, which make {len(windows)} windows of "
            f"{windows.shape[1]}, and {needed} are needed; add text, or lower `samples` or `length`"
        )


class Text:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise InputError(f"model: cannot load the tokenizer in {folder}: {error}") from None
        self._folder, self._chat, bos = folder, Chat(self.tokenizer), self.tokenizer.bos_token_id
        self.prefix = [bos] if bos is not None and self.tokenizer("a").input_ids[:1] == [bos] else []

    def end_tokens(self, config: dict[str, Any]) -> frozenset[int]:
        """Chat models name the end of a turn in their generation settings, and often nowhere else."""
        path = self._folder / "generation_config.json"
        try:
            settings = json.loads(path.read_bytes()) if path.exists() else {}
            stated = [
                place.get("eos_token_id") for place in (settings, config, config.get("text_config") or {})
            ]
        except (ValueError, AttributeError) as error:
            raise InputError(f"model: cannot read {path}: {error}") from None
        ids: Any = next((ids for ids in (*stated, self.tokenizer.eos_token_id) if ids is not None), [])
        return frozenset(ids if isinstance(ids, list) else [ids])

    def prompt(self, question: str | list[dict[str, Any]], chat: bool = True) -> list[int]:
        """`question` is text, or the messages of a conversation."""
        tokenizer = self.tokenizer
        if chat and tokenizer.chat_template:
            messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
            try:
                text = self._chat.render(messages, add_generation_prompt=True)
            except (TemplateError, TypeError, ValueError) as error:
                raise InputError(f"the model's chat template refuses it: {error}") from None
            special = False  # the template writes them
        elif isinstance(question, str):
            text, special = question, True
        else:
            raise InputError(
                "`messages` need a chat template" + ("; the model has none" if chat else "; drop --no-chat")
            )
        try:
            text.encode()
        except UnicodeError:
            raise InputError("it is not valid UTF-8 text") from None
        if not (tokens := tokenizer(text, add_special_tokens=special, verbose=False).input_ids):
            raise InputError("it is empty, and the tokenizer adds no start token")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def cut(self, tokens: Tensor, length: int, single_bos: bool = False) -> Tensor:
        """Consecutive windows, each starting with BOS if the tokenizer adds one.

        With `single_bos`, a BOS in `tokens` that would follow that one is dropped; chat templates write them.
        """
        body = length - len(self.prefix)
        if single_bos and self.prefix:
            keep, dropped = torch.ones_like(tokens, dtype=torch.bool), 0
            for position in (tokens == self.prefix[0]).nonzero().flatten().tolist():
                if (position - dropped) % body == 0:
                    keep[position], dropped = False, dropped + 1
            tokens = tokens[keep]
        windows = tokens[: len(tokens) // body * body].view(-1, body)
        return torch.cat([torch.tensor(self.prefix, dtype=tokens.dtype).expand(len(windows), -1), windows], 1)

    def _encode(self, text: str) -> Tensor:
        slices = (
            text[start : start + WHOLE_CHARACTERS] for start in range(0, len(text) or 1, WHOLE_CHARACTERS)
        )
        ids = (self.tokenizer(part, add_special_tokens=False, verbose=False).input_ids for part in slices)
        return torch.cat([torch.tensor(part, dtype=torch.int32) for part in ids])

    def first_windows(self, data: str | DataSource, length: int, samples: int | None) -> Tensor:
        """The first `samples` windows, or all. Reads little more than they take."""
        corpus = Corpus(as_source(data), self.tokenizer, EVALUATION_SPLITS)
        pieces, text = iter(corpus), ""
        more = (samples * length + _UNSETTLED_TOKENS) * _CHARACTERS_PER_TOKEN if samples else SCAN_CHARACTERS
        while True:
            added = take(pieces, more)
            text, ended = text + added, len(added) <= more
            if not (ended or samples):
                raise InputError(
                    f"data: {corpus.source.name} has over {more:,} characters, too many to score them all; "
                    "set `evaluation.samples` or `--samples`"
                )
            tokens = self._encode(text)
            windows = self.cut(tokens if ended else tokens[:-_UNSETTLED_TOKENS], length, corpus.rows.has_chat)
            if ended or len(windows) >= (samples or 1):
                _require(windows, samples or 1, len(tokens), corpus.source)
                return windows[:samples]
            more = len(text)

    def _scattered(self, corpus: Corpus, length: int, seed: int, expected: int) -> Iterator[Tensor]:
        """A window from the middle of each excerpt; when excerpts run out, windows from what they left."""
        tokens, left = self._encode(""), []
        for excerpt in excerpts(corpus, length * _CHARACTERS_PER_TOKEN, seed, 2 * expected):
            tokens = torch.cat([tokens, self._encode(GAP + excerpt if len(tokens) else excerpt)])
            start = max(len(tokens) - length, 0) // 2
            if len(window := self.cut(tokens[start : start + length], length, corpus.rows.has_chat)):
                yield window[:1]
                left += [tokens[:start], tokens[start + length :]]
                tokens = tokens[:0]
        yield from self.cut(torch.cat([*left, tokens]), length, corpus.rows.has_chat).split(1)

    def draw(
        self, data: str | DataSource, length: int, samples: int, seed: int, spare: int
    ) -> tuple[Tensor, Tensor]:
        """`samples` random windows, and up to `spare` others. The first do not depend on `spare`."""
        corpus, wanted = Corpus(as_source(data), self.tokenizer, CALIBRATION_SPLITS), samples + spare
        text = take(iter(corpus), WHOLE_CHARACTERS)
        if len(text) <= WHOLE_CHARACTERS:
            tokens = self._encode(text)
            windows = self.cut(tokens, length, corpus.rows.has_chat)
            windows = windows[
                torch.from_numpy(np.random.default_rng(seed).permutation(len(windows)))[:wanted]
            ]
        else:
            windows = torch.cat(list(islice(self._scattered(corpus, length, seed, wanted), wanted)))
            tokens = windows[:, len(self.prefix) :]
        _require(windows, samples, tokens.numel(), corpus.source)
        return windows[:samples], windows[samples:]
