"""Gradients at the logits whose second moment is the curvature of the KL (IO-SVD, appendix C)."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SIGNS_OF_BYTE = 1.0 - 2.0 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)


def signs(bits: Tensor, vocabulary: int) -> Tensor:
    """±1 for each bit of [tokens, ⌈vocabulary / 8⌉] random bytes."""
    return torch.embedding(_SIGNS_OF_BYTE.to(bits.device), bits.int()).flatten(1)[:, :vocabulary]


def probe(p: Tensor, epsilon: Tensor) -> Tensor:
    """v = Aε = s∘ε − p (s·ε) with s = √p. As AAᵀ = Diag(p) − ppᵀ = H, E[vvᵀ] = H when E[εεᵀ] = I."""
    v = p.sqrt().mul_(epsilon)
    return v.addcmul_(p, v.sum(-1, keepdim=True), value=-1)


def top_k_probes(logits: Tensor, k: int, bits: Tensor | None) -> Iterator[Tensor]:
    """Probes on each token's top-k support: one per row of `bits`, or without them the paper's k sweeps."""
    top, support = logits.topk(k)
    p = top.softmax(-1)
    if bits is None:
        epsilons = torch.eye(k, device=logits.device)
    else:
        # A sign belongs to a word, not to its place in the ranking, which rounding can swap.
        chosen = bits.gather(-1, (support // 8).expand(len(bits), -1, -1))
        epsilons = 1.0 - 2.0 * (chosen >> (support % 8) & 1)
    for epsilon in epsilons:
        yield torch.zeros_like(logits).scatter_(-1, support, probe(p, epsilon))


def full_probes(logits: Tensor, bits: Tensor) -> Iterator[Tensor]:
    """Probes over the whole vocabulary, one per row of `bits`."""
    p = logits.softmax(-1)
    for row in bits:
        yield probe(p, signs(row, logits.shape[-1]))


def label_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of the summed cross-entropy. Tokens beyond `labels` have no successor, and get zero."""
    gradient = logits.softmax(-1)
    gradient[len(labels) :] = 0
    gradient[torch.arange(len(labels), device=labels.device), labels] -= 1
    return gradient
