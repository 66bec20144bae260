"""Smaller copies of a config that keep its architecture.

Configs name their sizes in many ways, so sizes are recognised by the pattern of their key. A copy may not
run, as sizes can depend on each other, so there are several, which change less and less.
"""

import json
import re
from typing import Any

from transformers import PreTrainedConfig

Config = dict[str, Any]

VOCABULARY, _WIDTH, _QUERY_HEADS = 128, 64, 2
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks", "depth")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_NO_SETTINGS = ("_name_or_path", "output_attentions")  # some configs write these, and refuse to read them
_TOWERS = ("vision_config", "audio_config")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "emb_dim")
_LIKE_WIDTH = re.compile(
    r"(\w+_)?hidden_size(_global)?|n_embd|d_model|emb_dim|\w*embed(ding)?_(proj_)?(dim|size)|lru_width"
    r"|adapter_\w+_(dim|size)"
)
# The largest value for each kind of key. These sizes depend on no other.
_FREE_SIZES = {
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|[nd]_inner|d_?ff|dim_ff|mlp_dim": 64,
    r"\w*vocab(_size\w*)?|\w*codebook_size": VOCABULARY,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|experts_per_token|moe_(top_?)?k|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group": 1,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 256,
}
_HEAD_SIZES = {
    r"(\w+_)?(n|num)_(\w+_)?heads?(_\w+)?|\w+_attention_heads": _QUERY_HEADS,
    r"(mamba_)?n_?groups|o_groups": 1,
    r"rotary_dim": 8,
    r"adapter_out_dim": _WIDTH,
    r"\w+_lora_rank|\w*state_size|mamba_d_state|(mamba_)?chunk_size": 32,
}


def with_defaults(config: PreTrainedConfig) -> Config:
    """Every setting, as a file may leave sizes to their defaults."""
    return json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda part: {key: value for key, value in part.items() if key not in _NO_SETTINGS},
    )


def _stated(config: Config, keys: tuple[str, ...]) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def _capped(config: Config, limits: dict[str, int]) -> Config:
    def cap(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _capped(value, limits)
        if isinstance(value, list):
            return [cap(key, item) for item in value]
        if type(value) is not int:
            return value
        return min([value, *(limit for kind, limit in limits.items() if re.fullmatch(kind, key))])

    return {key: cap(key, value) for key, value in config.items()}


def _narrower(config: Config, keep_head_width: bool) -> Config:
    """Two heads, and a hidden state that is as wide as they are or narrower."""
    small: Config = {
        key: _narrower(value, keep_head_width) if isinstance(value, dict) else value
        for key, value in _capped(config, _HEAD_SIZES).items()
    }
    heads, width = _stated(config, _HEADS), _stated(config, _WIDTHS)
    if not width:
        return small
    if not keep_head_width and (config.get("num_key_value_heads") or heads or 0) < (heads or 0):
        small["num_key_value_heads"] = 1  # queries stay grouped
    narrow = width * min(heads, _QUERY_HEADS) // heads if heads and keep_head_width else min(width, _WIDTH)
    for key, value in config.items():
        if type(value) is int and _LIKE_WIDTH.fullmatch(key) and "ffn" not in key and value > narrow:
            small[key] = value * narrow // width if value % width == 0 else narrow
    # A state-space block's heads must fill its inner width.
    for count, size, expand in (
        ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
        ("n_mamba_heads", "mamba_headdim", "mamba_expand"),
        ("num_heads", "head_dim", "expand"),
    ):
        if count in config and expand in config:
            small[size] = small[expand] * narrow // small[count]
    if config.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = small["mamba_n_heads"] * small["mamba_d_head"]
    return small


def first_layers(config: Config, count: int) -> Config:
    """At most `count` layers in each stack, with the settings that the config lists for those layers."""
    depth = _stated(config, _DEPTHS) or len(config.get("layers_block_type") or ())
    cut: Config = {}
    for key, value in config.items():
        if key in _DEPTHS and type(value) is int:
            value = min(value, count)
        elif key == "per_layer_config" and value:
            value = {index: settings for index, settings in value.items() if int(index) < count}
        elif isinstance(value, dict):
            value = first_layers(value, count)
        elif (isinstance(value, list) or key.endswith("_pattern")) and isinstance(value, list | str):
            if len(value) == depth and key != "architectures":
                value = value[:count]
            elif re.search(r"layer(s|_ids|_idxs|_indices)$", key):
                value = [index for index in value if not isinstance(index, int) or index < count]
        cut[key] = value
    return cut


def _light(config: Config) -> Config:
    """Narrow MLPs, few experts, a small vocabulary, and towers of one layer, as no text passes them."""
    towers = {key: first_layers(config[key], 1) for key in _TOWERS if config.get(key)}
    return _capped(config | towers, _FREE_SIZES | {r"(pad|bos|eos|decoder_start)_token_id": 3})


def shrunken_configs(config: Config) -> list[Config]:
    """With all the layers, the smallest first."""
    light = _light(config)
    return [_narrower(light, keep_head_width=False), _narrower(light, keep_head_width=True), light]


def shallow_configs(config: Config) -> list[Config]:
    """The first layers at their real width, for a config that does not shrink."""
    return [first_layers(wide, count) for wide in (_light(config), config) for count in (4, 2)]
