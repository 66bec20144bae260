"""Allocate: every matrix's rank and bit width and every MLP's channels, under the one budget."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from rankfold.coordinator.context import Context
from rankfold.methods import allocation, channels, costs
from rankfold.methods.allocation import Ladder, Offer
from rankfold.methods.channels import Menu
from rankfold.models.checkpoint import Tensors
from rankfold.models.mlps import channel_rows
from rankfold.models.structure import Mlp, Projection
from rankfold.planning.plan import Budget, Plan
from rankfold.storage.store import Artifact
from rankfold.workers.choice import Choice
from rankfold.workers.table_statistics import roles, table_price


@dataclass(frozen=True)
class Allocation:
    choices: dict[str, Choice]
    predicted_kl: float | None


def _stored(context: Context) -> Tensors:
    """What decomposing found of every matrix, under full names. The singular vectors stay in the store."""
    plan, keys, found = context.plan, context.keys, Tensors()
    for index in (index for index, groups in enumerate(plan.targets) if groups):
        for key in [keys.spectrum(index)] * plan.needs_spectra + [
            keys.costs(index)
        ] * plan.recipe.predicts_kl:
            own = context.store.read(key, lambda name: not name.endswith(".V")).tensors
            found |= {plan.checkpoint.prefix(index) + name: values for name, values in own.items()}
    for table in plan.tables:
        sums = [context.store.read(keys.table_statistics(role)).tensors for role in roles(table)]
        found[f"{table.name}.rounding"] = torch.tensor([table_price(sums, table.columns, plan.recipe)])
    return found


class _Pricing:
    def __init__(self, plan: Plan, stored: Tensors) -> None:
        self.plan, self.stored = plan, stored
        self.remaining: Tensors = {}  # of an MLP's rounding price, by count of channels or at the chosen one
        self.highest: dict[str, int] = {}  # ranks that `kv_keep` allows
        if plan.cache:
            # The same allocation, with cache width in place of bytes.
            offers = {name: self.offer(name, ladder) for name, ladder in plan.cache.ladders.items()}
            rungs = zip(
                offers.items(), allocation.allocate(list(offers.values()), plan.cache.room), strict=True
            )
            self.highest = {name: int(offer.ladder.ranks[rung]) for (name, offer), rung in rungs}

    def costs(self, name: str, ladder: Ladder) -> Tensor:
        whole = self.stored.get(f"{name}.rounding", torch.zeros(1))  # a bank has one for each expert
        price = float(whole.sum()) * self.remaining.get(name, 1)
        if self.plan.encoding.rounding == "int8":
            ladder = replace(ladder, bits=torch.full_like(ladder.bits, costs.INT8_AS_BITS))
        if f"{name}.sigma" not in self.stored:
            return costs.rounding_costs(price, ladder.bits)
        found = costs.ladder_costs(ladder, self.stored[f"{name}.sigma"], price)
        return found.where(ladder.ranks <= self.highest[name], torch.inf) if name in self.highest else found

    def offer(self, name: str, ladder: Ladder) -> Offer:
        rule, highest = self.plan.recipe.allocation, self.highest.get(name)
        if rule == "uniform" or (self.plan.job.is_stock and not self.plan.recipe.predicts_kl):
            return allocation.uniform_offer(ladder).up_to(highest)
        if rule == "first-order":
            return allocation.first_order_offer(ladder, self.stored[f"{name}.scores"]).up_to(highest)
        return allocation.hull_offer(ladder, self.costs(name, ladder))

    def joint_offer(self, ladders: dict[str, Ladder]) -> Offer:
        """For matrices that take one rung between them."""
        name, first = next(iter(ladders.items()))
        if len(ladders) == 1:
            return self.offer(name, first)
        sizes = torch.stack([ladder.sizes for ladder in ladders.values()]).sum(0)
        harm = torch.stack([self.costs(*own) for own in ladders.items()]).sum(0)
        return allocation.hull_offer(replace(first, sizes=sizes), harm)


def _padded(ladders: list[Ladder]) -> Ladder:
    """One row for each, filled up with its last rung."""
    rungs = torch.arange(max(len(ladder.sizes) for ladder in ladders))
    rows = [ladder[rungs.clamp_max(len(ladder.sizes) - 1)] for ladder in ladders]
    return Ladder(*(torch.stack([getattr(row, part) for row in rows]) for part in ("ranks", "sizes", "bits")))


def _narrow(pricing: _Pricing, ladders: dict[str, Ladder], room: int) -> tuple[Tensors, float]:
    """Chooses the channels, and gives `ladders` the shapes that remain. Returns a mask of the kept channels
    for each MLP that loses some, and the cost of the others."""
    plan, recipe, menus, others = pricing.plan, pricing.plan.recipe, [], dict(ladders)

    @cache
    def of_shapes(shapes: tuple[tuple[int, int], ...], full: int, stack: int) -> tuple[list[Ladder], Ladder]:
        own = [plan.ladder(m, n, full).times(stack) for m, n in shapes]
        return own, _padded(own)

    def by_count(mlp: Mlp, member: Projection) -> tuple[list[Ladder], Ladder]:
        counts = channels.channel_counts(mlp.channels, recipe.rank_floor)
        return of_shapes(
            tuple(mlp.shape(member, count) for count in counts), min(member.m, member.n), member.count
        )

    for last, (prefix, mlp) in plan.mlps.items():
        falling = (
            costs.TRUNCATION
            * recipe.channel_price
            * (recipe.gated_markup if mlp.is_gated else 1)
            * torch.atleast_2d(pricing.stored[f"{last}.channels"])
            .double()
            .sort(descending=True)
            .values.sum(0)
        )
        counts = torch.tensor(channels.channel_counts(mlp.channels, recipe.rank_floor))
        tables = {prefix + member.name: by_count(mlp, member)[1] for member in mlp.members}
        dropped = allocation.tail_sums(falling, counts)
        pricing.remaining |= dict.fromkeys(tables, 1 - dropped[:, None] / falling.sum().clamp_min(1e-300))
        sizes, own_costs = (
            (table.sizes for table in tables.values()),
            (pricing.costs(*own) for own in tables.items()),
        )
        menus.append(Menu(dropped, tuple(sizes), tuple(own_costs)))
        others = {name: ladder for name, ladder in others.items() if name not in tables}
    nothing = torch.zeros(1, dtype=torch.float64)
    menus += [
        Menu(nothing, (own.sizes[None],), (pricing.costs(name, own)[None],)) for name, own in others.items()
    ]

    masks, cost = {}, 0.0
    for (last, (prefix, mlp)), menu, place in zip(
        plan.mlps.items(), menus, channels.choose_counts(menus, room), strict=False
    ):
        for member in mlp.members:
            pricing.remaining[prefix + member.name] = pricing.remaining[prefix + member.name][place]
        if place:
            count = channels.channel_counts(mlp.channels, recipe.rank_floor)[place]
            masks[last] = channels.kept_channels(pricing.stored[f"{last}.channels"], count).byte()
            ladders |= {prefix + member.name: by_count(mlp, member)[0][place] for member in mlp.members}
            cost += float(menu.dropped[place])
    return masks, cost


def _compute(context: Context, budget: Budget) -> Artifact:
    plan, room = context.plan, context.plan.truncation_bytes(budget)
    pricing = _Pricing(plan, {} if plan.recipe.allocation == "uniform" else _stored(context))
    ladders = plan.ladders()
    masks, cost = _narrow(pricing, ladders, room) if plan.mlps else ({}, 0.0)
    offers = [pricing.joint_offer({name: ladders[name] for name in names}) for names in plan.joined]
    coarse = plan.encoding.rounding == "auto" or plan.tables
    rungs, choices = (allocation.allocate_coarse if coarse else allocation.allocate)(offers, room), {}
    for names, offer, rung in zip(plan.joined, offers, rungs, strict=True):
        rank, size, bits = (
            int(own[rung]) for own in (offer.ladder.ranks, offer.ladder.sizes, offer.ladder.bits)
        )
        for name in names:
            own = size if len(names) == 1 else int(ladders[name].sizes[ladders[name].bits == bits])
            choices[name] = [rank if rank < ladders[names[0]].ranks.max() else None, own, bits]
    predicted = cost + allocation.total_cost(offers, rungs) if plan.recipe.predicts_kl else None
    return Artifact(masks, {"shares": choices, "predicted_kl": predicted})


def allocate(context: Context, budget: Budget) -> Allocation:
    plan = context.plan
    with context.engine.progress.timed("allocate"):
        stored = context.store.cached(context.keys.allocation(budget), lambda: _compute(context, budget))
    only = min(plan.encoding.widths, default=0)  # an allocation without widths leaves them to the precision
    choices = {
        name: Choice(rank, size, bits[0] if bits else only)
        for name, (rank, size, *bits) in stored.facts["shares"].items()
    }
    for last, mask in stored.tensors.items():
        (prefix, mlp), kept = plan.mlps[last], mask.nonzero()[:, -1].view(*mask.shape[:-1], -1)
        choices[last] = replace(choices[last], columns=kept)
        for member in mlp.first:
            rows = channel_rows(kept, mlp.channels, member.m, mlp.interleaved)
            chunks = 1 if mlp.interleaved else member.m // mlp.channels
            choices[prefix + member.name] = replace(
                choices[prefix + member.name], rows=rows, chunks=chunks, interleaved=mlp.interleaved
            )
    return Allocation(choices, stored.facts["predicted_kl"])
