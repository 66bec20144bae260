"""Runs any transformers decoder one layer at a time.

The model's own forward runs with a recorder in each layer's place. That gives the first hidden state and
each layer's other arguments, which are kept as they are, unread. A layer is then built from its weights,
called with those arguments and dropped. For the logits the model runs again, and the last recorder returns
the final hidden state, so that the model applies its own norm, soft cap and scale.
"""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, layer_path
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.runtime.rankfold_forms import Spec, install_forms, prepare_forms

# Masks are large, and requests of many lengths would each leave theirs behind.
_SHAPES_KEPT, _FURTHER_BYTES_KEPT = 4, 64 << 20


class StopForward(Exception):
    """Ends a forward pass that has gone far enough."""


@dataclass(frozen=True)
class Call:
    """A layer's arguments besides the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    untouched: bool  # whether the model passed on the hidden state as the layer before had left it

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def is_like(self, other: "Call") -> bool:
        own, others = self.tensors(), other.tensors()
        return self.untouched and len(own) == len(others) and all(map(torch.equal, own, others))


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def zero_weights(layer: nn.Module, device: torch.device | None = None) -> Weights:
    """Zeros in a layer's shapes, for reading only.

    Every matrix, and every expert of a bank, is a view of one buffer that a host never has to back.
    """
    shapes = layer.state_dict()
    sizes = {name: like.shape[-2:].numel() * like.itemsize for name, like in shapes.items()}
    size, on_gpu = max(sizes.values(), default=0), device is not None and device.type != "cpu"
    buffer = (
        torch.zeros(size, dtype=torch.uint8, device=device)
        if on_gpu
        else torch.from_numpy(np.zeros(size, np.uint8))
    )
    zeros = {
        name: buffer[: sizes[name]].view(like.dtype).view(like.shape[-2:]).expand(like.shape)
        for name, like in shapes.items()
    }
    return Weights(zeros, {})


def fill_constants(model: PreTrainedModel, device: torch.device, stored_too: bool = False) -> None:
    """Has a skeleton compute the buffers that no checkpoint holds, such as rotary frequencies."""
    stored = set() if stored_too else set(model.state_dict())
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, leaf = name.rpartition(".")
            model.get_submodule(owner)._buffers[leaf] = torch.zeros_like(buffer, device=device)
    for module in model.modules():
        module.__dict__.pop("_is_hf_initialized", None)
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # drawing values on the meta device is slow, and gives none
    model.initialize_weights()


class StreamedModel:
    def __init__(self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.model = blueprint.skeleton(dtype)
        self._path = layer_path(self.model)
        self.vocabulary: int = self.model.get_output_embeddings().out_features
        fill_constants(self.model, device)
        layers = self.model.get_submodule(self._path)
        self.templates = [self._copy(layer) for layer in layers]
        for index, layer in enumerate(layers):
            layer.forward = partial(self._record, index)
        self._calls: dict[tuple[int, ...], list[Call]] = {}
        self._call_bytes: dict[tuple[int, ...], int] = {}
        self._recorded: list[Call] = []
        self._version = 0
        self._hidden: Tensor | None = None
        self._recording = False
        self._returns: type = Tensor
        self._stock_tables: dict[str, nn.Module] = {}
        self.load_outer({})
        self._learn_return_type()

    def _learn_return_type(self) -> None:
        """Recorders must return what layers do, a tensor or a sequence. Only running one tells which."""
        recorder = self.model.get_submodule(self._path)[0]
        layer, record = self.layer(0, zero_weights(self.templates[0], self.device)), recorder.forward

        def run_once(*args: Any, **kwargs: Any) -> None:
            self._returns = type(layer(*args, **kwargs))
            raise StopForward

        recorder.forward = run_once
        with torch.no_grad(), suppress(StopForward):
            self.model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device), use_cache=False)
        recorder.forward = record

    def _copy(self, layer: nn.Module) -> nn.Module:
        """New modules around the same configs and tensors, which loading replaces and never writes to."""
        modules = list(layer.modules())
        shared = [module.config for module in modules if hasattr(module, "config")]
        known: dict[int, Any] = {
            id(value): value for value in (*shared, *layer.parameters(), *layer.buffers())
        }
        # Each module has a dozen empty tables of hooks, which would take most of the time.
        fields = (value for module in modules for value in vars(module).values())
        known |= {id(value): value.copy() for value in fields if isinstance(value, dict | set) and not value}
        return deepcopy(layer, known)

    def _placed(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True).to(like.dtype)

    def _install_tables(self, forms: dict[str, Spec]) -> None:
        """Checkpoints of one architecture share this model, and each may have packed other tables."""
        for name, stock in self._stock_tables.items():
            self.model.set_submodule(name, stock)
        self._stock_tables = {name: self.model.get_submodule(name) for name in forms}
        for stock in self._stock_tables.values():
            stock.weight = nn.Parameter(torch.empty_like(stock.get_parameter("weight"), device="meta"), False)
        install_forms(self.model, forms)

    def load_outer(self, given: Weights | Tensors) -> None:
        """Replaces the tensors outside the layers. Those not given read as zeros and take no memory."""
        weights = given if isinstance(given, Weights) else Weights(given, {})
        self._install_tables(weights.forms)
        tensors = weights.tensors
        placed: dict[int, Tensor] = {}
        for name, current in self.model.state_dict().items():
            if name.startswith(self._path + "."):
                continue
            value = torch.zeros((), dtype=current.dtype, device=self.device).expand(current.shape)
            if name in tensors:
                if id(tensors[name]) not in placed:
                    placed[id(tensors[name])] = self._placed(tensors[name], current)
                value = placed[id(tensors[name])]
            owner, _, leaf = name.rpartition(".")
            module = self.model.get_submodule(owner)
            setattr(module, leaf, nn.Parameter(value, False) if leaf in module._parameters else value)
        for name in weights.forms:
            prepare_forms(self.model.get_submodule(name))

    def layer(self, index: int, weights: Weights) -> nn.Module:
        layer = self._copy(self.templates[index])
        install_forms(layer, weights.forms)
        empty = layer.requires_grad_(False).state_dict()
        tensors = {name: self._placed(weights.tensors[name], like) for name, like in empty.items()}
        layer.load_state_dict(tensors, assign=True)
        prepare_forms(layer)
        return layer

    def update(self, layer: nn.Module, weights: Weights) -> None:
        """Replaces some of a layer's tensors. The modules that `weights` has forms for must be stock ones."""
        install_forms(layer, weights.forms)
        current = layer.requires_grad_(False).state_dict()
        tensors = {name: self._placed(tensor, current[name]) for name, tensor in weights.tensors.items()}
        layer.load_state_dict(tensors, strict=False, assign=True)
        prepare_forms(layer)

    def _record(self, index: int, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        if self._recording:
            if index == 0:
                self._hidden, self._version = hidden, hidden._version
            untouched = hidden._version == self._version and hidden is self._hidden
            self._recorded.append(Call(args[1:], kwargs, untouched))
            if index == len(self.templates) - 1:
                raise StopForward
        elif index == len(self.templates) - 1:
            hidden = self._hidden
        return hidden if self._returns is Tensor else self._returns((hidden, None))

    def record(self, **inputs: Any) -> tuple[Tensor, list[Call]]:
        """The first layer's input, which needs the stem's tensors, and each layer's other arguments."""
        self._recording, self._recorded = True, []
        with suppress(StopForward):
            self.model(**inputs)
        hidden, calls = self._hidden, self._recorded
        self._hidden, self._recorded = None, []
        assert hidden is not None
        return hidden, calls

    def embed(self, tokens: Tensor) -> Tensor:
        """The first layer's input. Needs the stem's tensors."""
        hidden, calls = self.record(input_ids=tokens.to(self.device), use_cache=False)
        # No row is padded on the left, so masks and positions depend on the shape alone.
        shape, distinct = tuple(tokens.shape), {id(t): t.nbytes for call in calls for t in call.tensors()}
        self._calls[shape], self._call_bytes[shape] = calls, sum(distinct.values())
        if len(self._calls) > _SHAPES_KEPT and sum(self._call_bytes.values()) > _FURTHER_BYTES_KEPT:
            oldest = next(iter(self._calls))
            del self._calls[oldest], self._call_bytes[oldest]
        return hidden

    def _calls_of(self, hidden: Tensor) -> list[Call]:
        shape = tuple(hidden.shape[:2])
        if shape not in self._calls:
            self.embed(torch.zeros(shape, dtype=torch.long))
        return self._calls[shape]

    def embed_images(self, inputs: Tensors) -> Tensor:
        """The first layer's input, from what the processor made of one row. Needs the tower's tensors too."""
        placed = {
            name: value.to(self.device, self.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if name != "attention_mask"
        }
        try:
            hidden, calls = self.record(**placed, use_cache=False)
        except ValueError as error:
            raise InputError(
                f"data: the vision tower refuses a row's images; check the `processor` settings: {error}"
            ) from None
        if not all(map(Call.is_like, calls, self._calls_of(hidden))):
            raise InputError(
                f"model: rankfold cannot give images to `{self.model.config.model_type}`, where they also "
                "change the layers' positions, masks or inputs; give text, or name the data's text `column`"
            )
        return hidden

    def run(self, index: int, layer: nn.Module, hidden: Tensor) -> Tensor:
        call = self._calls_of(hidden)[index]
        return first_tensor(layer(hidden, *call.args, **call.kwargs))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] from the last layer's output, [tokens, width]. Needs the head's tensors."""
        # As sequences of one token, which need no mask and may outnumber the model's positions.
        self._recording, self._hidden = False, hidden[:, None]
        blank = torch.zeros(len(hidden), 1, dtype=torch.long, device=self.device)
        logits = self.model(input_ids=blank, use_cache=False).logits
        self._hidden = None
        return logits.squeeze(1).float()
