"""The target that makes up for what earlier compression did to a matrix's inputs."""

import torch
from torch import Tensor

from rankfold.methods.whitening import Metric


def regress(cross: Tensor, metric: Metric) -> Tensor:
    """E[e x_sᵀ] (R_s + ridge)⁻¹: the linear map of the student's input x_s that best predicts e.

    With e = W x_teacher − W x_s and a ridge of μ, adding it to W gives FTC's equation 6.
    """
    return metric.unwhiten(metric.whiten_gradient(cross))


def ridged(gram: Tensor, mu: float) -> Metric:
    """R_s + μI, with μ as an absolute amount."""
    damped = gram.clone()
    # Rounding leaves a float32 Gram matrix indefinite by about this much, which can exceed μ.
    damped.diagonal().add_((1e-6 * gram.diagonal()).clamp_min(mu))
    return Metric(torch.linalg.cholesky(damped), mu)
