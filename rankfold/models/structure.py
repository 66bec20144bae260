"""What a layer's projections do, found by running it once on zeros and reading the autograd graph."""

import inspect
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rankfold.errors import InputError, RankfoldError
from rankfold.models.blueprint import Blueprint, cause, once_per_architecture
from rankfold.models.mlps import are_independent, last_input
from rankfold.models.runtime.rankfold_experts import Experts, bank_names, routing_of, takes_every_token
from rankfold.models.runtime.rankfold_forms import projection_shape
from rankfold.models.streaming import StreamedModel, first_tensor, zero_weights

_TOKENS = 3
_NARROWEST = 4  # gates and routers below this have no rank to lose
# An expert that is a module of its own sees only some tokens, so it has no place in a sum over all. A router
# is small, and its errors change which experts run.
_ROUTING = {"experts", "router", "gate"}
_VIEWS = ("View", "UnsafeView", "Reshape", "Clone", "Alias", "ToCopy")
# Of the squares of a slice of experts' widths: what a GPU needs to be busy, and what is not worth splitting.
_SLICE_VALUES, _LEAST_SLICE_VALUES = 1 << 25, 1 << 17
_SLICES = 8  # that a bank is cut into where it can be, so that each GPU of a node has one
_HELD_VALUES = 1 << 23  # of the slices that a worker sums before it meets the others


@dataclass(frozen=True)
class Projection:
    name: str  # within the layer
    m: int
    n: int
    transposed: bool  # stored as n × m
    residual: bool  # its output is added, as it is, to the residual stream
    experts: int = 0  # if it is a bank: this projection of all of a layer's routed experts

    @property
    def count(self) -> int:
        return self.experts or 1

    @property
    def values(self) -> int:
        return self.count * self.m * self.n

    @property
    def key(self) -> str:
        """The name of its stock weight."""
        return self.name if self.experts else f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}_bias" if self.experts else f"{self.name}.bias"

    def weight(self, tensors: dict[str, Tensor]) -> Tensor:
        return tensors[self.key].mT if self.transposed else tensors[self.key]


@dataclass(frozen=True)
class Heads:
    width: int
    queries: int
    kv: int


@dataclass(frozen=True)
class Group:
    """Projections that read the same tensor, in the order they run."""

    name: str
    members: tuple[Projection, ...]
    block: str  # the layer's child that holds them
    attention: bool
    closing: bool  # the last group of its block
    heads: Heads | None  # set where the rows are the heads of Q, K and V

    @property
    def n(self) -> int:
        return self.members[0].n

    @property
    def experts(self) -> int:
        return self.members[0].experts

    @property
    def spec(self) -> dict[str, Any]:
        """What a member's spec says of it."""
        return {"experts": self.experts} if self.experts else {"group": self.name.rpartition(".")[2]}

    def only(self, names: Container[str]) -> "Group":
        return replace(self, members=tuple(member for member in self.members if member.name in names))


