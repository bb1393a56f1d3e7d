"""The metrics of one split's predictions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.functional import classification

from fieldguide.metrics.calibration import compute_calibration_error
from fieldguide.metrics.confusion import compute_class_metrics, compute_macro_metrics
from fieldguide.metrics.intervals import compute_accuracy_interval
from fieldguide.metrics.records import ClassMetrics, SplitMetrics

_TOP_K = 5
_SEARCH_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True)
class ClassificationReport:
    """The result of `compute_classification_report`."""

    overall: SplitMetrics
    per_class: list[ClassMetrics]
    confusion: Tensor
    """Rows are labels, columns are predictions."""


def compute_classification_report(
    logits: Tensor, labels: Tensor, classes: tuple[str, ...], groups: ArrayLike | None = None
) -> ClassificationReport:
    """Compute the metrics of one split.

    Means over classes take only those with images: torchmetrics would count the rest as 0.

    Args:
        logits: Calibrated logits on the CPU, of shape (images, classes).
        labels: Class indices, of shape (images,).
        classes: The class names.
        groups: The sample group id of each image, of shape (images,). None for independent images.

    Returns:
        The overall and per-class metrics, and the confusion matrix.
    """
    class_count, predicted = len(classes), logits.argmax(1)
    confusion = classification.multiclass_confusion_matrix(
        predicted, labels, class_count, validate_args=len(labels) > 0
    )
    per_class = compute_class_metrics(confusion.numpy(), classes)
    if not len(labels):
        return ClassificationReport(SplitMetrics(n=0, group_count=0), per_class, confusion)
    mcc = classification.multiclass_matthews_corrcoef(predicted, labels, class_count).item()
    # The correlation is undefined then. scikit-learn gives 0, and torchmetrics sometimes 1.
    is_constant = len(labels.unique()) == 1 or len(predicted.unique()) == 1
    auroc, average_precision = _compute_ranking_metrics(logits, labels)
    overall = SplitMetrics(
        n=len(labels),
        accuracy=int(confusion.trace()) / len(labels),
        loss=cross_entropy(logits.double(), labels).item(),
        group_count=len(labels) if groups is None else len(np.unique(groups)),
        accuracy_interval=compute_accuracy_interval((predicted == labels).numpy(), groups),
        auroc=auroc,
        average_precision=average_precision,
        mcc=0.0 if is_constant else mcc,
        ece=compute_calibration_error(logits, labels),
        top5_accuracy=_compute_top_k_accuracy(logits, labels) if class_count > _TOP_K else None,
        **compute_macro_metrics(per_class),
    )
    return ClassificationReport(overall, per_class, confusion)


def _compute_ranking_metrics(logits: Tensor, labels: Tensor) -> tuple[float | None, float | None]:
    """Return the macro one-vs-rest AUROC and average precision of the probabilities.

    torchmetrics takes about ten times as long: 1.2 s for 5,000 images in 500 classes.
    """
    probabilities, targets = logits.detach().float().softmax(1).numpy(), labels.numpy()
    present = np.unique(targets)
    if len(present) < 2 or np.isnan(probabilities[:, 0]).any():
        return None, None
    metrics = []
    for index in present:
        column = probabilities[:, index].copy()
        positives = np.sort(column[targets == index])
        # Only the ranks of the positives matter, so the images below them all need no sorting.
        ranked = np.sort(column[column >= positives[0]])
        at_least, above, true_at_least, true_above = (
            len(values) - np.searchsorted(values, positives, side)
            for values in (ranked, positives)
            for side in _SEARCH_SIDES
        )
        false_above = (at_least - true_at_least + above - true_above) / 2  # a tie counts half
        auroc = 1 - false_above.mean() / (len(column) - len(positives))
        metrics.append((auroc, (true_at_least / at_least).mean()))
    auroc, average_precision = np.mean(metrics, axis=0).tolist()
    return auroc, average_precision


def _compute_top_k_accuracy(logits: Tensor, labels: Tensor) -> float:
    """Unlike in torchmetrics, ties go to the lower class index, as in argmax."""
    values, targets = logits.detach().float().numpy(), labels.numpy()[:, None]
    target_logits = np.take_along_axis(values, targets, 1)
    is_ahead = (values == target_logits) & (np.arange(values.shape[1]) < targets)
    is_ahead |= ~(values <= target_logits)  # a NaN logit is never correct
    return float((is_ahead.sum(1) < _TOP_K).mean())
