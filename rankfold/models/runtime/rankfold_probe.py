"""Decides, by running it, whether an attention module can use the latent cache, and installs the cache.

Names prove nothing: models with Llama's four projections also clip, scale, normalise and share their keys
and values. So each module runs on made-up projections, from tiny to huge and at far positions, and what it
would cache must equal, bit for bit, what the latent cache would rebuild.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .rankfold_attention import (
    IMPLEMENTATIONS,
    Attend,
    LatentAttention,
    redirected,
    scaled,
    scores_of,
    weigh_values,
    weights_of,
)
from .rankfold_forms import Form, projection_shape
from .rankfold_latents import NORM_STAGES, Choice, KeyRecipe, Rotation, choose_latents

_KNOWN_OPTIONS = {"dropout", "scaling", "sliding_window", "softcap"}
_TOKENS = 7
_FAR = 1 << 23

_Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


class _Unsuited(Exception):
    """Says what the attention does, to follow its name."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _Unsuited(otherwise)


def _noise(*shape: int, like: Tensor, seed: int) -> Tensor:
    """Each token, along the last axis but one, has a magnitude of its own."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (noise * torch.logspace(-2, 3, shape[-2], device="cpu")[:, None]).to(like)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second.to(first))


class _CacheSpy:
    """Allows `update` alone, and answers as if it held as many tokens again."""

    __slots__ = ("updates",)

    def __init__(self) -> None:
        self.updates: list[tuple[int, Tensor, Tensor, Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, index: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        answer = keys.repeat(1, 1, 2, 1), values.repeat(1, 1, 2, 1)
        self.updates.append((index, keys, values, *answer))
        return answer

    def __getattr__(self, name: str) -> Any:
        if name in ("to", "_fields") or name.startswith("__"):  # accelerate looks for tensors to move
            raise AttributeError(name)
        raise _Unsuited(f"reads the cache's `{name}`")


@dataclass
class _Run:
    """What one call of the module gave to the attention function, and returned."""

    attended: list[tuple[Tensor, Tensor, Tensor, Any, dict[str, Any]]] = field(default_factory=list)
    outputs: tuple[Any, ...] = ()

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        self.attended.append((q, k, v, attention_mask, options))
        return _noise(len(q), q.shape[2], q.shape[1], v.shape[3], like=v, seed=2) / 1e3, None


class _Probe:
    def __init__(self, call: _Call, cache_keyword: str, rotaries: list[_Call]) -> None:
        self.module: Any
        self.module, self.args, self.kwargs = call
        self.cache_keyword, self.rotaries = cache_keyword, rotaries
        self.hidden: Tensor = self.args[0] if self.args else self.kwargs["hidden_states"]
        self.code = vars(sys.modules[self._owner().__module__])
        self.projected: dict[str, Tensor] = {}
        self.norms = [
            child
            for child in self.module.children()
            if not (projection_shape(child) or isinstance(child, (Form, nn.Identity, nn.Dropout)))
        ]

    def _owner(self) -> type:
        return next(base for base in type(self.module).__mro__ if "forward" in vars(base))

    def _make_up(self, name: str, module: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        _require(_same(args[0], self.hidden), f"gives {name} something other than its own input")
        self.projected[name] = _noise(*y.shape, like=y, seed=int(name == "v_proj"))
        return self.projected[name].clone()

    @contextmanager
    def _instrumented(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("k_proj", "v_proj"):
                stack.enter_context(
                    getattr(self.module, name).register_forward_hook(partial(self._make_up, name))
                )
            # A gain of its own tells each norm from its twins, and lifts its output into any clipping.
            for gain, norm in enumerate(self.norms, start=48):
                stack.enter_context(
                    norm.register_forward_hook(
                        lambda _, __, y, gain=gain: y * gain if torch.is_tensor(y) else y
                    )
                )
            stack.callback(setattr, self.module, "config", self.module.config)
            self.module.config = redirected(self.module.config)
            yield

    def _run(self, cache: _CacheSpy | None) -> _Run:
        run = _Run()
        try:
            keywords = self.kwargs | {self.cache_keyword: cache, "rankfold_attend": run.attend}
            run.outputs = self.module(*self.args, **keywords)
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise _Unsuited("does not hand its cached keys and values to one attention function") from error
        _require(len(run.attended) == 1, "does not call transformers' attention function exactly once")
        return run

    def _check_cache_use(self) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        """The cache must serve the attention function alone, since the module will run without it."""
        spy = _CacheSpy()
        cached, plain = self._run(spy), self._run(None)
        _require(
            [update[0] for update in spy.updates] == [self.module.layer_idx], "shares or skips its cache"
        )
        _, new_keys, new_values, all_keys, all_values = spy.updates[0]
        q, k, v, mask, options = cached.attended[0]
        _require(_same(k, all_keys) and _same(v, all_values), "changes keys or values after caching them")
        _require(self._is_given(mask), "makes its own mask")
        expected = (q, new_keys, new_values, cached.outputs[0])
        found = (*plain.attended[0][:3], plain.outputs[0])
        _require(all(map(_same, expected, found)), "uses its cache for more than attending")
        _require(all(extra is None for extra in cached.outputs[1:]), "passes state on to other layers")
        return q, new_keys, new_values, options

    def _is_given(self, mask: Any) -> bool:
        given = self.kwargs.get("attention_mask")
        return mask is given or (
            isinstance(mask, Tensor) and isinstance(given, Tensor) and _same(mask, given)
        )

    def _check_weights(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Attend:
        added = {name for name, value in options.items() if value is not None} - self.kwargs.keys()
        _require(added <= _KNOWN_OPTIONS, f"attends with `{min(added - _KNOWN_OPTIONS, default='')}`")
        eager: Attend | None = self.code.get("eager_attention_forward")
        if eager is None:
            raise _Unsuited("has no eager attention function to compare with")
        q, k, v = (_noise(*x.shape, like=x.float(), seed=seed).tanh() for seed, x in enumerate((q, k, v)))
        q = q * torch.logspace(-1, 2, q.shape[2], device=q.device)[:, None]
        mask = q.new_zeros(1, 1, q.shape[2], k.shape[2])
        ours = weigh_values(weights_of(scores_of(scaled(q, options), k), mask, options.get("softcap")), v)
        theirs = eager(self.module, q, k, v, mask, **options)[0]
        # TF32 matmuls round the largest scores this much.
        tolerance = 1e-3 if q.is_cpu else 5e-2
        _require(
            torch.allclose(ours, theirs.to(ours), atol=tolerance), "weighs values by more than a softmax"
        )
        return eager

    def _rotations(self) -> Iterator[Rotation | None]:
        yield None
        rotate: Any = self.code.get("apply_rotary_pos_emb")
        for (angles, args, kwargs), in_part in product(self.rotaries if rotate else [], (False, True)):
            # A further axis of positions places an image's patches; the cache keeps one per token.
            if all(
                x.ndim == 2
                for x in (*args, *kwargs.values())
                if torch.is_tensor(x) and not x.is_floating_point()
            ):
                rest = tuple(value for value in args if not torch.is_tensor(value))
                named = {name: value for name, value in kwargs.items() if not torch.is_tensor(value)}
                yield Rotation(angles, rest, named, rotate, in_part)

    def _key_recipe(self, keys: Tensor) -> KeyRecipe:
        positions: Any = self.kwargs.get("position_ids")  # without them, only a recipe with no rotation fits
        norms = [(None, ""), *product(self.norms, NORM_STAGES)]
        for rotation, (norm, stage) in product(self._rotations(), norms):
            recipe = KeyRecipe(keys.shape[1], norm, stage, rotation)
            with suppress(
                AttributeError, IndexError, RuntimeError, TypeError, ValueError
            ):  # shapes that do not fit
                if _same(keys, recipe(self.projected["k_proj"], positions)):
                    break
        else:
            raise _Unsuited('does more to its keys than a norm and a rotation by position (try "v")')
        if rotation is not None:
            far, near = (
                rotation(keys[:, :, :2], keys.new_tensor([[3, last]], dtype=torch.long)) for last in (_FAR, 4)
            )
            _require(_same(far[:, :, 0], near[:, :, 0]), 'rotates keys by the length of the text (try "v")')
        return recipe

    def latent_attention(self, choice: Choice) -> LatentAttention:
        _require(
            hasattr(self.module, "config") and hasattr(self.module, "layer_idx"), "has no config or index"
        )
        offloaded = any(tensor.is_meta for tensor in (*self.module.parameters(), *self.module.buffers()))
        _require(not offloaded, "is offloaded by the device map")
        shares = any(
            hasattr(value, "__setitem__") and not torch.is_tensor(value) for value in self.kwargs.values()
        )
        _require(not shares, "shares state with other layers")
        with self._instrumented():
            q, k, v, options = self._check_cache_use()
            _require(self.projected.keys() == {"k_proj", "v_proj"}, "does not call k_proj and v_proj")
            _require(
                _same(v.transpose(1, 2).flatten(2), self.projected["v_proj"]),
                "changes its values after v_proj",
            )
            _require(k.shape[1] == v.shape[1], "has unequal numbers of key and value heads")
            eager = self._check_weights(q, k, v, options)
            recipe = None if choice.key is None else self._key_recipe(k)
        return LatentAttention(self.module, choice, recipe, eager, self.cache_keyword)


def _record_calls(model: Any, modules: list[nn.Module]) -> list[_Call]:
    """The calls of `modules` in a short forward pass that reaches the model's last position."""
    calls: list[_Call] = []
    last = (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2048) - 1
    device = model.get_input_embeddings().weight.device
    positions = (
        torch.linspace(0, last, _TOKENS, device="cpu")
        .long()[None]
        .to("cpu" if device.type == "meta" else device)
    )
    ones = torch.ones_like(positions)
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(
                module.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True)
            )
        model(input_ids=ones, attention_mask=ones, position_ids=positions, use_cache=True)
    return calls


