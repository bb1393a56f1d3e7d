"""The torchmetrics that a task accumulates over an epoch of one split."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix


class EpochMetrics(nn.Module):
    """The mean loss, the accuracy, and optionally a confusion matrix and the user's metrics.

    Args:
        num_classes: The number of classes.
        user_metrics: By name. None also omits the confusion matrix, whose update waits for a GPU.
    """

    def __init__(self, num_classes: int, user_metrics: Mapping[str, Metric] | None = None) -> None:
        super().__init__()
        self.loss = MeanMetric(nan_strategy="disable")
        self.accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.confusion = None
        if user_metrics is not None:
            self.confusion = MulticlassConfusionMatrix(num_classes, validate_args=False)
        self.user_metrics: Any = nn.ModuleDict(
            {k: m.clone() for k, m in (user_metrics or {}).items()}
        )

    def update(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        """Add a batch: its mean `loss`, `logits` (N, classes) and class indices `labels` (N,)."""
        predictions = logits.argmax(1)
        self.loss.update(loss.detach().expand(len(labels)))
        self.accuracy.update(predictions, labels)
        if self.confusion is not None:
            self.confusion.update(predictions, labels)
        for metric in self.user_metrics.children():
            update_user_metric(metric, logits, labels)

    def compute(self) -> dict[str, Tensor]:
        """Return each scalar metric by name, over all processes."""
        metrics = {"loss": self.loss, "accuracy": self.accuracy, **self.user_metrics}
        return {name: metric.compute() for name, metric in metrics.items()}

    def reset(self) -> None:
        for metric in self.modules():
            if isinstance(metric, Metric):
                metric.reset()


def update_user_metric(metric: Metric, logits: Tensor, labels: Tensor) -> None:
    """Update `metric` with probabilities (N, classes), or (N,) of class 1 if it is a binary one."""
    probabilities = logits.detach().softmax(1)
    is_binary = type(metric).__name__.startswith("Binary") and logits.shape[1] == 2
    metric.update(probabilities[:, 1] if is_binary else probabilities, labels)
