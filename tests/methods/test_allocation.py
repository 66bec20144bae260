"""The allocators against the paper's heap and against exhaustive search."""

import heapq
import math
from itertools import product

import pytest
import torch
from support.tiny import save_model
from support.whole_model import finish, random_matrix

from rankfold.methods import allocation, channels, costs
from rankfold.methods.allocation import Ladder
from rankfold.methods.sizes import Encoding

ENCODINGS = [Encoding(2), Encoding(4, pivot=True), Encoding(2, "int8"), Encoding(2, "int4")]


def spectrum(length, seed):
    return (random_matrix(1, length, seed)[0].abs() * (1 + seed % 3)).sort(descending=True).values


def kl_offer(ladder, sigma):
    return allocation.hull_offer(ladder, costs.ladder_costs(ladder, sigma, float(sigma.square().sum())))


def total(offers, rungs):
    size = sum(int(offer.ladder.sizes[rung]) for offer, rung in zip(offers, rungs, strict=True))
    return size, sum(float(offer.costs[rung]) for offer, rung in zip(offers, rungs, strict=True))


def algorithms_1_and_2(shapes, scores, to_remove, eta):
    """IO-SVD's appendix A, line by line. Returns the parameters that each matrix ends with."""
    ranks, break_even = [min(shape) for shape in shapes], [m * n // (m + n) for m, n in shapes]
    heap, removed = [], 0

    def push(layer):
        (m, n), r, star = shapes[layer], ranks[layer], break_even[layer]
        if r > math.ceil(eta * star):
            gain = 0 if r > star + 1 else m * n - star * (m + n) if r == star + 1 else m + n
            heapq.heappush(heap, (float(scores[layer][r - 1]), layer, gain))

    for layer in range(len(shapes)):
        push(layer)
    while removed < to_remove and heap:
        _, layer, gain = heapq.heappop(heap)
        removed += gain
        ranks[layer] -= 1
        push(layer)
    return [min(m * n, r * (m + n)) for (m, n), r in zip(shapes, ranks, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_first_order_descent_is_the_papers_heap(seed):
    shapes = [(32, 32), (16, 32), (80, 32), (32, 80), (27, 45), (33, 33)]
    # Scores fall with the index on the whole, but not one by one.
    scores = [
        random_matrix(1, min(shape), 10 * seed + i)[0].abs() * spectrum(min(shape), seed + i)
        for i, shape in enumerate(shapes)
    ]
    ladders = [Ladder.of(*shape, Encoding(1), floor=0.1) for shape in shapes]
    offers = list(map(allocation.first_order_offer, ladders, scores))
    dense = sum(m * n for m, n in shapes)
    for keep in (1, 0.99, 0.9, 0.7, 0.5, 0.3, 0.15, 0.01):
        budget = int(keep * dense)
        rungs = allocation.descend(offers, budget)
        sizes = [int(ladder.sizes[rung]) for ladder, rung in zip(ladders, rungs, strict=True)]
        assert sizes == algorithms_1_and_2(shapes, scores, dense - budget, 0.1), keep


@pytest.mark.parametrize("pivot", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_kl_allocator_against_exhaustive_search(seed, pivot):
    shapes = [(12, 12), (8, 20), (22, 9)]
    offers = [
        kl_offer(Ladder.of(*shape, Encoding(4, pivot=pivot)), spectrum(min(shape), 3 * seed + i))
        for i, shape in enumerate(shapes)
    ]
    everything = [total(offers, rungs) for rungs in product(*(range(len(offer.costs)) for offer in offers))]

    def best(budget):
        return min(cost for size, cost in everything if size <= budget)

    # Greedy steps along the hulls are optimal at every corner. Between corners, the next corner bounds them.
    prices = torch.cat([offer.priorities for offer in offers]).unique()
    corners = [
        total(offers, [int((offer.priorities <= price).sum()) for offer in offers]) for price in prices
    ]
    for size, cost in corners:
        assert cost == pytest.approx(best(size))
        assert total(offers, allocation.allocate(offers, size))[1] == pytest.approx(cost)
    for budget in range(min(everything)[0], max(everything)[0], 37):
        size, cost = total(offers, allocation.allocate(offers, budget))
        assert size <= budget
        assert best(budget) <= cost <= min(cost for size, cost in corners if size <= budget) + 1e-9


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("rule", ["uniform", "first-order", "kl"])
def test_a_budget_is_never_exceeded_and_no_further_rank_fits(rule, encoding):
    ladders = [Ladder.of(*shape, encoding, 0.1) for shape in [(96, 96), (32, 96), (200, 96), (96, 200)]]
    offer = {
        "uniform": lambda ladder, _: allocation.uniform_offer(ladder),
        "first-order": allocation.first_order_offer,
        "kl": kl_offer,
    }[rule]
    offers = [offer(ladder, spectrum(int(ladder.ranks[0]), i)) for i, ladder in enumerate(ladders)]
    ladders = [offer.ladder for offer in offers]
    least, most = (sum(int(ladder.sizes[end]) for ladder in ladders) for end in (-1, 0))
    for budget in torch.linspace(least, most, 23).long().tolist():
        rungs = allocation.allocate(offers, budget)
        spare = budget - total(offers, rungs)[0]
        assert spare >= 0
        for ladder, rung in zip(ladders, rungs, strict=True):
            assert rung == 0 or ladder.sizes[rung - 1] - ladder.sizes[rung] > spare


def test_a_step_that_overshoots_is_taken_only_where_that_is_cheaper():
    def offer(sizes, harm):
        sizes = torch.tensor(sizes)
        return allocation.hull_offer(Ladder(sizes, sizes, sizes), torch.tensor(harm, dtype=torch.float64))

    offers = [offer([1000, 500], [0, 5]), offer([100, 90, 80], [0, 0.2, 0.5])]
    assert allocation.allocate(offers, 1090) == [1, 0]
    assert allocation.allocate_coarse(offers, 1090) == [0, 1]
    assert allocation.allocate_coarse(offers, 1079) == [1, 0]


@pytest.mark.parametrize("seed", range(4))
def test_no_choice_of_channels_is_cheaper_for_the_bytes_that_the_chosen_one_takes(seed):
    def menu(number, counts):
        sizes = (
            torch.arange(counts, 0, -1)[:, None] * torch.tensor([9, 6, 4, 3]) * (1 + part)
            for part in range(2)
        )
        harm = (
            spectrum(4, seed + 7 * number + part).flip(0).cumsum(0).expand(counts, -1) for part in range(2)
        )
        return channels.Menu(spectrum(counts, seed + number).flip(0).cumsum(0), tuple(sizes), tuple(harm))

    def points(menu, place):
        pairs = (zip(s[place].tolist(), c[place].tolist()) for s, c in zip(menu.sizes, menu.costs))  # noqa: B905
        return [(a + b, float(menu.dropped[place]) + x + y) for (a, x), (b, y) in product(*pairs)]

    def best(places, budget):
        both = product(*map(points, menus, places))
        return min((x + y for (a, x), (b, y) in both if a + b <= budget), default=math.inf)

    menus, chosen = [menu(0, 4), menu(1, 3)], set()
    for budget in range(20, 200, 12):
        chosen.add(places := tuple(channels.choose_counts(menus, budget)))
        every = list(product(range(4), range(3)))
        assert best(places, budget) < math.inf
        # The multiplier's choice is optimal at some size within the budget.
        assert any(
            best(places, size) == min(best(other, size) for other in every) < math.inf
            for size in range(budget, 17, -1)
        )
    assert len(chosen) > 2
    assert channels.choose_counts(menus, 189) == [0, 0]  # there is room for everything


def test_counts_of_channels_are_few_and_suit_matmuls():
    assert channels.channel_counts(1536, 0.1) == [1536, *range(1472, 191, -64)]
    assert channels.channel_counts(25600, 0.1) == [25600, *range(24576, 3071, -1024)]
    assert channels.channel_counts(7, 0.1) == [7]


def test_a_ladder_keeps_to_its_floor_and_its_multiple():
    ladder = Ladder.of(4096, 1536, Encoding(2), floor=0.1, multiple=allocation.matmul_multiple(4096, 1536))
    assert ladder.ranks.tolist() == [1536, *range(1088, 127, -64)]
    assert allocation.matmul_multiple(64, 4096) == 1


def test_auto_rounds_ranks_where_the_width_allows_and_spends_what_that_frees(job, tmp_path):
    model = save_model(tmp_path / "wide", hidden_size=192, intermediate_size=256, num_hidden_layers=1)
    report = finish(job(model=model, keep=0.5, options={"drop_channels": False})).report
    ranks = [matrix.rank for matrix in report.matrices.values() if matrix.rank and min(matrix.shape) >= 192]
    assert ranks
    assert all(rank % 8 == 0 for rank in ranks)
    assert 0.98 < report.bytes.targets_after / report.bytes.targets_budget <= 1
