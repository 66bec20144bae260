"""Attention over a cache of latents.

The model's own attention module still runs, so whatever it does to queries and outputs stays its own. It is
called without the cache, and transformers' attention interface brings its queries, keys and values here.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache
from transformers.cache_utils import QuantizedCache, StaticLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .rankfold_latents import Choice, KeyRecipe, positions_of, with_positions

Attend = Callable[..., tuple[Tensor, Tensor | None]]
IMPLEMENTATIONS = ("sdpa", "eager")
_NAME = "rankfold_latent"
# With more queries than this, it is cheaper to expand the values once than to weigh latents for each.
_FEW_QUERIES = 8
# Expanded keys are formed this many values at a time: within a CPU's caches, or enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 26


def _dispatch(*args: Any, rankfold_attend: Attend, **options: Any) -> tuple[Tensor, Tensor | None]:
    return rankfold_attend(*args, **options)


AttentionInterface.register(_NAME, _dispatch)


def redirected(config: Any) -> Any:
    """A module with this config attends by the function in its `rankfold_attend` keyword."""
    config = copy(config)
    config._attn_implementation_internal = _NAME  # the public setter would reach shared sub-configs
    return config


def scores_of(queries: Tensor, keys: Tensor) -> Tensor:
    """[batch, heads, queries, keys], without repeating a key head for the query heads that share it."""
    batch, heads, count, width = queries.shape
    return (queries.reshape(batch, keys.shape[1], -1, width) @ keys.mT).view(batch, heads, count, -1)


def weights_of(scores: Tensor, mask: Tensor | None, softcap: float | None) -> Tensor:
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32)


def scaled(queries: Tensor, options: dict[str, Any]) -> Tensor:
    scaling = options.get("scaling")
    return queries * (queries.shape[-1] ** -0.5 if scaling is None else scaling)


def weigh_values(weights: Tensor, values: Tensor) -> Tensor:
    """[batch, queries, heads, width]."""
    batch, heads, count, length = weights.shape
    outputs = weights.view(batch, values.shape[1], -1, length) @ values
    return outputs.view(batch, heads, count, -1).transpose(1, 2)


def _fit_static(layer: Any, keys: Tensor, values: Tensor) -> None:
    """A static layer would allocate as many value heads as key heads, and a latent has one."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys[..., :0], values[..., :0])
    for name, new in (("keys", keys), ("values", values)):
        held = getattr(layer, name)
        if held.shape[1] != new.shape[1] or held.shape[3] != new.shape[3]:
            compiling = torch.compiler.is_compiling()
            if held.numel() and not compiling and layer.get_seq_length() > 0:
                raise ValueError("this cache was filled under another latent_cache mode; start a new one")
            setattr(layer, name, new.new_zeros(*new.shape[:2], held.shape[2], new.shape[3]))
            if not compiling:
                torch._dynamo.mark_static_address(getattr(layer, name))


