"""Checks that the files which an output gets are enough for the source's tokenizer and processor."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from rankfold.data.fields import listed
from rankfold.errors import InputError
from rankfold.models.blueprint import cause
from rankfold.models.checkpoint import Checkpoint

_PROBE = "It's 12,345.6 km to  Zürich (東京, Москва)?\n\n\tdef f(x): return 🙂 "
_PROBED_WORDS = 1000


def _behaviour(tokenizer: Any, text: str) -> tuple[Any, ...]:
    return tokenizer(text, verbose=False).input_ids, len(tokenizer), tokenizer.chat_template


def _processor_behaviour(folder: Path, trust_remote_code: bool, text: str) -> tuple[Any, ...]:
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return _behaviour(processor.tokenizer, text), processor.chat_template, processor.image_processor.to_dict()


def _difference(checkpoint: Checkpoint, tokenizer: Any, copy: Path, trust_remote_code: bool) -> str | None:
    words = range(0, len(tokenizer), max(1, len(tokenizer) // _PROBED_WORDS))
    text, expected = _PROBE + tokenizer.decode([*words, *tokenizer.all_special_ids]), None
    copied = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code)
    if _behaviour(copied, text) != _behaviour(tokenizer, text):
        return "its tokenizer gives other ids"
    if checkpoint.blueprint.sees:
        with suppress(Exception):  # a job on text needs no processor, nor the packages that one imports
            expected = _processor_behaviour(checkpoint.source.folder, trust_remote_code, text)
    if expected and _processor_behaviour(copy, trust_remote_code, text) != expected:
        return "its processor has other settings or gives other ids"
    return None


def check_copied_files(checkpoint: Checkpoint, tokenizer: Any, trust_remote_code: bool) -> None:
    """`tokenizer` is the source's. Most folders leave nothing behind, and need no second one loaded."""
    if not (left := checkpoint.source.doubtful(bool(checkpoint.blueprint.code))):
        return
    with tempfile.TemporaryDirectory() as scratch:
        # transformers names its copy of a tokenizer's own code after the folder, so the name must not vary.
        copy = Path(scratch, "rankfold_output")
        copy.mkdir()
        (copy / "config.json").write_text(json.dumps(checkpoint.blueprint.config))
        for name, path in checkpoint.companions().items():
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).symlink_to(path)
        try:
            difference = _difference(checkpoint, tokenizer, copy, trust_remote_code)
        except Exception as error:  # a tokenizer's code can raise anything
            difference = f"its tokenizer or processor does not load ({cause(error)})"
    if difference:
        raise InputError(
            f"model: an output would not get {listed(left)} of {checkpoint.source.name}, and then "
            f"{difference}; save the tokenizer there with save_pretrained, or give the file that it needs a "
            "name such as `vocab.EXT` or `NAME.model`"
        )
