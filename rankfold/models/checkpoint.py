"""Reads a safetensors checkpoint one layer at a time, under the model's own tensor names."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, layer_path
from rankfold.models.names import Names
from rankfold.models.runtime.rankfold_forms import Spec, install_forms
from rankfold.models.source import Source

Tensors = dict[str, Tensor]

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Weights:
    """Some or all of one layer: tensors and the specs of compressed modules, named within the layer."""

    tensors: Tensors
    forms: dict[str, Spec]

    def __or__(self, newer: "Weights") -> "Weights":
        return Weights(self.tensors | newer.tensors, self.forms | newer.forms)


@dataclass(frozen=True)
class Header:
    dtype: str
    shape: tuple[int, ...]


def _open(path: Path) -> Any:
    try:
        # The default, mmap, would keep every page that it has read resident.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise InputError(f"model: {path} is damaged ({error}); fetch it again") from None


class Checkpoint:
    def __init__(self, name: str, trust_remote_code: bool = False, fetch: bool = True) -> None:
        """Without `fetch`, absent weights are described from the config, and cannot be read."""
        self.source = Source(name)
        self.blueprint = Blueprint.read(self.source.folder, trust_remote_code)
        if self.blueprint.config.get("quantization_config"):
            raise InputError(f"model: {name} is quantised already; start from its float weights")
        self.files = self.source.weight_files() if fetch or self.source.has_weights() else []
        self._file_of: dict[str, Path] = {}
        headers = {}
        for path in self.files:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    view = file.get_slice(key)
                    headers[key], self._file_of[key] = Header(view.get_dtype(), tuple(view.get_shape())), path

        model = self.blueprint.skeleton()
        install_forms(model, self.blueprint.forms)
        headers = headers if self.files else self._expected_headers(model)
        self.layer_path = layer_path(model)
        self.depth = len(model.get_submodule(self.layer_path))
        self.names = Names(model, list(headers))
        # Of tied tensors only the first is read, and it serves under all their names.
        self.tied = dict(model.all_tied_weights_keys)
        parts = self.names.parts
        for copy, first in list(self.tied.items()):
            if copy in parts and first in parts and not self._same(parts[copy][0], parts[first][0]):
                del self.tied[copy]  # transformers also leaves such a pair untied
            elif copy in parts:
                parts.setdefault(first, parts.pop(copy))
        self._check(model.state_dict(), headers)
        self.dtypes = {name: _DTYPES[headers[keys[0]].dtype] for name, keys in parts.items()}
        self.sizes = {
            name: sum(math.prod(headers[key].shape) for key in keys) * self.dtypes[name].itemsize
            for name, keys in parts.items()
        }
        # Such as a vision tower, which text does not pass through.
        self._side_models = tuple(
            f"{name}."
            for name, module in model.named_modules()
            if isinstance(module, PreTrainedModel) and name and not self.layer_path.startswith(f"{name}.")
        )
        self._head = next(
            name for name, module in model.named_modules() if module is model.get_output_embeddings()
        )
        self._embedding = next(
            name for name, module in model.named_modules() if module is model.get_input_embeddings()
        )

    def _expected_headers(self, model: PreTrainedModel) -> dict[str, Header]:
        config = self.blueprint.config.get("text_config", {}) | self.blueprint.config
        stated = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
        stated = _DTYPES.get(self.source.dtype_on_hub() or "", stated)
        codes = {dtype: code for code, dtype in _DTYPES.items()}
        return {
            name: Header(codes[stated if tensor.is_floating_point() else tensor.dtype], tuple(tensor.shape))
            for name, tensor in model.state_dict().items()
            if name not in model.all_tied_weights_keys
        }

    def _same(self, first: str, second: str) -> bool:
        return torch.equal(*self._read_stored([first, second]).values())

    def _check(self, wanted: Tensors, headers: dict[str, Header]) -> None:
        parts = self.names.parts
        splits = any(self.names.converted(name) for name in parts)
        for name, tensor in wanted.items():
            if name not in parts:
                if name in self.tied or (splits and name.startswith(self.layer_path)):
                    continue
                raise InputError(f"model: {self.source.name} lacks the tensor {name}")
            header = headers[parts[name][0]]
            if (
                header.dtype not in _DTYPES
                or _DTYPES[header.dtype].is_floating_point != tensor.is_floating_point()
            ):
                raise InputError(f"model: {name} is quantised ({header.dtype}); start from float weights")
            if not self.names.converted(name) and header.shape != tensor.shape:
                raise InputError(
                    f"model: {name} has shape {header.shape}, but config.json gives {tuple(tensor.shape)}"
                )

    def _read_stored(self, keys: Iterable[str]) -> Tensors:
        by_file = defaultdict(list)
        for key in keys:
            by_file[self._file_of[key]].append(key)
        stored: Tensors = {}
        for path, group in by_file.items():
            with _open(path) as file:
                stored |= {key: file.get_tensor(key) for key in group}
        return stored

    def read(self, names: Iterable[str]) -> Tensors:
        tensors: Tensors = {}
        for name in names:
            tensors |= self.names.assemble(name, self._read_stored(self.names.parts[name]))
        return tensors

    def companions(self) -> dict[str, Path]:
        return self.source.companions(with_code=bool(self.blueprint.code))

    def prefix(self, layer: int) -> str:
        return f"{self.layer_path}.{layer}."

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the embedding, which compression leaves alone."""
        name = f"{self._embedding}.weight"
        return self.dtypes[self.tied.get(name, name)]

    @cached_property
    def layer_bytes(self) -> list[int]:
        prefixes = map(self.prefix, range(self.depth))
        return [
            sum(size for name, size in self.sizes.items() if name.startswith(prefix)) for prefix in prefixes
        ]

    def outer_names(self) -> list[str]:
        """The tensors outside the layers."""
        return [name for name in self.sizes if not name.startswith(self.layer_path + ".")]

    def _outer(self, without: str, with_tower: bool = False) -> Tensors:
        names = [name for name in [*self.outer_names(), *self.tied] if name != f"{without}.weight"]
        names = [name for name in names if with_tower or not name.startswith(self._side_models)]
        stored = self.read({self.tied.get(name, name) for name in names})
        return {name: stored[self.tied.get(name, name)] for name in names}

    def stem(self, with_tower: bool = False) -> Tensors:
        return self._outer(self._head, with_tower)

    def head(self) -> Tensors:
        return self._outer(self._embedding)

    def kind_of(self, name: str) -> str:
        """What a tensor belongs to, in a user's words."""
        if name.startswith((f"{self._embedding}.", f"{self._head}.")):
            return "embeddings and head"
        if name.startswith(self._side_models):
            return "vision tower" if self.blueprint.sees else "other parts"
        return "routed experts" if "experts" in name.split(".") else "other parts"

    def layer(self, index: int) -> Weights:
        prefix = self.prefix(index)
        tensors = self.read(name for name in self.sizes if name.startswith(prefix))
        forms = {name: spec for name, spec in self.blueprint.forms.items() if name.startswith(prefix)}
        return Weights(
            {name.removeprefix(prefix): tensor for name, tensor in tensors.items()},
            {name.removeprefix(prefix): spec for name, spec in forms.items()},
        )

    def layers(self, indices: Iterable[int]) -> Iterator[tuple[int, Weights]]:
        return read_ahead([(self, index) for index in indices])


def read_ahead(order: list[tuple[Checkpoint, int]]) -> Iterator[tuple[int, Weights]]:
    """Reads each layer while the caller works on the one before it."""
    with ThreadPoolExecutor(1) as reader:
        reads = [reader.submit(Checkpoint.layer, *first) for first in order[:1]]
        for position, (_, index) in enumerate(order):
            reads += [reader.submit(Checkpoint.layer, *ahead) for ahead in order[position + 1 : position + 2]]
            yield index, reads.pop(0).result()
