"""Allocate: every matrix's rank under the one budget, from the spectra alone."""

from dataclasses import dataclass

from rankfold.coordinator.context import Context
from rankfold.coordinator.plan import Budget
from rankfold.methods import allocation
from rankfold.models.checkpoint import Tensors
from rankfold.storage.store import Artifact
from rankfold.workers.task import Share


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


def _offers(context: Context) -> list[allocation.Offer]:
    ladders, rule = context.plan.ladders(), context.plan.recipe.allocation
    if rule == "uniform":
        return [allocation.uniform_offer(ladder) for ladder in ladders.values()]
    offer, suffix = (
        (allocation.kl_offer, ".sigma") if rule == "kl" else (allocation.first_order_offer, ".scores")
    )
    spectra = _spectra(context, suffix)
    return [offer(ladder, spectra[name]) for name, ladder in ladders.items()]


def allocate(context: Context, budget: Budget) -> Allocation:
    plan = context.plan

    def compute() -> Artifact:
        offers = _offers(context)
        chosen = list(zip(offers, allocation.allocate(offers, plan.truncation_bytes(budget)), strict=True))
        shares = [
            [int(offer.ladder.ranks[rung]) if rung else None, int(offer.ladder.sizes[rung])]
            for offer, rung in chosen
        ]
        in_kl = plan.recipe.allocation == "kl" and plan.recipe.output_metric != "none"
        predicted = sum(float(offer.costs[rung]) for offer, rung in chosen) if in_kl else None
        return Artifact(
            facts={"shares": dict(zip(plan.matrices, shares, strict=True)), "predicted_kl": predicted}
        )

    with context.engine.progress.timed("allocate"):
        facts = context.store.cached(context.keys.allocation(budget), compute).facts
    return Allocation({name: Share(*share) for name, share in facts["shares"].items()}, facts["predicted_kl"])