@dataclass(frozen=True)
class Mlp:
    """One that can lose channels. Each of `first` has a run of rows for them, or several if it is fused."""

    first: tuple[Projection, ...]
    last: Projection
    interleaved: bool = False  # gate and up take turns, in place of runs

    @property
    def channels(self) -> int:
        return self.last.n

    @property
    def is_gated(self) -> bool:
        return sum(member.m for member in self.first) > self.channels

    @property
    def members(self) -> tuple[Projection, ...]:
        return *self.first, self.last

    def shape(self, member: Projection, count: int) -> tuple[int, int]:
        """With `count` channels."""
        return (member.m, count) if member == self.last else (member.m // self.channels * count, member.n)


@dataclass(frozen=True)
class Mixture:
    """Routed experts, as two banks."""

    name: str  # of their module
    first: Projection
    last: Projection
    active: int  # experts that a token chooses
    scales_input: bool  # the routing weight multiplies an expert's input, and not its output

    @property
    def experts(self) -> int:
        return self.first.experts

    @property
    def width(self) -> int:
        return self.first.n

    @property
    def _square(self) -> int:
        return max(self.first.m, self.first.n) ** 2

    @property
    def slices(self) -> list[slice]:
        """Experts that are stored and solved together. Shapes alone decide, so a store serves any cluster."""
        shared = max(-(-self.experts // _SLICES), _LEAST_SLICE_VALUES // self._square)
        step = max(1, min(shared, _SLICE_VALUES // self._square))
        return [slice(start, min(start + step, self.experts)) for start in range(0, self.experts, step)]

    @property
    def slices_at_once(self) -> int:
        """How many are summed between two meetings of the workers. One expert's tokens are spread unevenly
        over the workers, and several experts' even out."""
        return max(1, min(len(self.slices), _HELD_VALUES // (self.slices[0].stop * self._square)))

    def starved(self, tokens: Tensor) -> dict[str, int]:
        """For the report, from each expert's count of calibration tokens."""
        starved, idle = torch.stack([tokens < self.width, tokens == 0]).sum(1).tolist()
        return {"starved_experts": starved, "idle_experts": idle}


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    branches: tuple[str, ...]  # blocks whose output has the hidden state's shape
    residual_branches: tuple[str, ...]  # those that are added, as they are, to the residual stream
    saved_width: int  # values per token that a backward pass keeps
    mlps: tuple[Mlp, ...]
    mixtures: tuple[Mixture, ...]
    active_values: int  # parameters that one token meets

    def mixture_of(self, bank: Group) -> Mixture:
        return next(own for own in self.mixtures if bank.members[0] in (own.first, own.last))

    def active(self, member: Projection) -> int:
        """How many of its matrices a token meets."""
        return next((own.active for own in self.mixtures if member in (own.first, own.last)), 1)

    @property
    def projections(self) -> list[Projection]:
        return [member for group in self.groups for member in group.members]


@dataclass(frozen=True)
class Structure:
    layouts: tuple[Layout, ...]
    width: int
    vocabulary: int
    layer_values: int  # parameters of the largest layer
    context: int | None
    score_heads: int  # heads whose tokens × tokens scores are held in memory; 0 with a fused kernel


def _reached(output: Tensor, through: tuple[str, ...] | None = None) -> set[Any]:
    """The autograd nodes that flow into `output`; with `through`, by those operations alone."""
    found, frontier = set(), [output.grad_fn]
    while frontier:
        node: Any = frontier.pop()
        if node is not None and node not in found:
            found.add(node)
            operation = node.name().split("Backward")[0]
            if through is None or (operation in through and getattr(node, "_saved_alpha", 1) == 1):
                frontier += [source for source, _ in node.next_functions]
    return found


def _is_branch(output: Any, hidden: Tensor, used: set[Any]) -> bool:
    """Whether the layer uses just one tensor of a block's output, and that has the hidden state's size."""
    first, *others = output if isinstance(output, tuple) else (output,)
    alone = not any(getattr(other, "grad_fn", None) in used for other in others)
    return alone and isinstance(first, Tensor) and first.numel() == hidden.numel()


def _layer_config(model: StreamedModel, index: int) -> Any:
    config = model.model.config.get_text_config()
    return config.per_layer_config[index] if config.is_heterogeneous else config


def _heads(config: Any, projections: list[Projection]) -> Heads | None:
    queries = getattr(config, "num_attention_heads", None)
    if not queries:
        return None
    kv = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    if any(projection.m % width for projection in projections):
        return None
    rows = sum(projection.m for projection in projections)
    # Gated attention doubles the query rows.
    for query_slices in (queries, 2 * queries):
        if rows == (query_slices + 2 * kv) * width:
            return Heads(width, query_slices, kv)
    return None


def _find_mlps(run: Callable[[], Any], layer: nn.Module, groups: list[Group]) -> Iterator[Mlp]:
    for first, second in pairwise(groups):
        last, heights = second.members[0], {member.name: member.m for member in first.members}
        # The sequential pass can leave out rows only of a matrix whose basis lies on its input side.
        widening = all(height >= first.n and height % last.n == 0 for height in heights.values())
        plain = widening and len(second.members) == 1 and not (first.attention or second.attention)
        if plain and are_independent(
            partial(last_input, run, layer, last.name, last.n), heights, last.n, _TOKENS
        ):
            yield Mlp(first.members, last)


def stock_projection(root: nn.Module, name: str) -> Projection:
    """A module of `root`, or a bank, as far as its shape tells."""
    owner, _, leaf = name.rpartition(".")
    if isinstance(stock := getattr(root.get_submodule(owner), leaf), nn.Module):
        m, n = projection_shape(stock) or (0, 0)
        return Projection(name, m, n, isinstance(stock, Conv1D), False)
    transposed = Experts(root.get_submodule(owner)).transposed
    count, m, n = (stock.mT if transposed else stock).shape
    return Projection(name, m, n, transposed, False, count)


def _mixture(layer: nn.Module, name: str, active: int) -> tuple[Mixture, Mlp | None]:
    experts = Experts(stock := layer.get_submodule(name))
    first, last = (stock_projection(layer, f"{name}.{bank}") for bank in (experts.first, experts.last))
    interleaved = not getattr(stock, "is_concatenated", True)
    plain = are_independent(
        lambda y: experts.activate(y[name]), {name: first.m}, last.n, _TOKENS, interleaved
    )
    mlp = Mlp((first,), last, interleaved) if plain else None
    return Mixture(name, first, last, active, takes_every_token(stock)), mlp


def _trace(model: StreamedModel, index: int, start: Tensor) -> Layout:
    layer = model.layer(index, zero_weights(model.templates[index]))
    calls: list[tuple[str, Tensor, Tensor]] = []
    outputs: dict[str, Any] = {}

    def note_call(name: str, module: nn.Module, args: tuple[Tensor, ...], y: Any) -> None:
        calls.append((name, args[0], first_tensor(y)))

    def note_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs[name] = output

    order: list[str] = []
    routed: dict[str, tuple[Mixture, Mlp | None]] = {}

    def note_routing(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        _, *routing = routing_of(args, kwargs)
        stated = getattr(_layer_config(model, index), "num_experts_per_tok", 1)
        routed[name] = _mixture(layer, name, routing[0].shape[-1] if routing else stated)

    for name, module in layer.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: order.append(name))
        if bank_names(module):
            module.register_forward_hook(partial(note_routing, name), with_kwargs=True)
        if min(projection_shape(module) or (0,)) >= _NARROWEST:
            module.register_forward_hook(partial(note_call, name))
    for name, child in layer.named_children():
        child.register_forward_hook(partial(note_output, name))
    saved: dict[int, int] = {}
    weights = {tensor.untyped_storage().data_ptr() for tensor in layer.state_dict().values()}

    def note_saved(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        held.append(tensor)

    held: list[Tensor] = []  # so that no address is used twice
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note_saved, lambda _: start):
        hidden = start.detach().requires_grad_().clone()
        output = model.run(index, layer, hidden)
    stream, used = _reached(output, (*_VIEWS, "Add")), _reached(output)

    names = [name for name, _, _ in calls]
    calls = [call for call in calls if names.count(call[0]) == 1 and call[1].shape[:-1].numel() == _TOKENS]
    # What only selects, such as the indexer of sparse attention, has no gradient to weigh its errors by.
    calls = [call for call in calls if call[2].grad_fn in used]
    if any("experts" in name.split(".") for name, _ in layer.named_modules()):
        calls = [call for call in calls if _ROUTING.isdisjoint(call[0].split("."))]
    readers: dict[tuple[str, int], list[tuple[str, Tensor]]] = {}
    for name, x, y in calls:
        readers.setdefault((name.rpartition(".")[0] or name, id(x)), []).append((name, y))
    blocks = [members[0][0].split(".")[0] for members in readers.values()]
    branches = [block for block in dict.fromkeys(blocks) if _is_branch(outputs[block], hidden, used)]
    outputs = {block: first_tensor(outputs[block]) for block in branches}
    residual = [block for block in branches if {hidden.grad_fn, outputs[block].grad_fn} <= stream]

    groups = []
    for position, (block, members) in enumerate(zip(blocks, readers.values(), strict=True)):
        projections = []
        for name, y in members:
            adds = block in residual and len(members) == 1 and y.grad_fn in _reached(outputs[block], _VIEWS)
            projections.append(replace(stock_projection(layer, name), residual=adds))
        attention = "attention_mask" in inspect.signature(layer.get_submodule(block).forward).parameters
        closing = block not in blocks[position + 1 :]
        heads = _heads(_layer_config(model, index), projections) if attention and not closing else None
        groups.append(Group(members[0][0], tuple(projections), block, attention, closing, heads))
    activations = sum(count for address, count in saved.items() if address not in weights)
    plain = model.layer(index, zero_weights(model.templates[index]))
    mlps = tuple(_find_mlps(partial(model.run, index, plain, start), plain, groups))
    active, mixtures = sum(weight.numel() for weight in layer.parameters()), []
    for mixture, mlp in (found for name, found in routed.items() if order.count(name) == 1):
        place = sum(order.index(group.name) < order.index(mixture.name) for group in groups)
        for offset, bank in enumerate((mixture.first, mixture.last)):
            order.insert(order.index(mixture.name), bank.name)
            groups.insert(
                place + offset, Group(bank.name, (bank,), bank.name.split(".")[0], False, False, None)
            )
            active -= (mixture.experts - mixture.active) * bank.m * bank.n
        mixtures.append(mixture)
        mlps += (mlp,) if mlp else ()
    return Layout(
        tuple(groups), tuple(branches), tuple(residual), activations // _TOKENS, mlps, tuple(mixtures), active
    )


@once_per_architecture
def find_structure(blueprint: Blueprint) -> Structure:
    try:
        return streamed_structure(StreamedModel(blueprint, torch.device("cpu"), torch.float32))
    except RankfoldError:
        raise
    except Exception as error:  # a model's code can raise anything
        raise InputError(
            f"model: its layers do not run with the sizes in config.json: {cause(error)}"
        ) from None


def streamed_structure(model: StreamedModel) -> Structure:
    start = model.embed(torch.zeros(1, _TOKENS, dtype=torch.long))
    kinds: dict[Any, Layout] = {}
    layouts = []
    for index, template in enumerate(model.templates):
        kind = (type(template), tuple((name, like.shape) for name, like in template.state_dict().items()))
        if kind not in kinds:
            kinds[kind] = _trace(model, index, start)
        layouts.append(kinds[kind])
    config = model.model.config.get_text_config()
    heads = max(
        getattr(_layer_config(model, index), "num_attention_heads", 0) for index in range(len(layouts))
    )
    return Structure(
        tuple(layouts),
        width=start.shape[-1],
        vocabulary=model.vocabulary,
        layer_values=max(sum(weight.numel() for weight in layer.parameters()) for layer in model.templates),
        context=getattr(config, "max_position_embeddings", None),
        score_heads=heads * (config._attn_implementation == "eager"),
    )
