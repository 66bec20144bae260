"""Tries an architecture before trusting it: streamed against whole, on a shrunken copy of its config.

Streaming assumes that nothing but the hidden state passes from layer to layer. Some models share keys between
layers, or change the hidden state between them, and would give wrong statistics without any error.
"""

import json
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, layer_path
from rankfold.models.checkpoint import Weights
from rankfold.models.streaming import StreamedModel

log = logging.getLogger(__name__)

_WORDS, _TOKENS, _MOST_PARAMETERS = 64, 6, 50e6
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """Fewer heads and narrower MLPs. Depth and head width stay, as much else in a config depends on them."""
    heads = next((config[key] for key in _HEADS if isinstance(config.get(key), int)), None)
    width = next((config[key] for key in _WIDTHS if isinstance(config.get(key), int)), None)
    small: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            small[key] = _shrunk(value)
        elif key.endswith(("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")) and value:
            small[key] = [32] * len(value) if isinstance(value, list) else 32
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            small[key] = 0
        elif not isinstance(value, int) or isinstance(value, bool):
            small[key] = value
        elif key.startswith("vocab_size"):
            small[key] = _WORDS
        elif key in _HEADS or key.endswith(("_key_heads", "_value_heads")):
            small[key] = min(value, 2)
        elif key in _WIDTHS and heads and width:
            small[key] = value * min(heads, 2) // heads
        elif key in ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"):
            small[key] = min(value, 8)
        else:
            small[key] = value
    return small


def _whole(blueprint: Blueprint, tokens: Tensor) -> tuple[dict[str, Tensor], str, Tensor, Tensor]:
    """Random weights, the layers' path, the logits, and their gradient at the first layer's input."""
    model = blueprint.skeleton()
    if sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS:
        raise ValueError("its config does not shrink enough")
    model.to_empty(device="cpu")
    for module in model.modules():
        module.__dict__.pop("_is_hf_initialized", None)
    model.initialize_weights()
    for parameter in model.parameters():
        # Some start at zero, which would hide the paths through them.
        parameter.uniform_(-0.1, 0.1) if parameter.ndim > 1 else parameter.uniform_(0.5, 1)
    path, inputs = layer_path(model), []

    def note(module: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inputs.append((args[0] if args else kwargs["hidden_states"]).requires_grad_())

    model.get_submodule(path)[0].register_forward_pre_hook(note, with_kwargs=True)
    with torch.enable_grad():
        logits = model(input_ids=tokens, use_cache=False).logits[0]
    return model.state_dict(), path, logits.detach(), torch.autograd.grad(logits, inputs, logits.cos())[0]


def _streamed(
    blueprint: Blueprint, tokens: Tensor, tensors: dict[str, Tensor], path: str
) -> tuple[Tensor, Tensor]:
    model = StreamedModel(blueprint, torch.device("cpu"), torch.float32)
    model.load_outer(tensors)
    layers = []
    for index in range(len(model.templates)):
        prefix = f"{path}.{index}."
        own = {
            name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
        }
        layers.append(model.layer(index, Weights(own, {})))
    states = [model.embed(tokens)]
    model.embed(tokens.flip(1))  # a worker keeps one set of arguments for all batches of a shape
    for index, layer in enumerate(layers):
        states.append(model.run(index, layer, states[-1]))
    with torch.enable_grad():
        final = states.pop().requires_grad_()
        logits = model.logits(final[0])
        (gradient,) = torch.autograd.grad(logits, final, logits.cos())
        for index in reversed(range(len(layers))):
            hidden = states.pop().requires_grad_()
            (gradient,) = torch.autograd.grad(model.run(index, layers[index], hidden), hidden, gradient)
    return logits.detach(), gradient


@cache
def _fault(config: str, code: tuple[tuple[str, bytes], ...]) -> str | None:
    stated = json.loads(config)
    if "text_config" in stated:  # it may leave its sizes to their defaults
        stated = json.loads(Blueprint(stated, dict(code), {}).skeleton().config.to_json_string(False))
    blueprint = Blueprint(_shrunk(stated), dict(code), {})
    tokens = torch.arange(4, 4 + _TOKENS)[None]
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        try:
            tensors, path, *expected = _whole(blueprint, tokens)
        except Exception as error:
            log.warning("could not check that this architecture streams correctly: %s", error)
            return None
        try:
            found = _streamed(blueprint, tokens, tensors, path)
        except Exception as error:
            return f"a layer does not run alone ({type(error).__name__}: {error})"
    for what, right, streamed in zip(("logits", "gradients"), expected, found, strict=True):
        if not torch.dist(right, streamed) <= 1e-3 * right.norm():
            return f"its {what} differ from the whole model's"
    return None


def check_streaming(blueprint: Blueprint) -> None:
    if fault := _fault(json.dumps(blueprint.config), tuple(blueprint.code.items())):
        name = blueprint.config.get("model_type")
        raise InputError(f"model: rankfold cannot run `{name}` one layer at a time: {fault}")
