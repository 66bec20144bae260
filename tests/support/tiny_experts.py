"""Tiny mixtures of experts, one for each way that a family lays them out."""

import torch

from support.tiny import make_model, make_tokenizer

ROUTED = {"num_experts_per_tok": 2, "num_local_experts": 4}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "head_dim": 8, "num_key_value_heads": 4}
FAMILIES = {
    "mixtral": ROUTED | {"intermediate_size": 128},
    "qwen3_moe": ROUTED | {"moe_intermediate_size": 24},  # gate and up together are a wide matrix
    "gpt_oss": ROUTED | {"intermediate_size": 64},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 128}
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "llama4_text": ROUTED | {"intermediate_size": 64, "intermediate_size_mlp": 128},
    "granitemoe": ROUTED | {"intermediate_size": 32, "residual_multiplier": 0.5},
}


def make_mixture(family, **config):
    return make_model(family, **FAMILIES[family] | config)


def save_mixture(folder, family, dtype=torch.float32, **config):
    make_mixture(family, **config).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
