"""Turns any transformers model class into one that loads and saves a compressed checkpoint."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from .rankfold_forms import install_forms, pass_as_linear, prepare_forms
from .rankfold_probe import check_mode, install_latent_cache
from .rankfold_tools import clear_hint, list_for_pipelines
from .rankfold_vllm import built_by_vllm, install_for_vllm

FORMAT_VERSION = 3
ENTRY = "modeling_rankfold"
_PARTS = (
    "attention",
    "bytes",
    "experts",
    "forms",
    "kernel",
    "latents",
    "matrices",
    "packing",
    "probe",
    "sharing",
    "tables",
    "tools",
    "vllm",
    "model",
)


def check_format(description: dict[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(f"this checkpoint has format {description['format_version']}; upgrade rankfold")


def modelling_files(imports: Iterable[str]) -> dict[str, bytes]:
    """The code that a checkpoint carries. `imports` names its stock classes, each as `module.Class`."""
    lines = ['"""The model classes of this checkpoint, which rankfold compressed."""', ""]
    classes = [reference.rpartition(".")[::2] for reference in sorted(set(imports))]
    lines += [f"from {module} import {name}" for module, name in classes]
    # transformers fetches only the files that the entry itself imports.
    names = [f"rankfold_{part}" for part in _PARTS]
    lines += [f"from .{name} import __name__ as _  # noqa: F401" for name in names[:-1]]
    lines += ["from .rankfold_model import Compressed", "from .rankfold_tools import ConfigLoader"]
    for _, name in classes:
        lines += ["", "", f"class Rankfold{name}(Compressed, {name}):", "    pass"]
    models = "".join(f"Rankfold{name}, " for _, name in classes).rstrip()
    lines += ["", "", "class RankfoldConfig(ConfigLoader):", f"    models = ({models})"]
    files = {f"{name}.py": Path(__file__).with_name(f"{name}.py").read_bytes() for name in names}
    return files | {f"{ENTRY}.py": "\n".join([*lines, ""]).encode()}


class Compressed:
    """Goes before the stock class among a model's bases."""

    config: Any
    base_model: Any
    base_model_prefix: str
    get_output_embeddings: Any
    latent_cache: str | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        clear_hint(config)
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        check_format(config.rankfold)
        specs, is_base = config.rankfold["modules"], self.base_model is self  # as AutoModel builds it
        if is_base:
            specs = {name.removeprefix(f"{self.base_model_prefix}."): spec for name, spec in specs.items()}
        if built_by_vllm(config):
            # vLLM learns how a model scales its logits by building the whole around its base model. That
            # works only if the two know each other's classes, and fails without a word.
            self.__class__ = self._stock_class()
            if is_base:
                install_for_vllm(self, specs)
            return
        if is_base and self.get_output_embeddings() is None:
            specs = {name: spec for name, spec in specs.items() if spec["form"] != "head"}
        install_forms(self, specs)  # type: ignore[arg-type]
        pass_as_linear(self)  # type: ignore[arg-type]

    @classmethod
    def _stock_class(cls) -> Any:
        return next(base for base in cls.__mro__ if not issubclass(base, Compressed))

    def initialize_weights(self) -> None:
        # For a class from outside the library, transformers skips each module that has no tensor of its own,
        # though some of those compute their children's constants. So this runs as the stock class.
        stock = object.__new__(self._stock_class())
        stock.__dict__ = self.__dict__
        stock.initialize_weights()

    @classmethod
    def from_pretrained(
        cls, *args: Any, latent_cache: str | None = None, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        check_mode(latent_cache)
        kwargs.setdefault("use_kernels", False)  # on a GPU, transformers would fetch kernels from the hub
        model: PreTrainedModel
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)  # type: ignore[misc]
        # transformers would go on with uninitialised memory in their place.
        if absent := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
            raise ValueError(f"the checkpoint lacks {len(absent)} tensors, such as {absent[0]}")
        prepare_forms(model)
        list_for_pipelines(model)
        if latent_cache:
            install_latent_cache(model, latent_cache)
            model.latent_cache = latent_cache
        return (model, info) if output_loading_info else model

    def _get_static_cache_init_shape(self) -> Any:
        # `generate` would allocate whole keys and values ahead of a chunked prefill.
        return None if self.latent_cache else super()._get_static_cache_init_shape()  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | PathLike[str], *args: Any, **kwargs: Any) -> Any:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        for name, content in modelling_files(self.config.rankfold["classes"]).items():
            (Path(save_directory) / name).write_bytes(content)
        # `config.json` names modules as the model does, so the tensors must not get their legacy names back.
        kwargs["save_original_format"] = False
        return super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
