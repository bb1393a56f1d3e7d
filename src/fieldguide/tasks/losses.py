"""Losses from logits (N, classes) and targets, (N,) indices or (N, classes) probabilities."""

import torch
from pydantic import ConfigDict, NonNegativeFloat, validate_call
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot


class CrossEntropyLoss(nn.Module):
    """The mean cross-entropy over samples. Torch's would divide by the batch's total weight.

    Args:
        weight: The weight of each class, of shape (classes,).
        label_smoothing: The fraction of each target that is spread over all classes.
    """

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(
            logits, targets, self.weight, reduction="none", label_smoothing=self.label_smoothing
        ).mean()


class FocalLoss(CrossEntropyLoss):
    """Cross-entropy in which the term of a class with probability p is scaled by (1 - p)^gamma."""

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    def __init__(
        self,
        gamma: NonNegativeFloat = 2.0,
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, label_smoothing)
        self.gamma = gamma

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        num_classes, log_probabilities = logits.shape[1], logits.log_softmax(1)
        if targets.ndim == 1:
            targets = one_hot(targets, num_classes)
        targets = targets * (1 - self.label_smoothing) + self.label_smoothing / num_classes
        # Below gamma=1, the gradient at p=1 would be infinite.
        complement = (-log_probabilities.expm1()).clamp(min=torch.finfo(logits.dtype).tiny)
        terms = -targets * complement**self.gamma * log_probabilities
        return (terms if self.weight is None else terms * self.weight).sum(1).mean()
