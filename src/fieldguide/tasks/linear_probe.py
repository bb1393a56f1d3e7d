"""A linear head fitted to features directly, as the start of its training."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, one_hot, pad

from fieldguide.models.backbone import Head

_RIDGE = 5.0
_MIN_SHRINKAGE, _STRONG_SHRINKAGE = 0.1, 0.6
_ITERATIONS = 50
_FOLDS = 4
_PRIOR_BLEND_WEIGHT = 2.0
"""The weight of each of the three solutions, toward which the fit is regularized."""


class SolvedHead(NamedTuple):
    state: dict[str, Tensor]
    held_out: Tensor | None
    """For each image, the logits of a head that was fitted without it."""


def solve_head(
    head: Head, views: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None = None
) -> SolvedHead:
    """A blend of shrinkage LDA and logistic regression, for `views` (views, images, features).

    LDA is better with a few images in each class, and logistic regression with many. The blend is
    fitted on training images held out in turn, so validation stays independent. Images with equal
    `groups` are held out together.
    """
    weights = views.new_ones(head.linear.out_features) if weights is None else weights
    std = views.std((0, 1))
    # A feature that hardly varies in training must not be amplified for new images.
    std = std.clamp(min=float(std.mean()) / 2 + 1e-8)
    mean = views.mean((0, 1))
    standardized = pad((views - mean) / std, (1, 0), value=1)  # the first column carries the bias

    blend_weights, held_out = views.new_full((3,), _PRIOR_BLEND_WEIGHT), None
    folds = _assign_folds(labels, groups)
    if folds is not None:
        logits = views.new_empty(len(labels), len(weights), len(blend_weights))
        for is_held_out in (folds == fold for fold in range(_FOLDS)):
            solutions = _compute_solutions(
                standardized[:, ~is_held_out], labels[~is_held_out], weights, head.final_width
            )
            logits[is_held_out] = torch.tensordot(standardized[0, is_held_out], solutions, 1)
        blend_weights = _fit_blend_weights(logits, labels, weights)
        held_out = logits @ blend_weights
    solution = _compute_solutions(standardized, labels, weights, head.final_width) @ blend_weights
    # On vectors of unit length, the usual learning rates refine this fit without diverging.
    length = math.sqrt(len(mean))
    state = {
        "mean": mean,
        "scale": 1 / (std * length),
        "linear.weight": solution[1:].T * length,
        "linear.bias": solution[0],
    }
    return SolvedHead(state, held_out)


def _assign_folds(labels: Tensor, groups: Tensor | None) -> Tensor | None:
    """Assign groups to folds round-robin in order of class. Return None if they are too few."""
    indices = torch.arange(len(labels), device=labels.device)
    distinct, group_indices = (indices if groups is None else groups).unique(return_inverse=True)
    if len(distinct) < 2 * _FOLDS:
        return None
    group_labels = torch.zeros_like(distinct).scatter_reduce(0, group_indices, labels, "amax")
    return (group_labels.argsort(stable=True).argsort() % _FOLDS)[group_indices]


def _compute_solutions(views: Tensor, labels: Tensor, weights: Tensor, final_width: int) -> Tensor:
    """Shape (1 + features, classes, 3). Each is scaled to a mean margin of 1.

    Only the first uses a backbone's earlier blocks, which help with shapes and hurt with scenes.
    """
    features, labels = views.flatten(0, 1), labels.repeat(len(views))
    discriminant = _prepare_lda(features[:, 1:], labels, weights)
    solutions = features.new_zeros(3, features.shape[1], len(weights))
    solutions[0] = discriminant(features.shape[1] - 1, _MIN_SHRINKAGE)
    solutions[1, : 1 + final_width] = discriminant(final_width, _STRONG_SHRINKAGE)
    solutions[2, : 1 + final_width] = _solve_logistic_regression(
        features[:, : 1 + final_width], labels, weights
    )
    for solution in solutions:
        solution /= -(features @ solution).topk(2).values.diff().mean().clamp(max=-1e-6)
    return solutions.permute(1, 2, 0)


def _prepare_lda(
    features: Tensor, labels: Tensor, weights: Tensor
) -> Callable[[int, float], Tensor]:
    """Return a solver of LDA on the first `width` features, with at least Ledoit-Wolf shrinkage."""
    sizes = torch.bincount(labels, minlength=len(weights))
    means = features.new_zeros(len(weights), features.shape[1]).index_add_(0, labels, features)
    means /= sizes.clamp(min=1)[:, None]
    residuals = features - means[labels]
    std = residuals.std(0).clamp(min=0.3)
    residuals /= std
    means /= std
    covariance = residuals.T @ residuals / len(labels)
    identity = torch.eye(len(std), device=features.device)
    noise = (residuals.square().sum(1).square().mean() - covariance.square().sum()) / len(labels)
    shrinkage = noise / (covariance - identity).square().sum()

    def solve_lda(width: int, min_shrinkage: float) -> Tensor:
        shrunk = covariance.lerp(identity, shrinkage.clamp(min_shrinkage, 1))[:width, :width]
        centers = means[:, :width].T
        directions = torch.cholesky_solve(centers, torch.linalg.cholesky(shrunk))
        offsets = (sizes * weights).clamp(min=1e-6).log() - (centers * directions).sum(0) / 2
        return torch.cat([offsets[None], directions / std[:width, None]])

    return solve_lda


def _solve_logistic_regression(with_bias: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    with_bias = with_bias.contiguous()

    def compute_loss(solution: Tensor) -> Tensor:
        # With few classes, a row for each is five times as fast as a column for each.
        fit = cross_entropy(linear(with_bias, solution), labels, weights, reduction="sum")
        return (fit + _RIDGE / 2 * solution[:, 1:].square().sum()) / len(labels)

    return _minimize_loss(compute_loss, with_bias.new_zeros(len(weights), with_bias.shape[1])).T


def _fit_blend_weights(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Minimize the Brier score, which is less sensitive to label errors than the log loss."""
    is_target = one_hot(labels, len(weights)).bool()

    def compute_loss(log_factors: Tensor) -> Tensor:
        probabilities = (logits @ (_PRIOR_BLEND_WEIGHT * log_factors.exp())).softmax(1)
        brier = probabilities.square().sum(1) - 2 * probabilities[is_target] + 1
        return brier @ weights[labels] + log_factors.square().sum() / 4

    return (
        _PRIOR_BLEND_WEIGHT * _minimize_loss(compute_loss, logits.new_zeros(logits.shape[2])).exp()
    )


def _minimize_loss(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    point = start.requires_grad_()
    solver = torch.optim.LBFGS(
        [point], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate_loss() -> Tensor:
        solver.zero_grad()
        value = loss(point)
        value.backward()
        return value

    solver.step(evaluate_loss)
    return point.detach()
