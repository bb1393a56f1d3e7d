"""How much each class counts in the loss."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fieldguide.data.dataset import PreparedDataset
from fieldguide.errors import UserError, suggest_name


def compute_class_weights(
    requested: Literal["balanced"] | dict[str, float] | None, dataset: PreparedDataset
) -> Tensor | None:
    """Return weights (classes,) with a mean of 1 over the training images, or None for none."""
    if requested is None:
        return None
    labels = dataset.labels[dataset.split_indices["train"]]
    if requested == "balanced":
        weights = 1 / np.bincount(labels, minlength=len(dataset.classes)).clip(1)
    else:
        for name in requested.keys() - set(dataset.classes):
            hint = suggest_name(name, dataset.classes)
            raise UserError(f"fit.class_weights names '{name}', which is not a class.{hint}")
        weights = np.array([requested.get(name, 1.0) for name in dataset.classes])
    if not weights[labels].any():
        raise UserError("fit.class_weights gives every class a weight of 0.")
    return torch.tensor(weights / weights[labels].mean(), dtype=torch.float32)
