"""Reads a safetensors checkpoint one layer at a time, under the model's own tensor names."""

import re
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, layer_path
from rankfold.models.files import ModelFiles
from rankfold.models.hub import headers_on_hub
from rankfold.models.names import Names
from rankfold.models.quantised_formats import QuantisedFormat, float_dtype
from rankfold.models.runtime.rankfold_forms import Spec, install_forms
from rankfold.models.runtime.rankfold_tables import table_specs
from rankfold.models.tensor_files import DTYPES, FLOATS, Header, read_headers

Tensors = dict[str, Tensor]

_GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration|ImageTextToText|Vision2Seq|MultimodalLM")
# Constants that older versions of transformers saved, and that the model now computes.
_REBUILT = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$")


@dataclass(frozen=True)
class Weights:
    """Tensors and the specs of compressed modules. Those of a layer are named within it."""

    tensors: Tensors
    forms: dict[str, Spec]

    def __or__(self, newer: "Weights") -> "Weights":
        return Weights(self.tensors | newer.tensors, self.forms | newer.forms)


@dataclass(frozen=True)
class Part:
    """Tensors that are used together, such as a layer or the head. It is small, and names its checkpoint."""

    checkpoint: str
    names: tuple[str, ...]
    prefix: str = ""  # taken off the names
    rows: range | None = None  # of a single matrix that is stored as it is used


