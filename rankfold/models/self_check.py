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
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, layer_path
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.random_reference import (
    TOKENS,
    Fault,
    Reference,
    blaming,
    compare,
    direction,
    random_reference,
    trial,
)
from rankfold.models.streaming import StreamedModel
from rankfold.models.structure import streamed_structure

_RANK = 8


def _check_layers(reference: Reference, model: StreamedModel) -> None:
    tensors, path = reference.model.state_dict(), layer_path(reference.model)
    model.load_outer(tensors)
    layers = []
    for index, template in enumerate(model.templates):
        own = {name: tensors[f"{path}.{index}.{name}"] for name in template.state_dict()}
        layers.append(model.layer(index, Weights(own, {})))
    states = [model.embed(TOKENS)]
    if states[0].shape[:-1] != TOKENS.shape:
        raise Fault("its layers pass on something other than one vector for each token")
    if reference.gradient is not None and reference.gradient[:, -1].norm() > 1e-6 * reference.gradient.norm():
        raise Fault("it is not causal, as its predictions see later tokens")
    model.embed(TOKENS.flip(1))  # a worker keeps one set of arguments for all batches of a shape
    with torch.enable_grad():
        outputs = []
        for index, layer in enumerate(layers):
            outputs.append(model.run(index, layer, states[-1].requires_grad_()))
            states.append(outputs[-1].detach())
        logits = model.logits(states[-1].requires_grad_().flatten(0, 1)).view_as(reference.logits)
        compare(logits, reference.logits, "its logits differ from the whole model's")
        (gradient,) = torch.autograd.grad(logits, states.pop(), direction(logits))
        while states:
            (gradient,) = torch.autograd.grad(outputs.pop(), states.pop(), gradient)
    compare(gradient, reference.gradient, "its gradients differ from the whole model's")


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


def check_saved(reference: Reference, folder: Path) -> None:
    """Loads an export by the code that it carries, and compares it with the model."""
    entry = json.loads((folder / "config.json").read_bytes())["auto_map"]["AutoModelForCausalLM"]
    with _imported(folder, entry) as model_class:
        reference.compare_loaded(model_class, folder)


def _check_export(reference: Reference, streamed: StreamedModel) -> None:
    """Gives every projection a low rank, and compares the whole model with its export in factors."""
    model, path, forms = reference.model, layer_path(reference.model), {}
    whole, factors = model.state_dict(), Tensors()
    for index, layout in enumerate(streamed_structure(streamed).layouts):
        for group in layout.groups:
            for member in group.members:
                name = f"{path}.{index}.{member.name}"
                stack = [member.experts] * bool(member.experts)
                left = torch.randn(*stack, member.m, _RANK) / _RANK
                right = torch.randn(*stack, _RANK, member.n) / member.n**0.5
                replace(member, name=name).weight(whole).copy_(left @ right)
                forms[name] = {"form": "low-rank", "rank": _RANK} | group.spec
                factors |= {f"{name}.left.values": left, f"{name}.right.values": right}
    if not forms:
        raise Fault("its layers have no linear projection")
    with tempfile.TemporaryDirectory() as scratch:
        reference.save(Path(scratch), forms, factors)
        check_saved(reference, Path(scratch))


@cache
def _refusal(config: str, code: tuple[tuple[str, bytes], ...], export: bool) -> str | None:
    blueprint = Blueprint(json.loads(config), dict(code), {})
    name = blueprint.config.get("model_type")
    task = f"run `{name}` one layer at a time"
    with trial():
        try:
            reference = random_reference(blueprint)
            with blaming("a layer does not run alone"):
                streamed = StreamedModel(reference.blueprint, torch.device("cpu"), torch.float32)
                _check_layers(reference, streamed)
            if export:
                task = f"compress `{name}`"
                with blaming("it does not run with its projections replaced"):
                    _check_export(reference, streamed)
        except Fault as fault:
            return f"model: rankfold cannot {task}: {fault}; choose a model of another architecture"
    return None


def check_streaming(blueprint: Blueprint, export: bool = False) -> None:
    """With `export`, also checks that a compressed copy loads and agrees."""
    if refusal := _refusal(json.dumps(blueprint.config), tuple(blueprint.code.items()), export):
        raise InputError(refusal)
