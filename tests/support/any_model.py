"""A tiny random checkpoint of any causal language model type, from its default config."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from rankfold.models.blueprint import Blueprint
from rankfold.models.shrinking import first_layers, shrunken_configs, with_defaults

# What the default config lacks to be a decoder that runs.
ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
HEAD = {"head_dim": 128}
NO_TOKEN_INPUTS = {"hidden_size_per_layer_input": 0}  # as in Gemma 4's larger models
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "hidden_size": 32, "attn_resolutions": []}
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": ROUTED,
    "dots1": ROUTED,
    "emu3": {"vocabulary_map": {"<|extra_200|>": 120, "<image>": 121}, "vq_config": SMALL_VQ},
    "gemma4": {"text_config": NO_TOKEN_INPUTS},
    "gemma4_text": NO_TOKEN_INPUTS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "jamba": {"attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    "ministral": HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
}


def stock_builder(config):
    """For a vision-language model, AutoModelForCausalLM gives the language model alone, or nothing."""
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def full_config(family):
    config = AutoConfig.for_model(family, **SETTINGS.get(family, {}))
    for key, value in {"is_decoder": True, "is_encoder_decoder": False}.items():
        if hasattr(config, key):
            setattr(config, key, value)
    return with_defaults(config)


@torch.no_grad()
def _build(config):
    blueprint = Blueprint(config, {}, {})
    builder = stock_builder(blueprint.parsed())
    with torch.device("meta"):
        count = builder.from_config(blueprint.parsed()).num_parameters()
    assert count < 5e7, f"{count} parameters"
    torch.manual_seed(0)
    model = builder.from_config(blueprint.parsed(), dtype=torch.float32).eval()
    for parameter in model.parameters():  # many start at zero or close to it
        parameter += torch.randn_like(parameter) * 0.05
    assert model(input_ids=torch.arange(4, 20)[None], use_cache=False).logits.isfinite().all()
    return model


def make_any(family):
    """With the fewest first layers that include every kind of layer, up to eight."""
    config, errors = full_config(family), []
    text = config.get("text_config") or config
    kinds = text.get("layer_types") or text.get("layers_block_type") or [None]
    kinds = list(zip(kinds, text.get("mlp_layer_types") or kinds, strict=False))
    depth = min(8, max(2, (text.get("first_k_dense_replace") or 0) + 1, *(kinds.index(k) + 1 for k in kinds)))
    for small in shrunken_configs(config):
        for candidate in (first_layers(small, depth), small):
            try:
                return _build(candidate)
            except Exception as error:
                errors.append(error)
    raise errors[0]


def save_any(folder, family):
    """Its tokenizer has one token for each letter, which every family's tokenizer class can read."""
    make_any(family).save_pretrained(folder)
    letters = ["<unk>", "<s>", "</s>", "<pad>", *"w0123456789Ġ▁"]
    tokenizer = Tokenizer(
        models.BPE({letter: id for id, letter in enumerate(letters)}, [], unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
    return folder
