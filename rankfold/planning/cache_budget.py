"""`kv_keep`: a second budget, on the width of the latent cache."""

import math
from dataclasses import dataclass

import torch

from rankfold.errors import InputError
from rankfold.methods.allocation import Ladder
from rankfold.models.runtime.rankfold_latents import position_columns
from rankfold.models.structure import Projection, Structure


@dataclass(frozen=True)
class CacheBudget:
    ladders: dict[str, Ladder]  # of every K and V, sized in cached values per token
    room: int


def _cache_ladder(member: Projection, ladder: Ladder, is_key: bool) -> Ladder:
    every = ladder.ranks.unique().flip(0)
    ranks = every[1:]
    # A key's latent carries its position. Taking the most that this can cost keeps the widths falling.
    widths = (
        ranks + is_key * torch.tensor([position_columns(rank // 8 * 8) for rank in ranks.tolist()]).long()
    )
    smaller = widths < member.m
    ranks = torch.cat([every[:1], ranks[smaller]])
    return Ladder(ranks, torch.cat([torch.tensor([member.m]), widths[smaller]]), torch.zeros_like(ranks))


def cache_budget(
    share: float, structure: Structure, layer_path: str, ladders: dict[str, Ladder]
) -> CacheBudget:
    found = {}
    for index, layout in enumerate(structure.layouts):
        for group in (group for group in layout.groups if group.heads):
            if len(group.members) != 3:
                raise InputError("kv_keep: it needs K and V as matrices of their own, not fused with Q")
            for member, is_key in zip(group.members[1:], (True, False), strict=True):
                if (name := f"{layer_path}.{index}.{member.name}") not in ladders:
                    raise InputError(f"kv_keep: every K and V must be among the targets, and {name} is not")
                found[name] = _cache_ladder(member, ladders[name], is_key)
    if not found:
        raise InputError("kv_keep: this model has no attention with the usual Q, K and V")
    full, least = (sum(int(ladder.sizes[rung]) for ladder in found.values()) for rung in (0, -1))
    if int(share * full) < least:
        raise InputError(
            f"kv_keep: the smallest cache within reach is {math.floor(1e3 * least / full + 1) / 1e3:g}"
        )
    return CacheBudget(found, int(share * full))
