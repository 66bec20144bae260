"""A shrunken copy of a model with random weights, which the checks of an architecture compare with."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import logging as transformers_logging

from rankfold.errors import RankfoldError
from rankfold.models.blueprint import Blueprint, attention_options, cause, layer_path
from rankfold.models.checkpoint import Tensors
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_tables import is_table
from rankfold.models.shrinking import shallow_configs, shrunken_configs, with_defaults
from rankfold.models.streaming import fill_constants
from rankfold.models.writing import describing_files

TOKENS = torch.arange(4, 16).view(2, 6)
_TOLERANCE = 1e-3
_MOST_PARAMETERS, _MOST_IN_FIRST_LAYERS = 1e8, 1.2e9


class Fault(Exception):
    """Why an architecture cannot be used."""


@dataclass(frozen=True)
class Reference:
    """A small random model, and what it computes as a whole."""

    blueprint: Blueprint
    model: Any
    logits: Tensor
    gradient: Tensor | None  # at the first layer's input

    def save(self, folder: Path, forms: dict[str, Spec], factors: Tensors) -> None:
        """As a job's output, with `factors` in place of the weights of `forms`."""
        for name, content in (
            self.blueprint.code | describing_files(self.blueprint, forms, self.model)
        ).items():
            (folder / name).write_bytes(content)
        gone = {*self.model.all_tied_weights_keys, *forms}  # a bank has the name of its stock weight
        tensors = {name: tensor for name, tensor in self.model.state_dict().items() if name not in gone}
        tensors |= {
            f"{name}.weight": torch.empty(0) for name, spec in forms.items() if not is_table(spec)
        } | factors
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def compare_loaded(self, model_class: Any, folder: Path) -> None:
        """Loads `folder` as a user does, and compares it with the model's present weights."""
        loaded = model_class.from_pretrained(
            folder, dtype=torch.float32, **attention_options(self.model.config)
        )
        found, expected = (
            model(input_ids=TOKENS, use_cache=False, return_dict=True).logits
            for model in (loaded, self.model)
        )
        compare(found, expected, "its export gives other logits once it is loaded")


@contextmanager
def trial() -> Iterator[None]:
    """Seeded and silent. Warnings and progress bars would describe the copy, and not the user's model."""
    level, bars = transformers_logging.get_verbosity(), transformers_logging.set_tqdm_hook(_no_bar)
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers_logging.set_verbosity(level)
        transformers_logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """A model's code can raise anything."""
    try:
        yield
    except (Fault, RankfoldError, OSError):
        raise
    except Exception as error:
        raise Fault(f"{what} ({cause(error)})") from error


def compare(found: Tensor, expected: Tensor | None, fault: str) -> None:
    if expected is None or not torch.dist(found, expected) <= _TOLERANCE * expected.norm():
        raise Fault(fault)


def direction(logits: Tensor) -> Tensor:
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


def _run_whole(blueprint: Blueprint, limit: float) -> Reference:
    model, inputs = _random_model(blueprint, limit), []

    def note(module: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inputs.append((args[0] if args else kwargs["hidden_states"]).requires_grad_())

    first = model.get_submodule(layer_path(model))[0]
    with torch.enable_grad(), first.register_forward_pre_hook(note, with_kwargs=True):
        logits = model(input_ids=TOKENS, use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    gradient = torch.autograd.grad(logits, inputs[0], direction(logits))[0] if inputs else None
    return Reference(blueprint, model, logits.detach(), gradient)


def random_reference(blueprint: Blueprint) -> Reference:
    """From the smallest copy of the config that runs."""
    complete, errors = with_defaults(blueprint.parsed()), []
    for smaller, limit in ((shrunken_configs, _MOST_PARAMETERS), (shallow_configs, _MOST_IN_FIRST_LAYERS)):
        for config in smaller(complete):
            try:
                return _run_whole(Blueprint(config, blueprint.code, {}), limit)
            except Exception as error:  # a model's code can raise anything
                errors.append(cause(error))
    raise Fault(
        f"it cannot be checked, as neither a shrunken copy ({errors[0]}) nor its first layers ({errors[-1]}) "
        "run on text alone"
    )
