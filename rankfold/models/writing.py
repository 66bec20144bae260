"""The files of a checkpoint that is being written."""

import json
import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel

from rankfold.models.blueprint import Blueprint, shared_skeleton
from rankfold.models.checkpoint import Checkpoint, Tensors, Weights
from rankfold.models.files import INDEX
from rankfold.models.runtime.rankfold_experts import is_bank
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_model import ENTRY, modelling_files
from rankfold.models.runtime.rankfold_tables import is_table
from rankfold.models.runtime.rankfold_tools import HINT, HINT_KEY
from rankfold.models.tensor_files import copy_tensors

log = logging.getLogger(__name__)


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def _by_weight(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, list[str]]:
    """Names outside the layers, each alone, but a packed table's all under that of its stored `weight`."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        # The second is how compressed-tensors names a packed weight's parts.
        module = name.rpartition(".matrix.")[0] or name.rpartition(".weight_")[0]
        weight = f"{module}.weight" if module in (checkpoint.embedding_name, checkpoint.head_name) else name
        groups.setdefault(checkpoint.tied.get(weight, weight), []).append(name)
    return groups


def _outer_shards(checkpoint: Checkpoint) -> list[list[str]]:
    """The tensors outside the layers, in shards no larger than the largest layer, tensor or table."""
    groups = _by_weight(checkpoint, checkpoint.outer_names()).values()
    sizes = [sum(checkpoint.sizes[name] for name in names) for names in groups]
    limit = max(*checkpoint.layer_bytes, *sizes)
    shards: list[list[str]] = []
    room = 0
    for names, size in zip(groups, sizes, strict=True):
        if size > room:
            shards.append([])
            room = limit + limit // 8
        shards[-1] += names
        room -= size
    return shards


@dataclass(frozen=True)
class Shard:
    file: str
    sizes: dict[str, int]  # the bytes of each tensor in it


def total_size(shards: list[Shard]) -> int:
    return sum(size for shard in shards for size in shard.sizes.values())


class ShardWriter:
    """Writes a checkpoint that differs from `source` in its tables and its layers, each layer in a shard.

    It keeps nothing between shards, so any process may write any of them, in any order.
    """

    def __init__(self, folder: Path, source: Checkpoint, hub_names: bool = False) -> None:
        self._folder, self._source, self._hub_names = folder, source, hub_names
        self._outer = _outer_shards(source)
        self.outer_count = len(self._outer) + bool(source.carried)

    def _path(self, number: int) -> Path:
        count = self.outer_count + self._source.depth
        return self._folder / f"model-{number + 1:05d}-of-{count:05d}.safetensors"

    def _write(self, number: int, tensors: Tensors) -> Shard:
        tensors = self._source.names.published(tensors) if self._hub_names else tensors
        path = self._path(number)
        try:
            save_file({name: t.contiguous().cpu() for name, t in tensors.items()}, path, {"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"cannot write {path}: {error}") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # save_file ignores the umask
        return Shard(path.name, {name: tensor.nbytes for name, tensor in tensors.items()})

    def outer_names(self, number: int) -> list[str]:
        """The source's tensors in that shard. Those that are only carried along are not named."""
        return list(self._outer[number]) if number < len(self._outer) else []

    def write_outer(self, number: int, replaced: Weights | None = None) -> Shard:
        """`replaced` has tables under full names. Those that belong in this shard displace the source's."""
        if number < len(self._outer):
            given = replaced.tensors if replaced else {}
            own, new = _by_weight(self._source, self._outer[number]), _by_weight(self._source, given)
            tensors = self._source.read(name for key in own if key not in new for name in own[key])
            return self._write(
                number, tensors | {name: given[name] for key in own for name in new.get(key, ())}
            )
        path, carried = self._path(number), self._source.carried
        copy_tensors(carried, path)
        return Shard(path.name, {key: header.nbytes for key, header in carried.items()})

    def write_layer(self, index: int, tensors: Tensors) -> Shard:
        prefix = self._source.prefix(index)
        return self._write(self.outer_count + index, {prefix + name: t for name, t in tensors.items()})

    def finish(self, shards: list[Shard], files: dict[str, bytes]) -> None:
        """Adds the index of `shards`, the source's tokenizer and other files, and `files`."""
        for name, path in self._source.companions().items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, self._folder / name)
        if left := self._source.source.left_behind(bool(self._source.blueprint.code)):
            log.info("not part of the model, so not copied: %s", ", ".join(map(repr, left)))
        places = {name: shard.file for shard in shards for name in sorted(shard.sizes)}
        index = {"metadata": {"total_size": total_size(shards)}, "weight_map": places}
        for name, content in (files | {INDEX: to_json(index)}).items():
            (self._folder / name).write_bytes(content)


def format_of(spec: Spec) -> int:
    """The first format that holds a module of this spec. An output takes the lowest that it can."""
    if is_bank(spec):
        return 3
    types = {part["type"] for part in spec.values() if isinstance(part, dict)}
    return 2 if "int" in types or "outputs" in spec or "inputs" in spec or is_table(spec) else 1


def _reference(model: PreTrainedModel) -> str:
    module, name = type(model).__module__, type(model).__name__
    if not module.startswith("transformers."):
        return f".{module.rpartition('.')[2]}.{name}"
    return f"transformers.{name}" if hasattr(transformers, name) else f"{module}.{name}"


def describing_files(
    blueprint: Blueprint, forms: dict[str, Spec], model: PreTrainedModel | None = None
) -> dict[str, bytes]:
    """`config.json`, and the modelling files if any module is compressed. `model` saves building one."""
    if not forms:
        return {"config.json": to_json(blueprint.config)}
    model = model or shared_skeleton(blueprint)
    classes = {"AutoModelForCausalLM": model, "AutoModel": model.base_model}
    classes |= (
        {"AutoModelForImageTextToText": model, "AutoModelForMultimodalLM": model} if blueprint.sees else {}
    )
    references = list(dict.fromkeys(map(_reference, classes.values())))
    auto_map = {auto: f"{ENTRY}.Rankfold{type(instance).__name__}" for auto, instance in classes.items()}
    version = max(map(format_of, forms.values()))
    description = {
        "format_version": version,
        "classes": references,
        "source": {
            key: blueprint.config[key] for key in ("architectures", "auto_map") if key in blueprint.config
        },
        "modules": forms,
    }
    config = blueprint.config | {
        "architectures": [f"Rankfold{type(model).__name__}"],
        "auto_map": {"AutoConfig": f"{ENTRY}.RankfoldConfig"}
        | blueprint.config.get("auto_map", {})
        | auto_map,
        "rankfold": description,
    }
    if version > 1:  # the readers of format 1 would stop at it too
        config.setdefault(HINT_KEY, HINT)
    return modelling_files(references) | {"config.json": to_json(config)}
