"""`auto`'s solve in float32 against float64, on a wide matrix whose inputs are hard on a factorisation.

The inputs are bfloat16, correlated, fewer than the width, and have a few channels 1000 times the others.
The correction is taken from sums of errors, as on a GPU, and of outputs, as on a CPU. The worse one counts.
"""

import torch

from rankfold.methods.least_squares import correct_by_output, fit_left
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.products import add_gram, outer_sum, packed_size
from rankfold.methods.team import ALONE


def add_options(parser):
    parser.add_argument("--width", type=int, default=25_600)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=4096)


def compare(width, rows, tokens):
    def noise(*shape, seeded=torch.Generator().manual_seed(0)):  # noqa: B008
        return torch.randn(shape, generator=seeded)

    common = noise(tokens, 16) * torch.logspace(0, -1, 16) @ noise(16, width)
    scales = torch.where(torch.arange(width) % (width // 8) == 3, 1000, noise(width).exp())
    x = ((common + 0.3 * noise(tokens, width) + 1) * scales).bfloat16().float()
    W, packed = noise(rows, width) / width**0.5, torch.zeros(packed_size(width))
    add_gram(packed, x)
    y = x @ W.T
    error = 0.1 * y.std() * noise(tokens, rows)
    cross, outputs = outer_sum(error, x) / tokens, outer_sum(y + error, x) / tokens
    basis = torch.linalg.eigh(y.double().T @ y.double()).eigenvectors.flip(1).T[: rows // 2]

    def fitted(target, metric):
        right = basis.to(target.dtype) @ target
        return fit_left(target, right, metric, ALONE)[0].double() @ right.double()

    gram, damping = Gram.packed(packed, width, tokens, torch.float32), Damping(0.01, per_channel=True)
    metric = Metric.of(gram, damping)
    targets = W + 0.5 * metric.solve(cross), correct_by_output(W, outputs, gram.diagonal(), metric, 0.5)
    singles, reached = [fitted(target, metric) for target in targets], metric.damping
    metric = Metric.of(Gram.packed(packed, width, tokens, torch.float64), damping)
    target = W + 0.5 * metric.solve(cross.double())
    double = fitted(target, metric)

    def norm(A):
        return float(metric.whiten(A).norm())

    return {
        "damping": reached,
        "fit": max(norm(single - double) for single in singles) / norm(double),
        "loss": (max(norm(single - target) for single in singles) / norm(double - target)) ** 2 - 1,
    }


def run(bench, options):
    sizes = {name: getattr(options, name) for name in ("width", "rows", "tokens")}
    if result := bench.call("solve", compare, **sizes):
        row = {"Distance between the fits": f"{result['fit']:.1e}", "Further loss": f"{result['loss']:.1e}"}
        bench.table(
            f"Relative, under the metric, at width {options.width}", [row | {"Damping": result["damping"]}]
        )