class LatentAttention:
    def __init__(
        self, module: Any, choice: Choice, recipe: KeyRecipe | None, eager: Attend, cache_keyword: str
    ) -> None:
        self.choice, self.recipe = choice, recipe
        self.eager, self.cache_keyword = eager, cache_keyword
        self.config, self.index = module.config, module.layer_idx

    def attach(self, module: Any) -> None:
        module.config = redirected(self.config)
        module.register_forward_pre_hook(self._take_cache, with_kwargs=True)

    def _take_cache(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        implementation, cache = self.config._attn_implementation, kwargs.get(self.cache_keyword)
        if implementation not in IMPLEMENTATIONS:
            raise ValueError(f"the latent cache needs sdpa or eager attention, not {implementation}")
        stock = self.eager if implementation == "eager" else sdpa_attention_forward
        if cache is None:
            return args, {**kwargs, "rankfold_attend": stock}
        if not isinstance(cache, Cache) or isinstance(cache, QuantizedCache):
            raise ValueError(
                f"latents cannot be kept in a {type(cache).__name__}; use a dynamic or static cache"
            )
        for latent, projection in ((self.choice.key, module.k_proj), (self.choice.value, module.v_proj)):
            if latent is not None and latent.form is not projection:
                raise ValueError(
                    "the latent cache would skip the adapter around k_proj or v_proj; load the model "
                    "without latent_cache"
                )
        hidden = args[0] if args else kwargs["hidden_states"]
        attend = partial(self._attend, stock, cache, hidden, kwargs.get("position_ids"))
        return args, {**kwargs, self.cache_keyword: None, "rankfold_attend": attend}

    def _store(
        self, cache: Any, hidden: Tensor, positions: Tensor | None, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds the new tokens and returns all that are in view. A latent is [batch, 1, tokens, width]."""
        key, value = self.choice.key, self.choice.value
        if key is not None and self.recipe is not None:
            if positions is None and self.recipe.rotation is not None:
                raise ValueError("a cache of key latents needs position_ids in every call of the attention")
            z = hidden[..., :0].to(values.dtype) if self.choice.joint else key.encode(hidden)
            keys = with_positions(z, None if self.recipe.rotation is None else positions)[:, None]
        if value is not None:
            values = value.encode(hidden)[:, None]
        if self.index < len(cache.layers) and isinstance(cache.layers[self.index], StaticLayer):
            _fit_static(cache.layers[self.index], keys, values)
        return cache.update(keys, values, self.index)

    def _keys(self, keys: Tensor, values: Tensor) -> Tensor:
        key = self.choice.key
        if key is None or self.recipe is None:
            return keys
        width = 0 if self.choice.joint else key.width
        z = values[:, 0] if self.choice.joint else keys[:, 0, :, :width]
        # A batched matmul would copy the keys too, and more slowly, as it transposes them.
        return self.recipe(key.expand(z), positions_of(keys[:, 0], width)).contiguous()

    def _scores(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.choice.key is None or torch.compiler.is_compiling():
            return scores_of(queries, self._keys(keys, values).to(queries.dtype))
        chunk = _CPU_CHUNK if queries.is_cpu else _GPU_CHUNK
        rows = max(1, chunk // (keys.shape[2] * self.choice.key.form.out_features))
        chunks = zip(queries.split(rows), keys.split(rows), values.split(rows), strict=True)
        return torch.cat([scores_of(q, self._keys(k, v).to(q.dtype)) for q, k, v in chunks])

    def _weigh(self, weights: Tensor, values: Tensor, kv_heads: int) -> Tensor:
        """Σ wₜ(A zₜ + b) = A(Σ wₜ zₜ) + b, as the weights sum to 1. So it expands once per query."""
        outputs = weigh_values(weights, values)
        if self.choice.value is None:
            return outputs
        grouped = outputs.unflatten(2, (kv_heads, -1)).transpose(
            2, 3
        )  # [batch, queries, group, kv heads, width]
        expanded = self.choice.value.expand_by_head(grouped)
        return expanded.unflatten(-1, (kv_heads, -1)).transpose(2, 3).flatten(2, 3)

    def _attend(
        self,
        stock: Attend,
        cache: Any,
        hidden: Tensor,
        positions: Tensor | None,
        module: nn.Module,
        queries: Tensor,
        new_keys: Tensor,
        new_values: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        mask, count, kv_heads = attention_mask, queries.shape[2], new_values.shape[1]
        empty = self.index >= len(cache.layers) or not cache.layers[self.index].is_initialized
        keys, values = self._store(cache, hidden, positions, new_keys, new_values)
        if empty or keys.shape[2] == count:
            mask = None if mask is None else mask[..., :count]
            return stock(module, queries, new_keys, new_values, mask, **options)
        # With several queries, no mask means a causal one.
        if count > (1 if mask is None else _FEW_QUERIES) or options.get("dropout"):
            keys = self._keys(keys, values)
            if self.choice.value is not None:
                values = self.choice.value.expand(values[:, 0]).unflatten(-1, (kv_heads, -1)).transpose(1, 2)
            return stock(module, queries, keys, values, mask, **options)
        eager = self.config._attn_implementation == "eager"
        scores = self._scores(scaled(queries, options), keys, values)
        # sdpa applies no soft cap, and decoding must agree with the prefill.
        weights = weights_of(scores, mask, options.get("softcap") if eager else None).to(values.dtype)
        return self._weigh(weights, values, kv_heads).contiguous(), weights if eager else None
