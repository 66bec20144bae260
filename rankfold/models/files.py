"""Finds a model's files, in a folder or on the hub."""

import json
import re
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

import huggingface_hub

from rankfold.config.job import checked_model_name
from rankfold.errors import InputError
from rankfold.models import hub
from rankfold.models.runtime.rankfold_model import ENTRY

INDEX = "model.safetensors.index.json"
# What a checkpoint carries besides its weights and config.json. Other files may be private, so they stay.
_COMPANIONS = (
    *("*tokenizer*.json", "*tekken*.json", "*.tokenizer", "tokenizer.model.*"),
    *("*.model", "*.tiktoken", "*.spm", "vocab.*", "*vocab*.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
    *("*processor*.json", "generation_config.json", "*.jinja", "chat_template.json"),
    *("special_tokens*.json", "added_tokens*.json"),
    *("LICEN[SC]E*", "NOTICE*", "USE_POLICY*"),
)
_OWN_CODE = ("*.py", "*_config.json")  # and the settings that it may read
# A processor keeps further templates and tokenizers in folders.
_FOLDERS = ("additional_chat_templates", "*_tokenizer")
_RUNTIME = (f"{ENTRY}.py", "rankfold_*.py")
_PICKLES = ("*model*.bin", "*model*.pt", "*.pth")
_WEIGHTS = (*_PICKLES, "*.safetensors", "*.index.json", "*.gguf")
_DESCRIPTIONS = ("config.json", "README.md", "report.*", "rankfold*.json", ".*")
# What training runs and model pages leave beside a model, and no tokenizer reads.
_BYSTANDERS = (
    *(
        "training_args.bin",
        "optimizer.*",
        "scheduler.pt",
        "trainer_*",
        "*results.json",
        "checkpoint-*",
        "runs",
    ),
    *("*.md", "*.png", "*.jpg", "*.pdf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*onnx", "original"),
)
_QUOTED_FILE = re.compile(rb"""["'](\w[\w.-]*\.[A-Za-z]\w*)["']""")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


class ModelFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = checked_model_name(name)
        self.on_hub = not Path(name).expanduser().is_dir()
        self.commit: str | None = None
        if self.on_hub:
            patterns = ["config.json", INDEX, *_OWN_CODE, *_COMPANIONS, *(f"{name}/*" for name in _FOLDERS)]
            self.folder = hub.download(name, revision, patterns)
            self.commit = self.folder.name  # later downloads keep to it, even if the branch moves
            if absent := [file for file in self._named_by_code if not (self.folder / file).exists()]:
                hub.download(name, self.commit, absent)
        elif revision:
            raise InputError(f"revision: it is for a model on the hub, and {name} is a folder; remove it")
        else:
            self.folder = Path(name).expanduser().resolve()
            self._refuse_broken_links()

    def _refuse_broken_links(self) -> None:
        """A copy of a folder in the hub's cache holds only links."""
        for path in sorted(self.folder.iterdir()):
            if not path.exists() and _matches(
                path.name, (*_COMPANIONS, "config.json", "model*.safetensors*")
            ):
                raise InputError(
                    f"model: {path} is a link to a file that is missing; copy the model with `cp -rL`, "
                    "or fetch it again"
                )

    def refuse_adapter(self) -> None:
        if (self.folder / "adapter_config.json").exists():
            raise InputError(
                f"model: {self.name} has adapter_config.json, and rankfold compresses whole models. Merge "
                "the adapter into its base: peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER)"
                ".merge_and_unload().save_pretrained(FOLDER), then copy the tokenizer's files there. "
                "If the weights are merged already, remove that file"
            )

    def _code(self) -> list[Path]:
        return [path for path in self.folder.glob("*.py") if not _matches(path.name, _RUNTIME)]

    @cached_property
    def _named_by_code(self) -> set[str]:
        """The code of a tokenizer or processor that brings its own, and the files that this code names."""
        if not any(b'"auto_map"' in path.read_bytes() for path in self.folder.glob("*_config.json")):
            return set()
        quoted = {name.decode() for path in self._code() for name in _QUOTED_FILE.findall(path.read_bytes())}
        names = quoted | {path.name for path in self._code()}
        return {name for name in names if not _matches(name, (*_WEIGHTS, *_DESCRIPTIONS))}

    def companions(self, with_code: bool) -> dict[str, Path]:
        """Tokenizer, processor, generation and licence files, by their names in the folder."""
        own = [*self._code(), *self.folder.glob("*_config.json")] if with_code else []
        named = self._named_by_code | {path.name for path in own}
        paths = [
            path for path in self.folder.iterdir() if path.name in named or _matches(path.name, _COMPANIONS)
        ]
        paths += [path for folder in _FOLDERS for path in self.folder.glob(f"{folder}/*")]
        return {path.relative_to(self.folder).as_posix(): path for path in sorted(paths) if path.is_file()}

    def left_behind(self, with_code: bool) -> list[str]:
        """The files here that are neither read nor carried over."""
        used = {*self.companions(with_code), *self._weight_names(), INDEX}
        names = (path.name for path in sorted(self.folder.iterdir()) if path.is_file())
        return [
            name for name in names if name not in used and not _matches(name, (*_DESCRIPTIONS, *_RUNTIME))
        ]

    def doubtful(self, with_code: bool) -> list[str]:
        """Files and folders that are not carried over, though a tokenizer or processor may read them."""
        copied = {name.partition("/")[0] for name in self.companions(with_code)}
        harmless = (*_WEIGHTS, *_DESCRIPTIONS, *_RUNTIME, *_BYSTANDERS)
        names = (path.name for path in sorted(self.folder.iterdir()))
        return [name for name in names if name not in copied and not _matches(name, harmless)]

    def _weight_names(self) -> list[str]:
        if (self.folder / "model.safetensors").exists() or not (self.folder / INDEX).exists():
            return ["model.safetensors"]
        try:
            names = {
                str(name) for name in json.loads((self.folder / INDEX).read_bytes())["weight_map"].values()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            names = set()
        if not names:
            raise InputError(f"model: {self.folder / INDEX} is damaged; fetch it again")
        return sorted(names)

    def has_weights(self) -> bool:
        return all((self.folder / name).exists() for name in self._weight_names())

    def _why_no_weights(self) -> str:
        if other := min(self.folder.glob("*.safetensors"), default=None):
            return (
                f"has {other.name}, but neither model.safetensors nor {INDEX}, which lists the shards; "
                "fetch the model again, or save it with save_pretrained"
            )
        if self.on_hub or any(_matches(path.name, _PICKLES) for path in self.folder.iterdir()):
            return (
                "has no safetensors weights, and loading pickled ones can run code. "
                f"If you trust them, convert them: AutoModelForCausalLM.from_pretrained({self.name!r})"
                ".save_pretrained(FOLDER), then copy the tokenizer's files there"
            )
        return f"has no weights: it needs model.safetensors, or shards with {INDEX}; fetch the model again"

    def weight_files(self) -> list[Path]:
        """Downloads them where needed."""
        names = self._weight_names()
        if self.on_hub and not self.has_weights():
            hub.download(self.name, self.commit, names)
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.on_hub and huggingface_hub.is_offline_mode():
            raise InputError(f"model: the cache lacks {missing[0]} of {self.name}, and HF_HUB_OFFLINE is set")
        if missing == ["model.safetensors"]:
            raise InputError(f"model: {self.name} {self._why_no_weights()}")
        if missing:
            raise InputError(f"model: {self.name} lacks {missing[0]}, which its index names; fetch it again")
        return [self.folder / name for name in names]