class Checkpoint:
    def __init__(
        self, name: str, trust_remote_code: bool = False, fetch: bool = True, revision: str | None = None
    ) -> None:
        """Without `fetch`, absent weights are described from the config, and cannot be read."""
        self.id = uuid.uuid4().hex  # a worker's copy keeps it
        self.source = ModelFiles(name, revision)
        self.source.refuse_adapter()
        self.blueprint = Blueprint.read(self.source.folder, trust_remote_code)
        quantised = QuantisedFormat(stated) if (stated := self.blueprint.quantisation) else None
        model = self._skeleton()
        self._check_head(model)
        self.layer_path = layer_path(model)
        self.depth = len(model.get_submodule(self.layer_path))
        self.files = self.source.weight_files() if fetch or self.source.has_weights() else []
        on_disk = {key: header for path in self.files for key, header in read_headers(path).items()}
        if not self.files and self.source.on_hub:
            on_disk = headers_on_hub(self.source.name, self.source.commit)
        # A quantised source's tensors as they are stored. Everywhere else they count as the floats they mean.
        self.quantised_bytes = sum(header.nbytes for header in on_disk.values()) if quantised else 0
        self.headers = headers = self._float_headers(model, on_disk, quantised)
        self.names = self._names(model)
        # Such as a multi-token prediction head, which only other tools run. It goes into outputs as it is.
        self.carried = {key: headers[key] for key in self.names.unused if not _REBUILT.search(key)}
        # Of tied tensors only the first is read, and it serves under all their names.
        self.tied = dict(model.all_tied_weights_keys)
        self._parts = parts = dict(self.names.parts)
        self._check(model.state_dict())
        for tied, first in list(self.tied.items()):
            if tied in parts and first in parts and not self._same(parts[tied][0], parts[first][0]):
                del self.tied[tied]  # transformers also leaves such a pair untied
            elif tied in parts:
                parts.setdefault(first, parts.pop(tied))
        self.converted = {name for name in self.names.parts if self.names.converted(name)}
        self.dtypes = {name: DTYPES[headers[keys[0]].dtype] for name, keys in parts.items()}
        shapes = model.state_dict()
        self.sizes = {name: shapes[name].numel() * dtype.itemsize for name, dtype in self.dtypes.items()}
        # Such as a vision tower, which text does not pass through.
        self._side_models = tuple(
            f"{name}."
            for name, module in model.named_modules()
            if isinstance(module, PreTrainedModel) and name and not self.layer_path.startswith(f"{name}.")
        )
        self.head_name = next(
            name for name, module in model.named_modules() if module is model.get_output_embeddings()
        )
        self.embedding_name = next(
            name for name, module in model.named_modules() if module is model.get_input_embeddings()
        )

    def _skeleton(self) -> PreTrainedModel:
        model = self.blueprint.skeleton()
        install_forms(model, self.blueprint.forms)
        return model

    @cached_property
    def names(self) -> Names:
        """Holds a model, so it is not pickled, and a worker builds it only if a tensor needs converting."""
        return self._names(self._skeleton())

    def _names(self, model: PreTrainedModel) -> Names:
        # Outputs have the model's own names, and so have headers that were made up from the config.
        made_up = not any(header.nbytes for header in self.headers.values())
        return Names(model, self.headers, native=bool(self.blueprint.forms) or made_up)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "names"}

    def untied(self) -> "Checkpoint":
        """The same model, where each tied tensor is a copy of its own."""
        twin = copy(self)
        twin.id, twin.tied = uuid.uuid4().hex, {}
        twin.blueprint = replace(
            self.blueprint, config=self.blueprint.config | {"tie_word_embeddings": False}
        )
        for name in ("_parts", "dtypes", "sizes"):
            known = getattr(self, name)
            setattr(twin, name, known | {tied: known[first] for tied, first in self.tied.items()})
        return twin

    def is_visible(self) -> bool:
        """Whether this machine can read the files that the checkpoint was opened on."""
        files = {part.file for key, header in self.headers.items() for part in header.parts(key).values()}
        return all(file and file.is_visible() for file in files)

    def _float_headers(
        self, model: PreTrainedModel, on_disk: dict[str, Header], quantised: QuantisedFormat | None
    ) -> dict[str, Header]:
        if quantised is None:
            config = (self.blueprint.config.get("text_config") or {}) | self.blueprint.config
            stated = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
            return on_disk if self.files or on_disk else self._expected_headers(model, stated)
        # The shape of packed integers is in a tensor, which has not been fetched.
        if not self.files and (not on_disk or any(key.endswith(("_packed", "_g_idx")) for key in on_disk)):
            return self._expected_headers(model, DTYPES[float_dtype(on_disk)])
        return quantised.as_floats(on_disk)

    def _expected_headers(self, model: PreTrainedModel, stated: torch.dtype) -> dict[str, Header]:
        codes = {dtype: code for code, dtype in reversed(DTYPES.items())}
        return {
            name: Header(codes[stated if tensor.is_floating_point() else tensor.dtype], tuple(tensor.shape))
            for name, tensor in model.state_dict().items()
            if name not in model.all_tied_weights_keys
        }

    def _same(self, first: str, second: str) -> bool:
        """Until the weights are fetched, the config is believed."""
        return not self.files or torch.equal(self.headers[first].read(), self.headers[second].read())

    def _check_head(self, model: PreTrainedModel) -> None:
        stated = self.blueprint.config.get("architectures") or [type(model).__name__]
        if not any(name == type(model).__name__ or _GENERATES.search(str(name)) for name in stated):
            raise InputError(
                f"model: {self.source.name} is a {stated[0]}, and rankfold compresses only causal language "
                "models; compress the language model that it was trained from"
            )
        if model.get_output_embeddings() is None:
            raise InputError(f"model: {type(model).__name__} has no head that predicts the next token")

    def _check(self, wanted: Tensors) -> None:
        parts, partners = self._parts, {first: tied for tied, first in self.tied.items()} | self.tied
        for name, tensor in wanted.items():
            if name in self.tied and name.startswith(f"{self.layer_path}."):
                raise InputError(
                    f"model: {name} is tied to {self.tied[name]}, and rankfold cannot compress layers "
                    "that share weights"
                )
            if name not in parts:
                if partners.get(name) in parts:
                    continue
                raise InputError(f"model: {self.source.name} lacks the tensor {name}; fetch the model again")
            for header in (self.headers[key] for key in parts[name]):
                if header.dtype not in DTYPES or (header.dtype in FLOATS) != tensor.is_floating_point():
                    raise InputError(
                        f"model: {name} is quantised ({header.dtype}), and no `quantization_config` in "
                        "config.json says how; start from float weights"
                    )
            if len(parts[name]) > 1 and not self.names.converted(name):
                raise InputError(
                    f"model: its files hold {name} twice, as {' and '.join(parts[name])}; remove one"
                )
            if (shape := self.names.shapes[name]) != tensor.shape:
                raise InputError(
                    f"model: {name} has shape {shape}, but config.json gives {tuple(tensor.shape)}"
                )

    def _headers_of(self, name: str, rows: range | None) -> dict[str, Header]:
        keys = self._parts[self.tied.get(name, name)]
        return {key: self.headers[key].rows(rows) if rows else self.headers[key] for key in keys}

    def stored(self, part: Part) -> dict[str, Header]:
        """What the files hold of `part`, under their own keys."""
        headers = (item for name in part.names for item in self._headers_of(name, part.rows).items())
        return dict(item for key, header in headers for item in header.parts(key).items())

    def _matrix_prefix(self, table: str) -> str:
        """Where a packed table's matrix lies. A tied head has none of its own."""
        tied = "matrix" not in self.blueprint.forms.get(table, {"matrix": None})
        return f"{self.embedding_name if tied else table}.matrix."

    def _tables_in(self, part: Part) -> dict[str, Spec]:
        """The packed tables that `part` can run. A tied head needs the embedding, which holds its matrix."""
        return {
            name: spec
            for name, spec in table_specs(self.blueprint.forms).items()
            if f"{self._matrix_prefix(name)}codes" in part.names
            and ("matrix" in spec or f"{name}.weight" in part.names)
        }

    def assemble(self, part: Part, stored: Tensors) -> Weights:
        """`part` from the tensors that `stored` names, on whichever device they are."""
        made: Tensors = {}
        for first in dict.fromkeys(self.tied.get(name, name) for name in part.names):
            own = {key: one.made_from(key, stored) for key, one in self._headers_of(first, part.rows).items()}
            converted = first in self.converted
            made[first] = self.names.assemble(first, own)[first] if converted else own[self._parts[first][0]]
        tensors = {name: made[self.tied.get(name, name)] for name in part.names}
        forms = self.blueprint.forms if part.prefix else self._tables_in(part)
        return Weights(
            {name.removeprefix(part.prefix): tensor for name, tensor in tensors.items()},
            {
                name.removeprefix(part.prefix): spec
                for name, spec in forms.items()
                if name.startswith(part.prefix)
            },
        )

    def load(self, part: Part) -> Weights:
        return self.assemble(part, {key: header.read() for key, header in self.stored(part).items()})

    def read(self, names: Iterable[str]) -> Tensors:
        return self.load(Part(self.id, tuple(names))).tensors

    def companions(self) -> dict[str, Path]:
        return self.source.companions(with_code=bool(self.blueprint.code))

    def prefix(self, layer: int) -> str:
        return f"{self.layer_path}.{layer}."

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the embedding's `weight`, which a packed one keeps without its values."""
        name = f"{self.embedding_name}.weight"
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

    def outer(self, without: str = "", with_tower: bool = False) -> Part:
        names = [name for name in [*self.outer_names(), *self.tied] if name != f"{without}.weight"]
        if self._matrix_prefix(self.head_name) != self._matrix_prefix(self.embedding_name):
            names = [name for name in names if not name.startswith(f"{without}.matrix.")]
        return Part(
            self.id, tuple(name for name in names if with_tower or not name.startswith(self._side_models))
        )

    def stem(self, with_tower: bool = False) -> Part:
        """What runs before the layers."""
        return self.outer(self.head_name, with_tower)

    def head(self) -> Part:
        """What runs after the layers."""
        return self.outer(self.embedding_name)

    def kind_of(self, name: str) -> str:
        """What a tensor belongs to, in a user's words."""
        if name.startswith((f"{self.embedding_name}.", f"{self.head_name}.")):
            return "embeddings and head"
        if name.startswith(self._side_models):
            return "vision tower" if self.blueprint.sees else "other parts"
        return "routed experts" if "experts" in name.split(".") else "other parts"

    def layer(self, index: int, without: Container[str] = ()) -> Part:
        """`without` has names within the layer."""
        prefix = self.prefix(index)
        names = (name for name in self.sizes if name.startswith(prefix))
        return Part(
            self.id, tuple(name for name in names if name.removeprefix(prefix) not in without), prefix
        )

    def layers(self, indices: Iterable[int]) -> Iterator[tuple[int, Weights]]:
        return read_ahead(lambda index: (index, self.load(self.layer(index))), indices)


def read_ahead[Item, Result](read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Reads each item in a thread, while the caller works on the one before it."""
    with ThreadPoolExecutor(1) as reader:
        reads = []
        for item in items:
            reads.append(reader.submit(read, item))
            if len(reads) > 1:
                yield reads.pop(0).result()
        if reads:
            yield reads.pop().result()
