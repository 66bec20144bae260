"""What is needed to build a model without its weights. It is small, so workers need no checkpoint."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from rankfold.errors import InputError
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_model import check_format


@dataclass(frozen=True)
class Blueprint:
    config: dict[str, Any]  # of the stock architecture
    code: dict[str, bytes]  # the model's own files, only where the user trusts them
    forms: dict[str, Spec]  # the modules that are compressed already

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool) -> "Blueprint":
        try:
            config = json.loads((folder / "config.json").read_bytes())
            if not isinstance(config, dict):
                raise ValueError("it is not a JSON object")
            description = config.pop("rankfold", None)
            if description:
                check_format(description)
        except (OSError, ValueError) as error:
            raise InputError(f"model: cannot read {folder / 'config.json'}: {error}") from None
        if description:
            config.pop("auto_map", None)
            config |= description["source"]
        own_code = "AutoModelForCausalLM" in config.get("auto_map", {})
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
        return cls(config, code, description["modules"] if description else {})

    @property
    def sees(self) -> bool:
        """Whether it is a vision-language model."""
        known = self.config["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return known and "vision_config" in self.config and not self.code

    def skeleton(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The stock model on the meta device."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (self.code | {"config.json": json.dumps(self.config).encode()}).items():
                (Path(folder) / name).write_bytes(content)
            try:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=bool(self.code))
            except (StrictDataclassError, ImportError, OSError, TypeError, ValueError) as error:
                raise InputError(f"model: transformers cannot use its config.json: {error}") from None
            causal = self.code or self.sees or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
            if not causal or (self.sees and config.is_encoder_decoder):
                raise InputError(f"model: `{config.model_type}` is not a causal language model")
            # sdpa would drop the soft cap in silence.
            capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            options = {"attn_implementation": "eager"} if capped else {}
            builder = AutoModelForImageTextToText if self.sees else AutoModelForCausalLM
            try:
                with torch.device("meta"):
                    model = builder.from_config(
                        config, dtype=dtype, trust_remote_code=bool(self.code), **options
                    )
            except ImportError as error:
                cause = " ".join(str(error).split())
                raise InputError(f"model: `{config.model_type}` needs a further package: {cause}") from None
        return model.eval().requires_grad_(False)


def layer_path(model: PreTrainedModel) -> str:
    """The name of the list of decoder layers, such as `model.layers`."""
    depth = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            return name
    raise InputError(f"model: {type(model).__name__} has no list of {depth} layers, so it cannot be streamed")
