"""Finds a model's files, in a folder or on the hub."""

import json
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from rankfold.errors import InputError

INDEX = "model.safetensors.index.json"
# What a checkpoint carries besides its weights and config.json.
_COMPANIONS = (
    "*token*.json",
    "*processor*.json",
    "*_config.json",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "chat_template.json",
    "vocab.*",
    "merges.txt",
    "additional_chat_templates/*.jinja",
    "LICEN[SC]E*",
    "NOTICE*",
    "USE_POLICY*",
)


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        self.on_hub = not Path(name).expanduser().is_dir()
        self._revision: str | None = None
        self.folder = self._download(["config.json", INDEX, "*.py", *_COMPANIONS])
        self._revision = self.folder.name

    def _download(self, patterns: list[str]) -> Path:
        if not self.on_hub:
            return Path(self.name).expanduser().resolve()
        try:
            return Path(
                huggingface_hub.snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
            )
        except (OSError, HFValidationError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"model: `{self.name}` is no folder, nor on the hub: {reason}") from None

    def companions(self, with_code: bool) -> dict[str, Path]:
        """Tokenizer, processor, generation and licence files, by their names in the folder."""
        patterns = (*_COMPANIONS, "*.py") if with_code else _COMPANIONS
        paths = [*self.folder.glob("*"), *self.folder.glob("additional_chat_templates/*")]
        named = {path.relative_to(self.folder).as_posix(): path for path in sorted(paths) if path.is_file()}
        return {name: path for name, path in named.items() if any(fnmatch(name, glob) for glob in patterns)}

    def _weight_names(self) -> list[str]:
        if (self.folder / "model.safetensors").exists() or not (self.folder / INDEX).exists():
            return ["model.safetensors"]
        return sorted(set(json.loads((self.folder / INDEX).read_bytes())["weight_map"].values()))

    def has_weights(self) -> bool:
        return all((self.folder / name).exists() for name in self._weight_names())

    def weight_files(self) -> list[Path]:
        """Downloads them where needed."""
        names = self._weight_names()
        if not self.has_weights():
            self.folder = self._download(names)
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing == ["model.safetensors"]:
            raise InputError(
                f"model: {self.name} has no safetensors weights, and loading pickled ones can run code. "
                f"If you trust them, convert them: AutoModelForCausalLM.from_pretrained({self.name!r})"
                ".save_pretrained(FOLDER), then copy the tokenizer's files there"
            )
        if missing:
            raise InputError(f"model: {self.name} lacks {missing[0]}, which its index names; fetch it again")
        return [self.folder / name for name in names]