def check_mode(mode: object) -> None:
    if mode not in (None, "v", "kv"):
        raise ValueError(f'latent_cache must be "v", "kv" or None, not {mode!r}')


def _refusal(mode: str, reason: str) -> ValueError:
    return ValueError(
        f'latent_cache="{mode}" is not possible: {reason}. The model loads without latent_cache.'
    )


@torch.no_grad()
def install_latent_cache(model: Any, mode: str) -> None:
    """Changes nothing unless every attention that would keep a latent can do so exactly."""
    check_mode(mode)
    names = {
        module: name
        for name, module in model.named_modules()
        if hasattr(module, "k_proj") and hasattr(module, "v_proj")
    }
    if not names:
        raise _refusal(mode, "the model has no attention with key and value projections of their own")
    rotaries = [
        module
        for module in model.modules()
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    ]
    calls = _record_calls(model, [*names, *rotaries])
    rotary_calls = [call for call in calls if call[0] in rotaries]
    accepted = {}
    for call in (call for call in calls if call[0] in names):
        module: Any = call[0]
        choice = choose_latents(module.k_proj, module.v_proj, mode)
        if choice.key is None and choice.value is None:
            continue
        keyword = next((name for name, value in call[2].items() if isinstance(value, Cache)), "")
        try:
            _require(keyword and module not in accepted, "does not take the cache once, by keyword")
            used = getattr(getattr(module, "config", None), "_attn_implementation", None)
            _require(used in IMPLEMENTATIONS, f"runs {used} attention, not sdpa or eager")
            accepted[module] = _Probe(call, keyword, rotary_calls).latent_attention(choice)
        except _Unsuited as error:
            raise _refusal(mode, f"{names[module]} ({type(module).__name__}) {error}") from error.__cause__
    if not accepted:
        warnings.warn(f'latent_cache="{mode}" does nothing: no layer has a smaller latent', stacklevel=2)
    for module, attention in accepted.items():
        attention.attach(module)
