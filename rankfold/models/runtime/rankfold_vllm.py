"""Fits the compressed modules into vLLM's transformers backend.

vLLM builds the base model, swaps modules that it knows for its own, adds a head, and loads the tensors.
It never calls `from_pretrained`.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from .rankfold_experts import is_bank
from .rankfold_forms import Form, install_forms, prepare_forms
from .rankfold_matrices import Spec, integer_bits
from .rankfold_tables import PackedEmbedding, TableMatrix

_SERVED = ("dense", "low-rank", "pivot", "tucker", "embedding", "head")


def built_by_vllm(config: Any) -> bool:
    return str(config.get_text_config()._attn_implementation).startswith("vllm")


def _check(config: Any, specs: dict[str, Spec]) -> None:
    settings, text = import_module("vllm.config").get_current_vllm_config(), config.get_text_config()
    parallel, offload = settings.parallel_config, settings.offload_config
    unknown = next((spec["form"] for spec in specs.values() if spec["form"] not in _SERVED), None)
    refusals = {
        f"in the form `{unknown}`": unknown,
        "with compressed experts": any(map(is_bank, specs.values())),
        "with latent attention": getattr(text, "kv_lora_rank", None),
        "for pooling, with a packed head": settings.model_config.runner_type == "pooling"
        and any(spec["form"] == "head" for spec in specs.values()),
        "with tensor parallelism": parallel.tensor_parallel_size > 1,
        "with pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "with LoRA adapters": settings.lora_config,
        "with further quantisation": settings.quant_config,
        "with speculative decoding": settings.speculative_config,
        "with offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
    }
    if refused := [what for what, found in refusals.items() if found]:
        raise ValueError(
            f"vLLM cannot run rankfold's own format {' or '.join(refused)}; "
            "for that, serve what `rankfold export` makes of this model"
        )


class _Lookup(nn.Module):
    """A packed embedding. vLLM would give anything of torch's class a table of floats."""

    def __init__(self, embedding: PackedEmbedding) -> None:
        super().__init__()
        self.matrix, self._embedding = embedding.matrix, (embedding,)
        self.weight = nn.Buffer(embedding.weight.detach())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._embedding[0](*args, **kwargs)


class _HeadProduct:
    """Stands in for the `quant_method` that computes the logits of vLLM's head."""

    def __init__(self, matrix: TableMatrix) -> None:
        self.matrix = matrix

    def apply(self, head: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.matrix(x) if bias is None else self.matrix(x) + bias[: self.matrix.rows]


class _Loading:
    """Until they are loaded, buffers are parameters: vLLM gives only those memory, and misses only those."""

    def __init__(self, model: Any, head: Spec | None) -> None:
        self._model, self._head = model, head
        self._roots: list[nn.Module] = [model]
        self._buffers: list[tuple[nn.Module, str]] = []
        self._watch = register_module_module_registration_hook(self._take_head) if head else None

    def expect(self, root: nn.Module) -> None:
        for module in root.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if not buffer.numel():
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
                elif buffer.is_meta:
                    delattr(module, name)
                    module.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
                    self._buffers.append((module, name))

    def _take_head(self, owner: Any, name: str, head: Any) -> None:
        """vLLM's head is no part of our model, so we meet it only as it is put beside that."""
        if self._head is None or name != "lm_head" or owner._modules.get("model") is not self._model:
            return
        rows, columns, dtype = head.num_embeddings, head.embedding_dim, head.weight.dtype
        if bits := integer_bits(self._head.get("matrix", {})):
            with torch.device("meta"):
                matrix = head.matrix = TableMatrix(rows, columns, dtype, bits)
            self.expect(matrix)
            owner.init_parameters(matrix)
            self._roots.append(matrix)
        else:
            matrix = self._model.get_input_embeddings().matrix
        del head.weight
        head.weight = nn.Buffer(torch.empty(rows, 0, dtype=dtype))
        head.quant_method, matrix.is_head, self._head = _HeadProduct(matrix), True, None

    def finish(self) -> None:
        if self._watch is not None:
            self._watch.remove()
        if self._head is not None:
            raise ValueError("this vLLM builds its head in a way that rankfold's packed head does not fit")
        while self._buffers:
            module, name = self._buffers.pop()
            loaded = module.get_parameter(name).detach()
            delattr(module, name)
            module.register_buffer(name, loaded)
        for root in self._roots:
            prepare_forms(root)


def install_for_vllm(model: Any, specs: dict[str, Spec]) -> None:
    """`specs` names modules within the base model, and may have a head's too."""
    _check(model.config, specs)
    if torch.get_default_device().type == "meta":
        return  # vLLM builds this one only to learn its classes
    own = {name: spec for name, spec in specs.items() if spec["form"] != "head"}
    install_forms(model, own)
    loading = _Loading(model, next((spec for spec in specs.values() if spec["form"] == "head"), None))
    for name in own:
        if isinstance(module := model.get_submodule(name), PackedEmbedding):
            model.set_submodule(name, _Lookup(module))
        loading.expect(model.get_submodule(name))
    for block in list(model.modules()):
        # vLLM fuses the projections of all blocks alike that have one class and the same children's names.
        if names := [name for name, child in block.named_children() if isinstance(child, Form)]:
            block.add_module("_and_".join(["compressed", *names]), nn.Identity())
    model.process_weights_after_loading = loading.finish
