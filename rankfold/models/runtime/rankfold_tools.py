"""Makes a compressed model known to the tools that go by class names: pipelines and `transformers serve`."""

import sys
from functools import cache
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

# Without `trust_remote_code`, transformers builds the stock class and has no place for a message of ours. But
# it quotes this setting of config.json as it refuses it.
HINT_KEY = "experts_implementation"
HINT = "none: rankfold compressed this model, so load it with trust_remote_code=True"


def clear_hint(config: Any) -> None:
    if getattr(config, f"_{HINT_KEY}", None) == HINT:
        setattr(config, f"_{HINT_KEY}", None)


class ConfigLoader:
    """The `AutoConfig` of `auto_map`, which gives the stock config.

    `transformers serve` runs no other code of a folder, and then looks for the model's class in transformers.
    """

    models: tuple[type, ...] = ()

    @classmethod
    def register_for_auto_class(cls) -> None:
        # The package makes several module objects of itself, which share only their class.
        for model in cls.models:
            setattr(type(sys.modules["transformers"]), model.__name__, model)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = AutoConfig.from_pretrained(*args, **kwargs | {"trust_remote_code": False})
        clear_hint(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded


@cache
def _unused_config(name: str) -> type:
    return type(f"{name}Config", (), {})


def list_for_pipelines(model: Any) -> None:
    """A pipeline reports an unlisted class as unsupported. The stock config keeps its stock class."""
    for auto, mapping in (
        ("AutoModelForCausalLM", MODEL_FOR_CAUSAL_LM_MAPPING),
        ("AutoModelForImageTextToText", MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ):
        name = type(model).__name__
        if getattr(model.config, "auto_map", {}).get(auto, "").endswith(f".{name}"):
            mapping.register(_unused_config(name), type(model))
