"""Loads a whole model, compressed or not, without running code from its folder."""

from os import PathLike
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, shared_skeleton
from rankfold.models.files import ModelFiles
from rankfold.models.runtime.rankfold_model import Compressed


def _packs_embedding(blueprint: Blueprint) -> bool:
    groups = (blueprint.quantisation or {}).get("config_groups") or {}
    return any("Embedding" in group.get("targets", ()) for group in groups.values())


def load(path: str | PathLike[str], trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    source = ModelFiles(str(path), options.pop("revision", None))
    blueprint = Blueprint.read(source.folder, trust_remote_code)
    source.weight_files()
    if not blueprint.forms and options.pop("latent_cache", None):
        raise InputError(f"latent_cache: {path} has no factored projection, so it has no latents to keep")
    options.setdefault("use_kernels", False)  # on a GPU, transformers would fetch kernels from the hub
    if blueprint.code:
        return AutoModelForCausalLM.from_pretrained(source.folder, trust_remote_code=True, **options)
    stock = type(shared_skeleton(blueprint))
    # transformers initialises a stock class's embedding, and fails if that is packed. A subclass is spared.
    bases = (Compressed, stock) if blueprint.forms else (stock,) if _packs_embedding(blueprint) else ()
    model_class: Any = type(f"Rankfold{stock.__name__}", bases, {}) if bases else stock
    return model_class.from_pretrained(source.folder, **options)
