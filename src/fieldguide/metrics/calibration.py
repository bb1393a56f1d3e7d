"""Temperature scaling, and the expected calibration error."""

import math

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_calibration_error

CALIBRATION_BINS = 10
_LOG_LIMIT = math.log(100)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature with the highest posterior density, or 1 without images.

    With few images that are all correct, the maximum-likelihood temperature is 0. So the inverse
    temperature has a prior centered on 1, and the targets are smoothed as in Platt scaling.

    Args:
        logits: Validation logits, of shape (images, classes).
        labels: Class indices, of shape (images,).
    """
    from scipy.optimize import minimize_scalar

    if not len(labels):
        return 1.0
    logits = logits.double()
    label_logits = logits.gather(1, labels[:, None])
    smoothing = 1 / (len(labels) + 2)
    best_other = logits.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    target_logits = float((label_logits * (1 - smoothing) + best_other * smoothing).sum())

    def compute_loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        normalizer = float((logits * scale).logsumexp(1).sum())
        return normalizer - scale * target_logits + log_scale**2

    best = minimize_scalar(compute_loss, bounds=(-_LOG_LIMIT, _LOG_LIMIT), method="bounded")
    return math.exp(-float(best.x))


def compute_calibration_error(logits: Tensor, labels: Tensor) -> float | None:
    """Return the expected calibration error over equal-width bins, or None without images.

    Args:
        logits: Of shape (images, classes).
        labels: Class indices, of shape (images,).
    """
    if not len(labels):
        return None
    # torchmetrics gives a confidence of exactly 1 a bin of its own.
    probabilities = logits.float().softmax(1).clamp(max=1 - 1e-7)
    error = multiclass_calibration_error(probabilities, labels, logits.shape[1], CALIBRATION_BINS)
    return float(error)
