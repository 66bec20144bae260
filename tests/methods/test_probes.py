"""Gradients at the logits: their second moment is the curvature of the KL."""

import torch
from support.whole_model import distance, random_matrix

from rankfold.methods import probes

EVERY_SIGN = torch.arange(256, dtype=torch.uint8)[:, None, None].expand(256, 5, 1)
LOGITS = random_matrix(5, 8).float()


def second_moment(vectors):
    stacked = torch.stack(list(vectors))
    return torch.einsum("kti,ktj->tij", stacked, stacked)


def hessian(p):
    return torch.diag_embed(p) - p[:, :, None] * p[:, None]


def test_the_sweeps_add_up_to_the_hessian_on_the_top_k_support():
    p = LOGITS.masked_fill(LOGITS.topk(3).values[:, -1:] > LOGITS, -torch.inf).softmax(-1)
    assert distance(second_moment(probes.top_k_probes(LOGITS, 3, None)), hessian(p)) < 1e-5


def test_one_probe_has_the_expectation_of_the_sweeps():
    expectation = second_moment(probes.top_k_probes(LOGITS, 3, EVERY_SIGN)) / 256
    assert distance(expectation, second_moment(probes.top_k_probes(LOGITS, 3, None))) < 1e-5


def test_a_probe_over_the_vocabulary_has_the_expectation_of_the_hessian():
    logits = LOGITS[:, :7]  # not a whole byte of signs
    expectation = second_moment(probes.full_probes(logits, EVERY_SIGN)) / 256
    assert distance(expectation, hessian(logits.softmax(-1))) < 1e-5


def test_the_label_gradient_is_that_of_cross_entropy():
    logits, labels = LOGITS.clone().requires_grad_(), torch.tensor([3, 0, 7, 7])
    torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum").backward()
    assert distance(probes.label_gradient(LOGITS, labels), logits.grad) < 1e-6
