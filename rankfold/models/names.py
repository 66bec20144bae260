"""From the names in a checkpoint to the model's own. The only user of transformers' loading internals."""

from copy import deepcopy

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rankfold.errors import InputError
from rankfold.models.blueprint import cause
from rankfold.models.runtime.rankfold_kernel import GROUP
from rankfold.models.tensor_files import Header


def packed_shape(scales: Tensor) -> Tensor:
    """compressed-tensors' `weight_shape`."""
    return torch.tensor([len(scales), scales.shape[1] * GROUP])


class Names:
    def __init__(self, model: PreTrainedModel, headers: dict[str, Header], native: bool = False) -> None:
        """`native` says that the tensors have the model's own names and layouts already."""
        self._model = model
        mapping = get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._patterns: dict[str, str] = {}
        wanted, prefix = model.state_dict(), model.base_model_prefix
        # Several stored tensors make one of the model's when experts are fused.
        self.parts: dict[str, list[str]] = {}
        self.unused: list[str] = []  # stored tensors that the model has no place for
        for key in sorted(headers, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if key in wanted and (native or name not in wanted):
                name, pattern = key, None
            if name not in wanted:
                self.unused.append(key)
                continue
            self.parts.setdefault(name, []).append(key)
            if pattern is not None:
                self._patterns[key] = pattern
        self.shapes = {name: headers[keys[0]].shape for name, keys in self.parts.items()}
        self._first: dict[
            str, str
        ] = {}  # for tensors that are split from one, the name their converter knows
        for name in [name for name in self.parts if self.converted(name)]:
            self._try_conversion(name, headers)

    def _try_conversion(self, name: str, headers: dict[str, Header]) -> None:
        """Converting without data tells the names and shapes that come out."""
        keys = self.parts[name]
        try:
            made = self.assemble(name, {key: torch.empty(headers[key].shape, device="meta") for key in keys})
        except (RuntimeError, LookupError, ValueError) as error:
            raise InputError(
                f"model: the tensors that make up {name}, such as {keys[0]}, are incomplete or do not fit "
                f"config.json ({cause(error)}); fetch the model again"
            ) from None
        for other, tensor in made.items():
            self.parts[other], self.shapes[other], self._first[other] = keys, tuple(tensor.shape), name

    def converted(self, name: str) -> bool:
        return self.parts[name][0] in self._patterns

    def published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors under the names, and in the parts, that the hub's checkpoints have."""
        banks = [
            name
            for name, t in tensors.items()
            if t.ndim == 3 and name.endswith((".weight_packed", ".weight_scale"))
        ]
        parts = revert_weight_conversion(
            self._model, {name: t for name, t in tensors.items() if name not in banks}
        )
        for name in banks:  # the rows of their codes and scales are parted as those of their weights are
            bank, _, role = name.rpartition(".weight")
            for key, part in revert_weight_conversion(self._model, {bank: tensors[name]}).items():
                parts |= {key + role: part} | (
                    {f"{key}_shape": packed_shape(part)} if role == "_scale" else {}
                )
        return {name: part.clone() if part._is_view() else part for name, part in parts.items()}

    def assemble(self, name: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensor `name` from its stored parts, with any others that are split from them."""
        keys, name = self.parts[name], self._first.get(name, name)
        converter = deepcopy(self._converters[self._patterns[keys[0]]])
        for key in keys:
            converter.add_tensor(name, key, self._patterns[key], stored[key])
        tensors = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}
