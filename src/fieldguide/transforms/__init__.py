"""Augmentation of whole batches on the model's device, with a draw of its own for each image."""

from fieldguide.transforms.pipeline import Augmentation

__all__ = ["Augmentation"]
