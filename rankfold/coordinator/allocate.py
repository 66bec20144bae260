"""Allocate: every matrix's rank under the one budget, from the spectra alone."""

from collections.abc import Callable
from dataclasses import dataclass

from rankfold.coordinator.context import Context
from rankfold.methods import allocation
from rankfold.methods.allocation import Ladder, Offer
from rankfold.models.checkpoint import Tensors
from rankfold.planning.cache_budget import CacheBudget
from rankfold.planning.plan import Budget
from rankfold.storage.store import Artifact
from rankfold.workers.task import Choice

MakeOffer = Callable[[str, Ladder], Offer]


@dataclass(frozen=True)
class Allocation:
    choices: dict[str, Choice]
    predicted_kl: float | None


def _spectra(context: Context, suffix: str) -> Tensors:
    found: Tensors = {}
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


def _highest_ranks(cache: CacheBudget, make_offer: MakeOffer) -> dict[str, int]:
    """For each K and V: the same allocation, with cache width in place of bytes."""
    rungs = allocation.allocate([make_offer(*item) for item in cache.ladders.items()], cache.room)
    return {
        name: int(ladder.ranks[rung])
        for (name, ladder), rung in zip(cache.ladders.items(), rungs, strict=True)
    }


def _compute(context: Context, budget: Budget) -> Artifact:
    plan, make_offer = context.plan, _offer_maker(context)
    highest = _highest_ranks(plan.cache, make_offer) if plan.cache else {}
    offers = [make_offer(name, ladder).up_to(highest.get(name)) for name, ladder in plan.ladders().items()]
    choices, cost = {}, 0.0
    rungs = allocation.allocate(offers, plan.truncation_bytes(budget))
    for (name, member), offer, rung in zip(plan.matrices.items(), offers, rungs, strict=True):
        rank = int(offer.ladder.ranks[rung])
        choices[name] = [rank if rank < min(member.m, member.n) else None, int(offer.ladder.sizes[rung])]
        cost += float(offer.costs[rung])
    in_kl = plan.recipe.allocation == "kl" and plan.recipe.output_metric != "none"
    return Artifact(facts={"shares": choices, "predicted_kl": cost if in_kl else None})


def allocate(context: Context, budget: Budget) -> Allocation:
    with context.engine.progress.timed("allocate"):
        facts = context.store.cached(context.keys.allocation(budget), lambda: _compute(context, budget)).facts
    return Allocation(
        {name: Choice(*choice) for name, choice in facts["shares"].items()}, facts["predicted_kl"]
    )
