"""What is needed to build a model without its weights. It is small, so workers need no checkpoint."""

import json
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from rankfold.errors import InputError
from rankfold.models.files import INDEX
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_model import check_format
from rankfold.models.runtime.rankfold_tools import HINT, HINT_KEY

# A config can ask for further outputs, which are gathered from the layers and change no logit.
_ONLY_LOGITS = {
    "output_router_logits": False,
    "output_hidden_states": False,
    "output_attentions": False,
    "return_dict": True,
}


def cause(error: BaseException) -> str:
    """Another library's error, on one line."""
    words = textwrap.shorten(str(error).removeprefix("model: "), 400)
    return words if isinstance(error, InputError) else f"{type(error).__name__}: {words}"


def attention_options(config: PreTrainedConfig) -> dict[str, str]:
    """Keywords for building the model. sdpa would ignore a soft cap on the attention scores."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if capped else {}


def _take_quantisation(config: dict[str, Any]) -> Any:
    places = [place for place in (config, config.get("text_config")) if isinstance(place, dict)]
    keys = ("quantization_config", "compression_config")  # the second is compressed-tensors' earlier name
    found = [place.pop(key) for place in places for key in keys if place.get(key)]
    return found[0] if found else None


@dataclass(frozen=True)
class Blueprint:
    config: dict[str, Any]  # of the stock architecture
    code: dict[str, bytes]  # the model's own files, only where the user trusts them
    forms: dict[str, Spec]  # the modules that are compressed already
    quantisation: Any = None  # the source's `quantization_config`; `config` describes the model in floats

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool) -> "Blueprint":
        try:
            config = json.loads((folder / "config.json").read_bytes())
            if not isinstance(config, dict):
                raise ValueError("it is not a JSON object")
            if not isinstance(config.get("model_type"), str):
                raise ValueError("it names no `model_type`")
            description = config.pop("rankfold", None)
            if description:
                check_format(description)
        except (OSError, ValueError) as error:
            raise InputError(f"model: cannot read {folder / 'config.json'}: {error}") from None
        if description:
            config.pop("auto_map", None)
            config |= description["source"]
            if config.get(HINT_KEY) == HINT:
                del config[HINT_KEY]
        weights = config.pop("transformers_weights", None)  # an output's shards have other names
        if weights not in (None, "model.safetensors", INDEX):
            raise InputError(
                f"model: its config.json takes the weights from `{weights}`; rename that file to "
                f"model.safetensors or {INDEX}, and remove `transformers_weights`"
            )
        own_code = "AutoModelForCausalLM" in (config.get("auto_map") or {})
        if config.get("model_type") not in CONFIG_MAPPING_NAMES and not (own_code and trust_remote_code):
            remedy = (
                "it needs its own code; read that, then set `trust_remote_code: true`"
                if own_code
                else "upgrade transformers"
            )
            raise InputError(f"model: transformers does not know `{config.get('model_type')}`; {remedy}")
        if not (own_code and trust_remote_code):
            config.pop("auto_map", None)
        code = {path.name: path.read_bytes() for path in folder.glob("*.py")} if "auto_map" in config else {}
        return cls(config, code, description["modules"] if description else {}, _take_quantisation(config))

    @property
    def sees(self) -> bool:
        """Whether it is a vision-language model."""
        known = self.config["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return known and "vision_config" in self.config and not self.code

    @property
    def latent_width(self) -> int:
        """What DeepSeek's latent attention caches for a token in one layer; 0 for any other attention."""
        config = self.config.get("text_config") or self.config
        return config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0) if config.get("kv_lora_rank") else 0

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            # transformers names its copy of a model's own code after the folder, so the name must not vary.
            folder = Path(scratch) / "rankfold_source"
            folder.mkdir()
            for name, content in (self.code | {"config.json": json.dumps(self.config).encode()}).items():
                (folder / name).write_bytes(content)
            yield folder

    def _parse(self, folder: Path) -> PreTrainedConfig:
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=bool(self.code))
        except Exception as error:  # each config class validates in its own way
            raise InputError(f"model: transformers cannot use its config.json: {cause(error)}") from None

    def parsed(self) -> PreTrainedConfig:
        with self._folder() as folder:
            return self._parse(folder)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The stock model on the meta device."""
        with self._folder() as folder:
            config = self._parse(folder)
            causal = self.code or self.sees or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
            if not causal or config.is_encoder_decoder:
                raise InputError(f"model: `{config.model_type}` is not a causal language model")
            for part in (config, config.get_text_config()):
                for key, value in _ONLY_LOGITS.items():
                    if getattr(part, key, value) != value:
                        setattr(part, key, value)
            builder = AutoModelForImageTextToText if self.sees else AutoModelForCausalLM
            try:
                with torch.device("meta"):
                    model = builder.from_config(
                        config, dtype=dtype, trust_remote_code=bool(self.code), **attention_options(config)
                    )
            except ImportError as error:
                raise InputError(
                    f"model: `{config.model_type}` needs a further package: {cause(error)}"
                ) from None
            except Exception as error:
                raise InputError(
                    f"model: transformers cannot build its config.json: {cause(error)}"
                ) from None
        _keep_in_float32(model, dtype)
        for part in (model, model.base_model):
            # No window is padded, though one may start or end with the padding token's id.
            part.warn_if_padding_and_no_attention_mask = _no_warning
        return model.eval().requires_grad_(False)


def once_per_architecture[Result](find: Callable[[Blueprint], Result]) -> Callable[[Blueprint], Result]:
    """Caches what follows from the stock architecture alone. A job asks several times, and each answer builds
    a model."""

    @lru_cache(16)
    def known(config: str, code: tuple[tuple[str, bytes], ...]) -> Result:
        return find(Blueprint(json.loads(config), dict(code), {}))

    return wraps(find)(lambda blueprint: known(json.dumps(blueprint.config), tuple(blueprint.code.items())))


@once_per_architecture
def shared_skeleton(blueprint: Blueprint) -> PreTrainedModel:
    """For reading only."""
    return blueprint.skeleton()


def _no_warning(*args: Any) -> None:
    pass


def _keep_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """As `from_pretrained` does for the tensors that a model marks as sensitive, such as a router's bias."""
    if patterns := [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]:
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search("|".join(patterns), name):
                tensor.data = tensor.data.float()


def layer_path(model: PreTrainedModel) -> str:
    """The name of the list of decoder layers, such as `model.layers`."""
    config = model.config.get_text_config()
    # The decoder half of BART and its like has a depth of its own.
    depth = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)
    for decoder in (model.get_decoder(), model.base_model):
        inside = set(decoder.modules())
        for name, module in model.named_modules():
            if module in inside and isinstance(module, torch.nn.ModuleList) and len(module) == depth:
                return name
    raise InputError(
        f"model: {type(model).__name__} has no single list of decoder layers, so it cannot be streamed"
    )
