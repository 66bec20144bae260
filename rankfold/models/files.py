"""Finds a model's files, in a folder or on the hub."""

import errno
import json
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, NotASafetensorsRepoError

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


class ModelFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.on_hub = not Path(name).expanduser().is_dir()
        self._revision = revision
        self.folder = self._download(["config.json", INDEX, "*.py", *_COMPANIONS])
        self._revision = self.folder.name

    @property
    def commit(self) -> str | None:
        return self._revision if self.on_hub else None

    def _download(self, patterns: list[str]) -> Path:
        if not self.on_hub:
            return Path(self.name).expanduser().resolve()
        try:
            return Path(
                huggingface_hub.snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
            )
        except GatedRepoError:
            raise InputError(
                f"model: {self.name} is gated; accept its licence on the hub, and set HF_TOKEN"
            ) from None
        except (OSError, HFValidationError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise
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
        try:
            return sorted(set(json.loads((self.folder / INDEX).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError):
            raise InputError(f"model: {self.folder / INDEX} is damaged; fetch it again") from None

    def dtype_on_hub(self) -> str | None:
        """The code of most weights' dtype, from the headers alone. A config may state another."""
        if not self.on_hub or huggingface_hub.is_offline_mode():
            return None
        try:
            counts = huggingface_hub.get_safetensors_metadata(
                self.name, revision=self._revision
            ).parameter_count
        except (OSError, NotASafetensorsRepoError):
            return None  # fetching the weights will name the cause
        return max(counts, key=counts.__getitem__)

    def has_weights(self) -> bool:
        return all((self.folder / name).exists() for name in self._weight_names())

    def weight_files(self) -> list[Path]:
        """Downloads them where needed."""
        names = self._weight_names()
        if not self.has_weights():
            self.folder = self._download(names)
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.on_hub and huggingface_hub.is_offline_mode():
            raise InputError(f"model: the cache lacks {missing[0]} of {self.name}, and HF_HUB_OFFLINE is set")
        if missing == ["model.safetensors"]:
            raise InputError(
                f"model: {self.name} has no safetensors weights, and loading pickled ones can run code. "
                f"If you trust them, convert them: AutoModelForCausalLM.from_pretrained({self.name!r})"
                ".save_pretrained(FOLDER), then copy the tokenizer's files there"
            )
        if missing:
            raise InputError(f"model: {self.name} lacks {missing[0]}, which its index names; fetch it again")
        return [self.folder / name for name in names]
