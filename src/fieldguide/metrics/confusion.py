"""Metrics of a confusion matrix, whose rows are labels and whose columns are predictions."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldguide.metrics.records import ClassMetrics


class LabeledPrediction(Protocol):
    """An image's true and predicted class names."""

    @property
    def label(self) -> str: ...
    @property
    def predicted(self) -> str: ...


def compute_confusion_matrix(
    predictions: Iterable[LabeledPrediction], classes: Sequence[str]
) -> NDArray[np.int64]:
    """Return the counts (classes, classes) of `predictions`, in the order of `classes`."""
    indices = {name: index for index, name in enumerate(classes)}
    counts = np.zeros((len(classes), len(classes)), dtype=np.int64)
    for prediction in predictions:
        counts[indices[prediction.label], indices[prediction.predicted]] += 1
    return counts


def compute_per_class_accuracy(confusion: ArrayLike) -> NDArray[np.float64]:
    """Map counts (classes, classes) to each class's accuracy, NaN for a class with no images."""
    counts = np.asarray(confusion)
    with np.errstate(invalid="ignore"):
        return np.asarray(counts.diagonal() / counts.sum(1), np.float64)


def compute_class_metrics(
    confusion: NDArray[np.int64], classes: Sequence[str]
) -> list[ClassMetrics]:
    """Return the metrics of each of `classes`, from the counts `confusion` (classes, classes)."""
    # Precision is the accuracy of the transposed matrix, and F1 that of the sum of the two.
    matrices = (confusion, confusion.T, confusion + confusion.T)
    values = np.transpose([compute_per_class_accuracy(matrix) for matrix in matrices]).tolist()
    return [
        ClassMetrics(name, support, *(x if support and not np.isnan(x) else None for x in row))
        for name, support, row in zip(classes, confusion.sum(1).tolist(), values, strict=True)
    ]


def compute_macro_metrics(per_class: Sequence[ClassMetrics]) -> dict[str, float]:
    """Return `balanced_accuracy` and `macro_f1`: means over the classes that have images."""
    values = np.array([(row.accuracy, row.f1) for row in per_class if row.support])
    accuracy, f1 = values.mean(0)
    return {"balanced_accuracy": float(accuracy), "macro_f1": float(f1)}
