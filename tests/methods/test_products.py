"""The fast products equal the plain ones."""

from functools import partial

import pytest
import torch
from support.whole_model import distance, random_matrix
from torch.nn.functional import scaled_dot_product_attention

from rankfold.methods import products
from rankfold.workers.fast_linear import FastLinear


@pytest.fixture(autouse=True, params=[False, True], ids=["BLAS", "oneDNN"])
def library(request, monkeypatch):
    monkeypatch.setattr(products, "_ONEDNN", request.param and torch.backends.mkldnn.is_available())


@pytest.mark.parametrize("rows", [7, 300])
@pytest.mark.parametrize("transposed", [False, True])
def test_dividing_by_a_triangle_undoes_the_product(rows, transposed):
    L, A = (random_matrix(70, 70).tril() / 70 + torch.eye(70)).float(), random_matrix(rows, 70, 1).float()
    assert distance(products.divide_by_lower(A @ (L.T if transposed else L), L, transposed), A) < 1e-5


@pytest.mark.parametrize("width", [5, 256, 600])
def test_a_packed_gram_summed_in_slices_is_the_gram(monkeypatch, width):
    monkeypatch.setattr(products, "SLICE_TOKENS", 32)
    x, packed = random_matrix(90, width), torch.zeros(products.packed_size(width))
    for part in x.float().split(70):
        products.add_gram(packed, part)
    assert distance(products.unpack_gram(packed, width), x.T @ x) < 1e-6


@pytest.mark.parametrize("width", [5, 600])
def test_half_of_a_symmetric_product_gives_all_of_it(width):
    a, scales = random_matrix(20, width), random_matrix(20, 1, 1)
    assert distance(products.symmetric_product(a * scales, a), (a * scales).T @ a) < 1e-14


@pytest.mark.parametrize(
    "layout", [lambda a: a[:80, :96].clone(), lambda a: a[:80, :96], lambda a: a[:96, :80].T]
)
def test_linear_takes_any_memory_layout(layout):
    x, weight = layout(random_matrix(100, 100).float()), layout(random_matrix(100, 100, 1).float())
    assert distance(products.linear(x, weight), x.double() @ weight.double().T) < 1e-6


@pytest.mark.parametrize(
    "project",
    [
        lambda x, W, b: torch.nn.functional.linear(x.view(2, 40, 96), W, b).flatten(0, 1),
        lambda x, W, b: torch.addmm(b, x, W.T),
    ],
)
def test_fast_projections_have_the_plain_gradients(project):
    x, W = (random_matrix(rows, 96, rows).float().requires_grad_() for rows in (80, 72))
    bias, g = torch.linspace(-1, 1, 72), random_matrix(80, 72).float()
    plain = project(x, W, bias)
    with FastLinear():
        fast = project(x, W, bias)
    results = ([y.detach(), *torch.autograd.grad(y, [x, W], g)] for y in (fast, plain))
    assert all(distance(*pair) < 1e-5 for pair in zip(*results, strict=True))


@pytest.mark.parametrize(("length", "keys"), [(256, 256), (300, 300), (300, 310)])
def test_attention_in_strips_is_causal_attention(length, keys):
    q, k, v = (
        random_matrix(heads * count, 8, seed).view(1, heads, count, 8).requires_grad_()
        for seed, (heads, count) in enumerate([(4, length), (2, keys), (2, keys)])
    )
    attend = partial(scaled_dot_product_attention, q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    plain = attend()
    with FastLinear():
        fast = attend()
    assert fast.grad_fn.name() != plain.grad_fn.name()
    results = ([y.detach(), *torch.autograd.grad(y, [q, k, v], q)] for y in (fast, plain))
    assert all(distance(*pair) < 1e-12 for pair in zip(*results, strict=True))
