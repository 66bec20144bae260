"""From text files to windows of token ids."""

import glob
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from rankfold.errors import InputError


def _files(data: str) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_dir():
        return sorted(path.rglob("*.txt"))
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _read(data: str) -> str:
    files = _files(data)
    if not files:
        raise InputError(f"data: no text file at {data}")
    try:
        return "\n\n".join(path.read_text("utf-8-sig") for path in files)
    except UnicodeError:
        raise InputError(f"data: {data} is not UTF-8 text; save it as UTF-8") from None


class Text:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise InputError(f"model: cannot load the tokenizer in {folder}: {error}") from None
        bos = self.tokenizer.bos_token_id
        self.prefix = [bos] if bos is not None and self.tokenizer("a").input_ids[:1] == [bos] else []

    def cut(self, tokens: Tensor, length: int) -> Tensor:
        """Consecutive windows, each starting with BOS if the tokenizer adds one."""
        body = length - len(self.prefix)
        windows = tokens[: len(tokens) // body * body].view(-1, body)
        return torch.cat([torch.tensor(self.prefix, dtype=tokens.dtype).expand(len(windows), -1), windows], 1)

    def _windows(self, data: str, length: int, at_least: int) -> Tensor:
        ids = self.tokenizer(_read(data), add_special_tokens=False, verbose=False).input_ids
        windows = self.cut(torch.tensor(ids, dtype=torch.int32), length)
        if len(windows) < at_least:
            raise InputError(
                f"data: {data} has {len(ids)} tokens, which make {len(windows)} windows of {length}, and "
                f"{at_least} are needed; add text, or lower `samples` or `length`"
            )
        return windows

    def first_windows(self, data: str, length: int, samples: int | None) -> Tensor:
        return self._windows(data, length, samples or 1)[:samples]

    def draw(self, data: str, length: int, samples: int, seed: int, spare: int) -> tuple[Tensor, Tensor]:
        """`samples` random windows, and up to `spare` others. The first do not depend on `spare`."""
        windows = self._windows(data, length, samples)
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(windows)))
        return windows[order[:samples]], windows[order[samples : samples + spare]]
