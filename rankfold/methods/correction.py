"""The target that makes up for what earlier compression did to a matrix's inputs."""

import torch
from torch import Tensor

from rankfold.methods.whitening import Metric


def regress(cross: Tensor, metric: Metric) -> Tensor:
    """E[e x_sᵀ] (R_s + ridge)⁻¹: the linear map of the student's input x_s that best predicts e.

    With e = W x_teacher − W x_s and a ridge of μ, adding it to W gives FTC's equation 6.
    """
    cross = metric.whiten_gradient(cross)  # frees the argument
    return metric.unwhiten(cross)


def ridged(gram: Tensor, mu: float) -> Metric:
    """R_s + μI, with μ as an absolute amount."""
    damped, diagonal = gram.clone(), gram.diagonal()
    # Rounding leaves a float32 Gram matrix indefinite by a share of its diagonal, which can exceed μ.
    for exponent in range(-6, 1):
        damped.diagonal().copy_(diagonal + (10.0**exponent * diagonal).clamp_min(mu))
        L, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return Metric(L, mu)
    raise FloatingPointError("a Gram matrix cannot be factorised at any damping")
