"""Which tables vLLM loads packed from compressed-tensors. That is up to each family's class in vLLM 0.36."""

from rankfold.models.blueprint import Blueprint

# tests/serving loads each of these. Many other classes give their embedding no quantisation scheme.
EMBEDDINGS = ("granite", "llama", "mistral", "qwen3")
# By the wheel's source, only these give their head none.
_FLOAT_HEADS = (
    *("alice_ai", "bloom", "dory", "exaone_moe", "falcon_h1", "gpt_oss", "mamba2", "opt", "qwen3_next"),
    *("step3_text", "zamba2"),
)


def takes_packed(blueprint: Blueprint, role: str) -> bool:
    """`role` is "embedding" or "head"."""
    family = blueprint.config["model_type"]
    return family in EMBEDDINGS and not blueprint.code if role == "embedding" else family not in _FLOAT_HEADS
