"""Tries an architecture before trusting it, on a shrunken copy of its config with random weights.

Streaming assumes that nothing but the hidden state passes from layer to layer. Some models share keys between
layers, or change the hidden state between them, and would give wrong statistics without any error. A model
that streams well may still load wrongly once its projections are replaced, so the copy is also exported and
loaded by the code that the export carries.
"""

import importlib
import json
import sys
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import logging as transformers_logging

from rankfold.errors import InputError, RankfoldError
from rankfold.models.blueprint import Blueprint, attention_options, cause, layer_path
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.shrinking import shallow_configs, shrunken_configs, with_defaults
from rankfold.models.streaming import StreamedModel, fill_constants
from rankfold.models.structure import streamed_structure
from rankfold.models.writing import describing_files

_TOKENS = torch.arange(4, 16).view(2, 6)
_TOLERANCE = 1e-3
_MOST_PARAMETERS, _MOST_IN_FIRST_LAYERS = 1e8, 1.2e9
_RANK = 8


class _Fault(Exception):
    """Why an architecture cannot be used."""


@dataclass(frozen=True)
class _Reference:
    """A small random model, and what it computes as a whole."""

    blueprint: Blueprint
    model: Any
    logits: Tensor
    gradient: Tensor | None  # at the first layer's input


@contextmanager
def _quietly() -> Iterator[None]:
    """Warnings and progress bars would describe the shrunken copy, and not the user's model."""
    level, bars = transformers_logging.get_verbosity(), transformers_logging.set_tqdm_hook(_no_bar)
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers_logging.set_verbosity(level)
        transformers_logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """A model's code can raise anything."""
    try:
        yield
    except (_Fault, RankfoldError, OSError):
        raise
    except Exception as error:
        raise _Fault(f"{what} ({cause(error)})") from error


def _compare(found: Tensor, expected: Tensor | None, fault: str) -> None:
    if expected is None or not torch.dist(found, expected) <= _TOLERANCE * expected.norm():
        raise _Fault(fault)


def _direction(logits: Tensor) -> Tensor:
    """A gradient to send back. It leaves out the last token, which a causal model then cannot reach."""
    direction = logits.detach().cos()
    direction[:, -1] = 0
    return direction


def _random_model(blueprint: Blueprint, limit: float) -> Any:
    model = blueprint.skeleton()
    count = sum(parameter.numel() for parameter in model.parameters())
    # In float32, and held twice while the export is loaded.
    if count > min(limit, psutil.virtual_memory().available / 12):
        raise MemoryError(f"it has {count:,} parameters")
    fill_constants(model, torch.device("cpu"), stored_too=True)
    # The model's own initial values include zeros, which would hide the paths through them.
    for name, parameter in model.named_parameters():
        values = torch.empty_like(parameter, device="cpu")
        if parameter.ndim > 1 or name.endswith("bias"):
            bound = min(0.2, (3 / max(1, parameter.shape[-1:].numel())) ** 0.5)
            values.uniform_(-bound, bound)
        else:
            values.uniform_(0.5, 1)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, False))
    return model


