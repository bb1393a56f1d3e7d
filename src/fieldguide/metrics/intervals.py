"""Intervals and paired tests. docs/tables.md states the methods."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, stdtr, stdtrit

from fieldguide.metrics.cluster_variance import (
    NORMAL_QUANTILE,
    UPPER_TAIL,
    GroupTotals,
    Variance,
    compute_sign_flip_p_value,
    compute_skewness_shift,
    estimate_cluster_variance,
    estimate_effective_size,
)

# Bounds the sign-flip test's cost. Rounding is symmetric, so the test stays exact.
_MAX_DIFFERENCE_SCALE = 120
_SKEWNESS_ITERATION_COUNT = 3


class FoldMetrics(NamedTuple):
    """One set of `n` images, and each seed's value of a metric on it."""

    n: int
    values: Sequence[float]


def compute_pooled_mean(folds: Sequence[FoldMetrics]) -> float:
    """Return the mean over `folds`, in which each image counts once whatever its seed count."""
    total = sum(n * sum(values) / len(values) for n, values in folds)
    return round(total / sum(fold.n for fold in folds), 14)  # so that equal values tie


def compute_accuracy_interval(
    correct: ArrayLike, groups: ArrayLike | None = None
) -> tuple[float, float]:
    """Return the 95% interval of one model's accuracy, with the sample group as the unit.

    Args:
        correct: Whether each prediction is correct, of shape (images,).
        groups: The group id of each image, of shape (images,). None for independent images.
    """
    totals = GroupTotals.from_images(correct, groups)
    if not (n := int(totals.sizes.sum())):
        return 0.0, 1.0
    return compute_pooled_interval([FoldMetrics(n, [totals.sums.sum() / n])], totals)


def compute_pooled_interval(
    folds: Sequence[FoldMetrics], totals: GroupTotals | None = None
) -> tuple[float, float]:
    """Return Wilson's 95% interval on the effective sample size, widened for seed variance.

    Args:
        folds: The accuracy of each seed on each fold.
        totals: The correct predictions in each sample group of the pooled folds, as a mean over
            seeds. None for independent images.
    """
    n = sum(fold.n for fold in folds)
    accuracy = compute_pooled_mean(folds)
    effective_size = n if totals is None else estimate_effective_size(totals)
    weight = NORMAL_QUANTILE**2 / effective_size
    if seeds := [_estimate_seed_variance(fold, n) for fold in folds if len(set(fold.values)) > 1]:
        image_variance = accuracy * (1 - accuracy)
        total = _add_variances([Variance(image_variance / effective_size, math.inf), *seeds])
        quantile = float(stdtrit(total.degrees_of_freedom, UPPER_TAIL))
        weight = quantile**2 * total.value / image_variance
    low, high = _compute_wilson_limits(accuracy, weight)
    if totals is None or effective_size == n:
        return low, high
    for _ in range(_SKEWNESS_ITERATION_COUNT):  # a limit's shift depends on that limit
        down = compute_skewness_shift(totals, effective_size, 1 - 2 * low)
        up = compute_skewness_shift(totals, effective_size, 2 * high - 1)
        low = _compute_wilson_limits(max(0.0, accuracy - down), weight)[0]
        high = _compute_wilson_limits(accuracy + up, weight)[1]
    return low, high


