"""Variance of a mean over images that come in sample groups. docs/tables.md states the method."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

UPPER_TAIL = 0.975
NORMAL_QUANTILE = float(ndtri(UPPER_TAIL))
_MIN_RELIABLE_GROUP_COUNT = 10
_MIN_JACKKNIFE_DEGREES_OF_FREEDOM = 3


class Variance(NamedTuple):
    """An estimated variance."""

    value: float
    degrees_of_freedom: float


class GroupTotals(NamedTuple):
    """The image count and the sum of a per-image value in each group. Shapes: (groups,)."""

    sizes: NDArray[np.intp]
    sums: NDArray[np.float64]

    @classmethod
    def from_images(cls, values: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Sum `values` (images,) by the ids in `groups` (images,). None: one image per group."""
        weights = np.asarray(values, np.float64)
        if groups is None:
            return cls(np.ones(len(weights), np.intp), weights)
        _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        return cls(sizes, np.bincount(indices, weights).astype(np.float64))


def estimate_cluster_variance(
    totals: GroupTotals, leverage_power: int = 1, correlation: float = 0.0
) -> Variance:
    """Return the cluster-robust variance of the mean, with Bell-McCaffrey degrees of freedom.

    Args:
        totals: At least two groups.
        leverage_power: 1 for the CR2 estimator, which is the usual variance of a mean when each
            group has one image. 2 for CR3, the jackknife, which a dominant group does not bias.
        correlation: The intra-group correlation that the degrees of freedom assume.
    """
    image_count = totals.sizes.sum()
    weights = totals.sizes / image_count
    residuals = (totals.sums - weights * totals.sums.sum()) / image_count
    scales = (1 - weights) ** -leverage_power
    # Satterthwaite's tr(M)² / tr(M²), where M is the covariance of the scaled residuals:
    # diag(variances) + u vᵀ + v uᵀ, which needs no (groups, groups) array.
    variances = weights * (1 + correlation * (totals.sizes - 1))
    u, v = np.sqrt(scales) * [weights, weights * variances.sum() / 2 - variances]
    diagonal = scales * variances + 2 * u * v
    off_diagonal = 2 * ((u @ u) * (v @ v) + (u @ v) ** 2) - 4 * (u * v) @ (u * v)
    degrees_of_freedom = diagonal.sum() ** 2 / (diagonal @ diagonal + off_diagonal)
    return Variance(float(scales @ residuals**2), max(1.0, float(degrees_of_freedom)))


def estimate_correlation(totals: GroupTotals) -> float:
    """Return the intra-group correlation of correctness, weighting all groups equally."""
    accuracies, noise = totals.sums / totals.sizes, (1 / totals.sizes).mean()
    ratio = accuracies.var(ddof=1) / (accuracies.mean() * (1 - accuracies.mean()))
    return float(np.clip((ratio - noise) / (1 - noise), 0, 1))


def estimate_effective_size(totals: GroupTotals) -> float:
    """Return the number of independent images that would give an accuracy the same 95% interval.

    Args:
        totals: The number of images and of correct predictions in each group.

    Returns:
        At most the image count, and at least the size at an intra-group correlation of 1.
    """
    sizes, correct = totals
    image_count = int(sizes.sum())
    max_design_effect = float(sizes @ sizes) / image_count
    # Only groups that contain the rarer outcome carry information about its correlation.
    informative_count = min(np.minimum(count, 1).sum() for count in (correct, sizes - correct))
    if len(sizes) == 1 or max_design_effect == 1 or informative_count <= 0:
        return image_count / max_design_effect

    # The model misses an accuracy that depends on group size. The jackknife misses a large group
    # that agrees with the rest by chance, and as the model covers that, its quantile is bounded.
    modeled = 1 + estimate_correlation(totals) * (max_design_effect - 1)
    modeled *= _compute_inflation(len(sizes) - 1)
    accuracy = correct.sum() / image_count
    variance, degrees = estimate_cluster_variance(totals, leverage_power=2, correlation=1)
    jackknife = variance * image_count / (accuracy * (1 - accuracy))
    jackknife *= _compute_inflation(max(degrees, _MIN_JACKKNIFE_DEGREES_OF_FREEDOM))
    design_effect = max(modeled, jackknife)

    # The fraction of the way to the worst case by which the estimate is moved.
    shrinkage = max(
        (1 + informative_count / 2) ** -2,
        # A sample of skewed sizes usually lacks the largest groups, and their variance.
        (_compute_imbalance(sizes) - 1) / informative_count,
        # The other groups say little about one that is far larger than they are.
        (sizes.max() / image_count) ** 2,
        1 - len(sizes) / _MIN_RELIABLE_GROUP_COUNT,
    )
    design_effect += shrinkage * max(0.0, max_design_effect - design_effect)
    return image_count / float(min(design_effect, max_design_effect))


def compute_skewness_shift(totals: GroupTotals, effective_size: float, skew: float) -> float:
    """Return the Cornish-Fisher shift of a 95% limit that is due to the groups.

    One large misclassified group moves an accuracy further than a normal distribution allows.

    Args:
        totals: The sample groups.
        effective_size: From `estimate_effective_size`. The shift is 0 if this is the image count.
        skew: `1 - 2 * limit` for the lower limit, and `2 * limit - 1` for the upper one.
    """
    imbalance = _compute_imbalance(totals.sizes)
    excess = math.sqrt(max(0.0, effective_size**-2 - float(totals.sizes.sum()) ** -2))
    # Uneven or few groups can move the estimate in either direction. The shift never narrows.
    min_factor = max(imbalance - 1, 1 - len(totals.sizes) / _MIN_RELIABLE_GROUP_COUNT, 0)
    return (NORMAL_QUANTILE**2 - 1) / 6 * excess * max(imbalance * skew, min_factor)


def compute_sign_flip_p_value(sums: NDArray[np.int64]) -> float:
    """Return the exact two-sided p-value for `sums` (groups,) being symmetric about 0."""
    magnitudes = np.abs(sums[sums != 0])
    if not len(magnitudes):
        return 1.0
    divisor = math.gcd(*magnitudes.tolist())
    smaller_total = min(sums[sums > 0].sum(), -sums[sums < 0].sum()) // divisor
    # The distribution of the positive total under random signs, up to `smaller_total`.
    probabilities = np.zeros(smaller_total + 1)
    probabilities[0] = 1
    for magnitude in (magnitudes // divisor).tolist():
        probabilities[magnitude:] += probabilities[:-magnitude]
        probabilities *= 0.5
    return min(1.0, 2 * float(probabilities.sum()))


def _compute_imbalance(sizes: NDArray[np.intp]) -> float:
    """Return 1 for groups of equal size, and more for uneven ones."""
    weights = sizes / sizes.sum()
    return float((weights**3).sum() / (weights @ weights) ** 2)


def _compute_inflation(degrees_of_freedom: float) -> float:
    """Return Korn and Graubard's factor for the uncertainty of an estimated variance."""
    return float(stdtrit(degrees_of_freedom, UPPER_TAIL) / NORMAL_QUANTILE) ** 2