def _run_whole(blueprint: Blueprint, limit: float) -> _Reference:
    model, inputs = _random_model(blueprint, limit), []

    def note(module: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inputs.append((args[0] if args else kwargs["hidden_states"]).requires_grad_())

    first = model.get_submodule(layer_path(model))[0]
    with torch.enable_grad(), first.register_forward_pre_hook(note, with_kwargs=True):
        logits = model(input_ids=_TOKENS, use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    gradient = torch.autograd.grad(logits, inputs[0], _direction(logits))[0] if inputs else None
    return _Reference(blueprint, model, logits.detach(), gradient)


def _reference(blueprint: Blueprint) -> _Reference:
    """From the smallest copy of the config that runs."""
    complete, errors = with_defaults(blueprint.parsed()), []
    for smaller, limit in ((shrunken_configs, _MOST_PARAMETERS), (shallow_configs, _MOST_IN_FIRST_LAYERS)):
        for config in smaller(complete):
            try:
                return _run_whole(Blueprint(config, blueprint.code, {}), limit)
            except Exception as error:  # a model's code can raise anything
                errors.append(cause(error))
    raise _Fault(
        f"it cannot be checked, as neither a shrunken copy ({errors[0]}) nor its first layers ({errors[-1]}) "
        "run on text alone"
    )


def _check_layers(reference: _Reference, model: StreamedModel) -> None:
    tensors, path = reference.model.state_dict(), layer_path(reference.model)
    model.load_outer(tensors)
    layers = []
    for index, template in enumerate(model.templates):
        own = {name: tensors[f"{path}.{index}.{name}"] for name in template.state_dict()}
        layers.append(model.layer(index, Weights(own, {})))
    states = [model.embed(_TOKENS)]
    if states[0].shape[:-1] != _TOKENS.shape:
        raise _Fault("its layers pass on something other than one vector for each token")
    if reference.gradient is not None and reference.gradient[:, -1].norm() > 1e-6 * reference.gradient.norm():
        raise _Fault("it is not causal, as its predictions see later tokens")
    model.embed(_TOKENS.flip(1))  # a worker keeps one set of arguments for all batches of a shape
    with torch.enable_grad():
        outputs = []
        for index, layer in enumerate(layers):
            outputs.append(model.run(index, layer, states[-1].requires_grad_()))
            states.append(outputs[-1].detach())
        logits = model.logits(states[-1].requires_grad_().flatten(0, 1)).view_as(reference.logits)
        _compare(logits, reference.logits, "its logits differ from the whole model's")
        (gradient,) = torch.autograd.grad(logits, states.pop(), _direction(logits))
        while states:
            (gradient,) = torch.autograd.grad(outputs.pop(), states.pop(), gradient)
    _compare(gradient, reference.gradient, "its gradients differ from the whole model's")


@contextmanager
def _imported(folder: Path, reference: str) -> Iterator[Any]:
    """The class that an `auto_map` entry names. transformers would leave the code in its modules cache."""
    package = ModuleType(f"rankfold_check_{uuid.uuid4().hex}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    module, _, name = reference.rpartition(".")
    try:
        model_class = getattr(importlib.import_module(f"{package.__name__}.{module}"), name)
        model_class.register_for_auto_class("AutoModelForCausalLM")
        yield model_class
    finally:
        for loaded in [key for key in sys.modules if key.startswith(package.__name__)]:
            del sys.modules[loaded]


def _check_export(reference: _Reference, streamed: StreamedModel) -> None:
    """Gives every projection a low rank, and compares the whole model with its export in factors."""
    model, path, forms = reference.model, layer_path(reference.model), {}
    whole = model.state_dict()
    tensors: Tensors = {name: t for name, t in whole.items() if name not in model.all_tied_weights_keys}
    for index, layout in enumerate(streamed_structure(streamed).layouts):
        for group in layout.groups:
            for member in group.members:
                name = f"{path}.{index}.{member.name}"
                left, right = (
                    torch.randn(member.m, _RANK) / _RANK,
                    torch.randn(_RANK, member.n) / member.n**0.5,
                )
                whole[f"{name}.weight"].copy_((left @ right).T if member.transposed else left @ right)
                forms[name] = {"form": "low-rank", "rank": _RANK, "group": group.name.rpartition(".")[2]}
                stored = {"weight": torch.empty(0), "left.values": left, "right.values": right}
                tensors |= {f"{name}.{part}": tensor for part, tensor in stored.items()}
    if not forms:
        raise _Fault("its layers have no linear projection")
    files = reference.blueprint.code | describing_files(reference.blueprint, forms, model)
    entry = json.loads(files["config.json"])["auto_map"]["AutoModelForCausalLM"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        with _imported(folder, entry) as model_class:
            loaded = model_class.from_pretrained(
                folder, dtype=torch.float32, **attention_options(model.config)
            )
            logits = loaded(input_ids=_TOKENS, use_cache=False, return_dict=True).logits
    expected = model(input_ids=_TOKENS, use_cache=False).logits
    _compare(logits, expected, "its export gives other logits once it is loaded")


@cache
def _refusal(config: str, code: tuple[tuple[str, bytes], ...], export: bool) -> str | None:
    blueprint = Blueprint(json.loads(config), dict(code), {})
    name = blueprint.config.get("model_type")
    task = f"run `{name}` one layer at a time"
    with torch.no_grad(), torch.random.fork_rng([]), _quietly():
        torch.default_generator.manual_seed(0)
        try:
            reference = _reference(blueprint)
            with _blaming("a layer does not run alone"):
                streamed = StreamedModel(reference.blueprint, torch.device("cpu"), torch.float32)
                _check_layers(reference, streamed)
            if export:
                task = f"compress `{name}`"
                with _blaming("it does not run with its projections replaced"):
                    _check_export(reference, streamed)
        except _Fault as fault:
            return f"model: rankfold cannot {task}: {fault}; choose a model of another architecture"
    return None


def check_streaming(blueprint: Blueprint, export: bool = False) -> None:
    """With `export`, also checks that a compressed copy loads and agrees."""
    if refusal := _refusal(json.dumps(blueprint.config), tuple(blueprint.code.items()), export):
        raise InputError(refusal)
