"""Which tables vLLM loads packed from compressed-tensors. That is up to each family's class in vLLM 0.36."""

from rankfold.models.blueprint import Blueprint

# tests/serving loads each of these. Many other classes give their embedding no quantisation scheme.
EMBEDDINGS = ("granite", "llama", "mistral", "qwen3")
# By the wheel's source, only these give their head none.
_FLOAT_HEADS = {
    *(
        "alice_ai",
        "bloom",
        "deepseek_v4",
        "deepseek_v41",
        "dory",
        "ergo",
        "exaone_moe",
        "falcon_h1",
        "gpt_oss",
    ),
    *("inkling2", "mamba2", "mistral_large4", "opt", "qwen3_next", "step3_text", "zamba2", "zaya"),
}


def takes_embedding(blueprint: Blueprint, bits: int) -> bool:
    """Its kernel looks up no code that lies across two words."""
    return blueprint.config["model_type"] in EMBEDDINGS and not blueprint.code and not 32 % bits


def takes_head(blueprint: Blueprint, rows: int, bits: int) -> bool:
    """Its loader needs each column of zero points to fill whole words."""
    families = {
        part.get("model_type") for part in (blueprint.config, blueprint.config.get("text_config") or {})
    }
    return families.isdisjoint(_FLOAT_HEADS) and not rows * bits % 32
