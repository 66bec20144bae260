"""Allocate: every matrix's rank under the one budget, from the spectra alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rankfold.coordinator.context import Context
from rankfold.coordinator.plan import Budget, Plan
from rankfold.methods import allocation
from rankfold.methods.allocation import Ladder, Offer
from rankfold.models.checkpoint import Tensors
from rankfold.storage.store import Artifact
from rankfold.workers.task import Share

MakeOffer = Callable[[str, Ladder], Offer]


@dataclass(frozen=True)
class Allocation:
    shares: dict[str, Share]
    predicted_kl: float | None


def _spectra(context: Context, suffix: str) -> Tensors:
    found = {}
    for index, groups in enumerate(context.plan.targets):
        if groups:
            stored = context.store.read(context.keys.spectrum(index), lambda name: name.endswith(suffix))
            prefix = context.plan.checkpoint.prefix(index)
            found |= {prefix + name.removesuffix(suffix): values for name, values in stored.tensors.items()}
    return found


def _offer_maker(context: Context) -> MakeOffer:
    rule = context.plan.recipe.allocation
    if rule == "uniform":
        return lambda name, ladder: allocation.uniform_offer(ladder)
    offer, suffix = (
        (allocation.kl_offer, ".sigma") if rule == "kl" else (allocation.first_order_offer, ".scores")
    )
    spectra = _spectra(context, suffix)
    return lambda name, ladder: offer(ladder, spectra[name])


def _cache_ceilings(plan: Plan, make_offer: MakeOffer) -> dict[str, int]:
    """The highest rung of each K and V: the same allocation, with cache width in place of bytes."""
    if not plan.job.kv_keep:
        return {}
    ladders, offers = plan.ladders(), []
    for name in plan.cached:
        ranks = ladders[name].ranks
        widths = torch.cat([torch.tensor([plan.matrices[name].m]), ranks[1:]])
        offers.append(make_offer(name, Ladder(ranks, widths)))
    room = int(plan.job.kv_keep * sum(plan.matrices[name].m for name in plan.cached))
    return dict(zip(plan.cached, allocation.allocate(offers, room), strict=True))


def _compute(context: Context, budget: Budget) -> Artifact:
    plan, make_offer = context.plan, _offer_maker(context)
    ceilings = _cache_ceilings(plan, make_offer)
    offers = [
        make_offer(name, ladder).below(ceilings.get(name, 0)) for name, ladder in plan.ladders().items()
    ]
    shares, cost = {}, 0.0
    rungs = allocation.allocate(offers, plan.truncation_bytes(budget))
    for (name, member), offer, rung in zip(plan.matrices.items(), offers, rungs, strict=True):
        rank = int(offer.ladder.ranks[rung])
        shares[name] = [rank if rank < min(member.m, member.n) else None, int(offer.ladder.sizes[rung])]
        cost += float(offer.costs[rung])
    in_kl = plan.recipe.allocation == "kl" and plan.recipe.output_metric != "none"
    return Artifact(facts={"shares": shares, "predicted_kl": cost if in_kl else None})


def allocate(context: Context, budget: Budget) -> Allocation:
    with context.engine.progress.timed("allocate"):
        facts = context.store.cached(context.keys.allocation(budget), lambda: _compute(context, budget)).facts
    return Allocation({name: Share(*share) for name, share in facts["shares"].items()}, facts["predicted_kl"])
