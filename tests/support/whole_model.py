"""The papers' formulas at full width on a whole model: the references for what the pipeline streams."""

from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from transformers.pytorch_utils import Conv1D

import rankfold
from rankfold.coordinator import pipeline
from rankfold.coordinator.context import Context
from rankfold.methods.probes import signs
from rankfold.reporting.report import Report
from rankfold.workers.stages.sweep import _random_bits
from rankfold.workers.statistics import Statistics


@dataclass
class Finished:
    report: Report
    context: Context

    @property
    def tokens(self):
        return self.context.windows.calibration.tokens.long()

    def members(self):
        """The full name, layer index, group and projection of every target."""
        plan = self.context.plan
        for index, groups in enumerate(plan.targets):
            for group in groups:
                for member in group.members:
                    yield plan.checkpoint.prefix(index) + member.name, index, group, member

    def statistics(self, index, group):
        worker = SimpleNamespace(store=self.context.store, device="cpu")
        return Statistics(worker, self.context.keys.statistics(index, group), self.context.plan.recipe)

    def spectrum(self, index):
        return self.context.store.read(self.context.keys.spectrum(index)).tensors

    def models(self):
        return rankfold.load(self.context.plan.job.model), rankfold.load(self.report.output)


def finish(job):
    """Runs a job, and keeps the way to its tokens and its stored artifacts."""
    with mock.patch.object(pipeline, "export", wraps=pipeline.export) as export:
        (report,) = rankfold.run(job)
    return Finished(report, export.call_args.args[0])


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@torch.no_grad()
def matrix_of(model, name):
    """What a projection in any form multiplies by, as m × n."""
    module = model.get_submodule(name)
    width = module.nx if isinstance(module, Conv1D) else module.in_features
    identity = torch.eye(width, dtype=model.dtype)
    return (module(identity).double() - module(torch.zeros_like(identity)).double()).T


class Trace:
    """One forward pass, with the inputs and outputs of the named modules."""

    def __init__(self, model, tokens, names):
        self.tokens, self._inputs, self._outputs = tokens, {}, {}

        def note(name):
            def hook(module, args, output):
                self._inputs[name], self._outputs[name] = args[0], output

            return model.get_submodule(name).register_forward_hook(hook)

        hooks = [note(name) for name in names]
        self.logits = model(tokens, use_cache=False).logits
        for hook in hooks:
            hook.remove()

    def x(self, name):
        return self._inputs[name].detach().flatten(0, -2).double()

    def y(self, name):
        return self._outputs[name].detach().flatten(0, -2).double()

    def gradients(self, scalar):
        found = torch.autograd.grad(scalar, list(self._outputs.values()), retain_graph=True)
        return {name: g.flatten(0, -2).double() for name, g in zip(self._outputs, found, strict=True)}

    def loss(self):
        logits, labels = self.logits[:, :-1].flatten(0, 1), self.tokens[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    def sweeps(self, k):
        """The gradients of IO-SVD's equation 47, one set for each column of A."""
        top = self.logits.topk(k).values
        s = top.detach().softmax(-1).sqrt()
        A = s[..., None] * (torch.eye(k) - s[..., None] * s[..., None, :])
        return [self.gradients((A[..., j] * top).sum()) for j in range(k)]

    def probe(self, seed=0):
        """The gradients of one probe over the whole vocabulary, with the signs that a job draws."""
        count, length, words = self.logits.shape
        bits = [_random_bits(seed, sequence, (1, length, words // 8))[0] for sequence in range(count)]
        epsilon = torch.stack([signs(row, words) for row in bits])
        p = self.logits.detach().softmax(-1)
        v = p.sqrt() * epsilon - p * (p.sqrt() * epsilon).sum(-1, keepdim=True)
        return self.gradients((v * self.logits).sum())


def moment(a, b=None, weights=None):
    weights = torch.ones(len(a), dtype=a.dtype) if weights is None else weights
    return (a.T * weights) @ (a if b is None else b) / weights.sum()


def damped(gram, strength):
    return gram + strength * gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype)


def damped_by_channel(gram, strength):
    return gram + torch.diag(strength * gram.diagonal().clamp_min(gram.diagonal().median()))


def power(gram, exponent):
    values, vectors = torch.linalg.eigh(gram)
    return vectors * values**exponent @ vectors.T


class PaperSvd:
    """IO-SVD's equations 5 to 10. Without C it is SVD-LLM."""

    def __init__(self, W, R, C=None):
        C = torch.eye(len(W), dtype=W.dtype) if C is None else C
        self.U, self.sigma, self.Vt = torch.linalg.svd(power(C, 0.5) @ W @ power(R, 0.5), full_matrices=False)
        self._W, self._left, self._right = W, power(C, -0.5), power(R, -0.5)

    def truncated(self, rank):
        if rank is None:
            return self._W
        return self._left @ (self.U[:, :rank] * self.sigma[:rank]) @ self.Vt[:rank] @ self._right

    def projection(self, rank):
        """From W's outputs to the first components."""
        return self.U[:, :rank].T @ self._left.inverse()

    def right(self, rank):
        return self.Vt[:rank] @ self._right

    def scores(self, G):
        return ((self.U.T @ self._left @ G @ self._right @ self.Vt.T).diagonal() * self.sigma).abs()


def random_matrix(rows, columns, seed=0):
    return torch.randn(rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, width, seed=0):
    """Activations whose spectrum falls over two orders of magnitude, in no particular basis."""
    strengths = torch.logspace(0, -2, width, dtype=torch.float64)
    return random_matrix(tokens, width, seed) * strengths @ random_matrix(width, width, seed + 100)
