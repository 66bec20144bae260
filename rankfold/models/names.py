"""From the names in a checkpoint to the model's own. The only user of transformers' loading internals."""

from copy import deepcopy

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


class Names:
    def __init__(self, model: PreTrainedModel, stored: list[str]) -> None:
        self._model = model
        mapping = get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._patterns: dict[str, str] = {}
        wanted, prefix = model.state_dict(), model.base_model_prefix
        # Several stored tensors make one of the model's when experts are fused.
        self.parts: dict[str, list[str]] = {}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if key in wanted and name not in wanted:
                name, pattern = key, None
            if name in wanted:
                self.parts.setdefault(name, []).append(key)
                if pattern is not None:
                    self._patterns[key] = pattern

    def converted(self, name: str) -> bool:
        return self.parts[name][0] in self._patterns

    def published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors under the names, and in the parts, that the hub's checkpoints have."""
        return {
            name: part.clone() if part._is_view() else part
            for name, part in revert_weight_conversion(self._model, tensors).items()
        }

    def assemble(self, name: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensor `name` from its stored parts, with any others that are split from them."""
        keys = self.parts[name]
        converter = deepcopy(self._converters[self._patterns[keys[0]]])
        for key in keys:
            converter.add_tensor(name, key, self._patterns[key], stored[key])
        tensors = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}
