"""Runs some of a model's layers on a left-padded batch, with transformers' own cache.

Masks and positions come from the model's forward, as in `streaming`. That forward asks the cache how many
tokens have passed, of layers that may live on another worker. So it is given a stand-in that knows only the
count, and the layers are given the real cache in its place.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer

from rankfold.errors import InputError
from rankfold.models.blueprint import Blueprint, once_per_architecture
from rankfold.models.streaming import Call, StreamedModel, first_tensor, zero_weights


@dataclass(frozen=True)
class Feed:
    """The next tokens of the sequences that are still being written."""

    rows: tuple[int, ...]  # their places in the batch as it began
    tokens: Tensor  # [rows, tokens]
    padding: Tensor  # [rows]
    seen: int  # tokens before these, padding included
    chunk: int  # tokens of each row that pass through a layer at once
    capacity: int  # what `seen` can reach


class _Count(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any, seen: int) -> None:
        super().__init__(config=config)
        self.seen, blank = seen, torch.zeros(1, 1, seen, 1)
        for layer in self.layers:
            if seen and isinstance(layer, CacheLayerMixin):
                layer.update(blank, blank)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self.seen

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return self.seen > 0


class _Reserved(DynamicLayer):  # type: ignore[misc]
    """Writes into space set aside once. Its parent copies all keys and values for every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.space: list[Tensor] = []

    def _store(self, start: int, *states: Tensor) -> tuple[Tensor, Tensor]:
        if not start:
            self.space = [new.new_empty(*new.shape[:-2], self.capacity, new.shape[-1]) for new in states]
        stop = start + states[0].shape[-2]
        for space, new in zip(self.space, states, strict=True):
            space[..., start:stop, :] = new
        self.keys, self.values = (space[..., :stop, :] for space in self.space)
        self.is_initialized = True
        return self.keys, self.values

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._store(self.get_seq_length(), keys, values)

    def reorder_cache(self, rows: Tensor) -> None:
        if self.space:
            self._store(0, self.keys[rows], self.values[rows])


class Decoding:
    """One batch's cache, for the layers that one worker runs."""

    def __init__(self, model: StreamedModel, first: Feed) -> None:
        self._model, self._rows = model, first.rows
        self._accepted = inspect.signature(model.model.forward).parameters
        self.cache = DynamicCache(config=model.model.config)
        self.cache.layers = [
            _Reserved(first.capacity) if type(layer) is DynamicLayer else layer for layer in self.cache.layers
        ]
        self._latest: tuple[int, _Count, list[Call]] | None = None

    def _record(self, feed: Feed, start: int) -> Tensor:
        device, seen = self._model.device, feed.seen + start
        tokens = feed.tokens[:, start : start + feed.chunk].to(device)
        positions = torch.arange(seen + tokens.shape[1], device=device) - feed.padding.to(device)[:, None]
        count = _Count(self._model.model.config, seen)
        inputs: dict[str, Any] = {"cache" if "cache" in self._accepted else "past_key_values": count}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = positions[:, seen:].clamp_min(0)
        hidden, calls = self._model.record(
            input_ids=tokens, attention_mask=(positions >= 0).long(), use_cache=True, **inputs
        )
        self._latest = seen, count, calls
        return hidden

    def embed(self, feed: Feed) -> Tensor:
        """Needs the stem's tensors."""
        return torch.cat([self._record(feed, at) for at in range(0, feed.tokens.shape[1], feed.chunk)], 1)

    def run(self, feed: Feed, layers: Mapping[int, nn.Module], hidden: Tensor) -> Tensor:
        if feed.rows != self._rows:
            kept = [self._rows.index(row) for row in feed.rows]
            self.cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            self._rows = feed.rows
        output = torch.empty_like(hidden)
        for start in range(0, hidden.shape[1], feed.chunk):
            if self._latest is None or self._latest[0] != feed.seen + start:
                self._record(feed, start)
            part = hidden[:, start : start + feed.chunk].contiguous()
            for index, layer in layers.items():
                part = self._replay(index, layer, part)
            output[:, start : start + feed.chunk] = part
        return output

    def _replay(self, index: int, layer: nn.Module, hidden: Tensor) -> Tensor:
        assert self._latest is not None
        _, count, calls = self._latest
        args = [self.cache if value is count else value for value in calls[index].args]
        kwargs = {
            name: self.cache if value is count else value for name, value in calls[index].kwargs.items()
        }
        return first_tensor(layer(hidden, *args, **kwargs))


@dataclass(frozen=True)
class CacheShape:
    """The values that one layer keeps for one sequence."""

    per_token: int
    fixed: int  # a recurrent state


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _tensors(item)


def _probe(model: StreamedModel, index: int) -> CacheShape:
    layer, padding = (
        model.layer(index, zero_weights(model.templates[index])),
        torch.zeros(1, dtype=torch.long),
    )
    feeds = [Feed((0,), padding.new_zeros(1, count), padding, seen, 2, 3) for seen, count in ((0, 2), (2, 1))]
    decoding, sizes = Decoding(model, feeds[0]), []
    for feed in feeds:
        decoding.run(feed, {index: layer}, decoding.embed(feed))
        held = _tensors(vars(decoding.cache.layers[index]))
        sizes.append(sum(tensor.numel() for tensor in held if tensor.is_floating_point()))
    return CacheShape(sizes[1] - sizes[0], max(0, 3 * sizes[0] - 2 * sizes[1]))


@once_per_architecture
@torch.no_grad()
def cache_shapes(blueprint: Blueprint) -> list[CacheShape]:
    """Found by decoding a token with each kind of layer, which also shows whether that can be done."""
    model = StreamedModel(blueprint, torch.device("cpu"), torch.float32)
    config, name = model.model.config.get_text_config(), type(model.model).__name__

    def refuse(reason: str) -> InputError:
        return InputError(f"model: {name} cannot generate one layer at a time, because {reason}")

    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (
        getattr(config, "kv_sharing_modes", ()) or ()
    ):
        raise refuse("its layers share keys and values")
    kinds: dict[Any, CacheShape] = {}
    shapes = []
    try:
        for index, template in enumerate(model.templates):
            kind = tuple((key, like.shape) for key, like in template.state_dict().items())
            if kind not in kinds:
                kinds[kind] = _probe(model, index)
            shapes.append(kinds[kind])
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refuse(f"it does not work with transformers' standard cache ({error!r})") from None
    if not any(shape.per_token or shape.fixed for shape in shapes):
        raise refuse("it does not use transformers' standard cache")
    return shapes
