"""From text to token ids: prompts, and windows that are packed and never padded."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from rankfold.config.sources import DataSource, as_source, plain_line
from rankfold.data.chat import Chat
from rankfold.data.corpus import CALIBRATION_SPLITS, EVALUATION_SPLITS, Corpus
from rankfold.data.encoding import encode_chunks
from rankfold.data.long_text import take
from rankfold.data.rows import GAP
from rankfold.data.sampling import SCAN_CHARACTERS, excerpts
from rankfold.errors import InputError

log = logging.getLogger(__name__)

# Calibration tokenises a corpus whole up to this size. Another would change draws, and so stored keys.
WHOLE_CHARACTERS = 12 << 20
# Twice what English takes, so that an excerpt nearly always fills a window.
_CHARACTERS_PER_TOKEN = 8
_SHOWN_CHARACTERS = 300
_SETTINGS_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "*.model", "*.tiktoken", "vocab.*")


def _require(windows: Tensor, needed: int, tokens: int, source: DataSource) -> None:
    if len(windows) < needed:
        raise InputError(
            f"data: {source.name} has {tokens} tokens, which make {len(windows)} windows of "
            f"{windows.shape[1]}, and {needed} are needed; add text, or lower `samples` or `length`"
        )


def log_source(source: DataSource, summary: str, tokenizer: Any, start: Sequence[int]) -> None:
    """`start` is decoded, so that the user sees what the model sees. Its repr has no control characters."""
    shown = tokenizer.decode(start, clean_up_tokenization_spaces=False)[:_SHOWN_CHARACTERS]
    log.info("%s: %s. It starts: %r", source.name, plain_line(summary), shown)


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Without its files, transformers may build a tokenizer that has special tokens and little else.
        if tokenizer.vocab_size > len(tokenizer.all_special_ids) + 2:
            return tokenizer
        cause = "its vocabulary is empty; fetch its files again"
    except ImportError as error:  # it names the package to install
        cause = str(error).strip()
    except MemoryError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        cause = f"{str(error).strip() or type(error).__name__}; if the file is damaged, fetch it again"
    for path in (folder / name for name in _SETTINGS_FILES if (folder / name).exists()):
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"model: cannot read {path}: {error}; mend it, or fetch it again") from None
    if found := sorted(path.name for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)):
        raise InputError(f"model: cannot load the tokenizer in {folder} from {', '.join(found)}: {cause}")
    raise InputError(
        f"model: {folder} has no tokenizer; copy tokenizer.json and tokenizer_config.json there from the "
        "model that it was made from"
    )


class Text:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.tokenizer = _load_tokenizer(folder, trust_remote_code)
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
            text = self._chat.render(messages, add_generation_prompt=True)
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

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _chunks(self, pieces: Iterable[str]) -> Iterator[Tensor]:
        return (torch.tensor(ids, dtype=torch.int32) for ids in encode_chunks(self._ids, pieces))

    def _encode(self, text: str) -> Tensor:
        return torch.cat(list(self._chunks([text])))

    def _log(self, corpus: Corpus, start: str, extent: str) -> None:
        ids = self._ids(start[:_SHOWN_CHARACTERS])
        ids = ids if corpus.rows.has_chat and ids[:1] == self.prefix else self.prefix + ids
        log_source(
            corpus.source,
            corpus.summary() + extent,
            self.tokenizer,
            ids,
        )

    def first_windows(self, data: str | DataSource, length: int, samples: int | None) -> Tensor:
        """The first `samples` windows, or all. Reads little more than they take."""
        corpus = Corpus(as_source(data), self.tokenizer, EVALUATION_SPLITS)
        whole = None if samples else take(corpus, SCAN_CHARACTERS)
        if whole and len(whole) > SCAN_CHARACTERS:
            raise InputError(
                f"data: {corpus.source.name} has over {SCAN_CHARACTERS:,} characters, too many to score them "
                "all; set `evaluation.samples` or `--samples`"
            )
        pieces, chunks, count = iter(corpus if whole is None else whole), [], 0
        # One token more for each window, as `cut` may drop a chat template's BOS.
        first, enough = next(pieces, ""), samples * (length + 1) if samples else math.inf
        for chunk in self._chunks(chain([first], pieces)):
            chunks.append(chunk)
            count += len(chunk)
            if count >= enough:
                break
        self._log(corpus, first, "" if count < enough else "; only its start is read")
        windows = self.cut(torch.cat(chunks), length, corpus.rows.has_chat)
        _require(windows, samples or 1, count, corpus.source)
        return windows[:samples]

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
        text = take(corpus, WHOLE_CHARACTERS)
        whole = len(text) <= WHOLE_CHARACTERS
        if whole:
            tokens = torch.cat(list(self._chunks(text)))
            windows = self.cut(tokens, length, corpus.rows.has_chat)
            windows = windows[
                torch.from_numpy(np.random.default_rng(seed).permutation(len(windows)))[:wanted]
            ]
        else:
            windows = torch.cat(list(islice(self._scattered(corpus, length, seed, wanted), wanted)))
            tokens = windows[:, len(self.prefix) :]
        self._log(corpus, text[:_SHOWN_CHARACTERS], "" if whole else "; sampled in excerpts")
        _require(windows, samples, tokens.numel(), corpus.source)
        return windows[:samples], windows[samples:]
