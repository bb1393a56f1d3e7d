"""The classes that a figure of a confusion matrix shows."""

import numpy as np
from numpy.typing import NDArray

MAX_CLASS_COUNT = 120
"""A figure with more class names is illegible."""
_EXCERPT_CLASS_COUNT = 60


def select_classes(confusion: NDArray[np.int64]) -> list[int]:
    """Return the indices of the classes to show of `confusion` (classes, classes), sorted.

    Above `MAX_CLASS_COUNT`, they are both classes of each of the most frequent errors.
    """
    if len(confusion) <= MAX_CLASS_COUNT:
        return list(range(len(confusion)))
    errors = confusion - np.diag(confusion.diagonal())
    pairs = np.argwhere(errors)[np.argsort(-errors[errors > 0], kind="stable")]
    ranked = dict.fromkeys([*pairs.ravel().tolist(), *range(len(confusion))])
    return sorted(list(ranked)[:_EXCERPT_CLASS_COUNT])