def compute_paired_p_value(
    first: Sequence[NDArray[np.bool_]],
    second: Sequence[NDArray[np.bool_]],
    order: NDArray[np.intp] | None = None,
    groups: NDArray[np.intp] | None = None,
) -> float:
    """Return the two-sided p-value for equal accuracy on the same images.

    Args:
        first: For each fold, whether each prediction is correct, of shape (seeds, images).
        second: The same for the other model.
        order: The indices that put the images of `second` in the order of `first`.
        groups: The group id of each image of `first`. None for independent images.
    """
    means = [np.concatenate([fold.mean(0) for fold in folds]) for folds in (first, second)]
    order = np.arange(len(means[0])) if order is None else order
    groups = np.arange(len(order)) if groups is None else groups
    differences = means[0] - means[1][order]
    totals = GroupTotals.from_images(differences, groups)
    if len(totals.sizes) < 2:
        return 1.0
    p = _compute_mcnemar_p_value(differences)
    if len(totals.sizes) < len(differences):
        scale = min(math.lcm(*map(len, (*first, *second))), _MAX_DIFFERENCE_SCALE)
        p = max(p, compute_sign_flip_p_value(np.rint(totals.sums * scale).astype(np.int64)))
    seeds = list(_estimate_seed_effects(first, groups))
    seeds += _estimate_seed_effects(second, groups[np.argsort(order)])
    if not seeds:
        return p
    total = _add_variances([estimate_cluster_variance(totals), *seeds])
    t = abs(differences.mean()) / math.sqrt(total.value)
    return max(p, 2 * float(stdtr(total.degrees_of_freedom, -t)))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` with Holm's correction for multiple comparisons, in the same order."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return [min(1.0, float(p)) for p in np.maximum.accumulate(scaled)[np.argsort(order)]]


def _compute_wilson_limits(fraction: float, weight: float) -> tuple[float, float]:
    """`weight` is the squared quantile over the number of images."""
    fraction = min(fraction, 1.0)
    center = fraction + weight / 2
    radius = math.sqrt(weight * fraction * (1 - fraction) + weight**2 / 4)
    low, high = (center - radius) / (1 + weight), (center + radius) / (1 + weight)
    return max(0.0, min(low, fraction)), min(1.0, max(high, fraction))


def _compute_mcnemar_p_value(differences: NDArray[np.float64]) -> float:
    """McNemar's exact test, with fractional wins counted in units that keep their variance."""
    sizes = np.abs(differences)
    if not sizes.any():
        return 1.0
    unit = (sizes**2).sum() / sizes.sum()
    fewer, more = sorted(sizes[mask].sum() / unit for mask in (differences > 0, differences < 0))
    return min(1.0, 2 * float(betainc(more, fewer + 1, 0.5)))


def _estimate_seed_variance(fold: FoldMetrics, image_count: int) -> Variance:
    """Return what the seeds of `fold` add to the variance of a mean over `image_count` images."""
    variance = float(np.var(fold.values, ddof=1)) / len(fold.values)
    return Variance((fold.n / image_count) ** 2 * variance, len(fold.values) - 1)


def _estimate_seed_effects(
    folds: Sequence[NDArray[np.bool_]], groups: NDArray[np.intp]
) -> Iterator[Variance]:
    """Yield each fold's seed variance, less the noise that paired differences already contain."""
    boundaries = np.cumsum([fold.shape[1] for fold in folds])[:-1]
    for correct, fold_groups in zip(folds, np.split(groups, boundaries), strict=True):
        seed_count, n = correct.shape
        if seed_count < 2 or n < 2:
            continue
        values = correct.mean(1)
        residuals = correct - correct.mean(0) - values[:, None] + values.mean()
        _, indices, sizes = np.unique(fold_groups, return_inverse=True, return_counts=True)
        if len(sizes) < n:
            # The CR2 correction, relative to that of single images. One group's residual is 0.
            scales = np.sqrt((n - 1) / np.maximum(n - sizes, 1))
            residuals = scales * np.array([np.bincount(indices, row) for row in residuals])
        noise = float((residuals**2).sum()) / ((seed_count - 1) * (n - 1))
        total = _estimate_seed_variance(FoldMetrics(n, values.tolist()), len(groups))
        effect = total.value - n * noise / seed_count / len(groups) ** 2
        if effect > 0:
            yield Variance(effect, total.degrees_of_freedom * (effect / total.value) ** 2)


def _add_variances(parts: Sequence[Variance]) -> Variance:
    """Return the sum of `parts`, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    return Variance(total, total**2 / sum(value**2 / degrees for value, degrees in parts))
