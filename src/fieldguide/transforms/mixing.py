"""Steps that blend each image, and its target, with its neighbor in the shuffled batch."""

from abc import ABC, abstractmethod

import torch
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fieldguide.transforms.sampling import (
    Fraction,
    broadcast_to_images,
    sample_box_mask,
    sample_mask,
)


@dataclass
class Mix(ABC):
    alpha: PositiveFloat = 1.0
    p: Fraction = 1.0

    @abstractmethod
    def compute_neighbor_weights(self, images: Tensor, fraction: Tensor) -> Tensor:
        """Return the neighbor's weight for each pixel, broadcastable to (N, C, H, W)."""

    def __call__(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        alpha = torch.full((len(images),), self.alpha, device=images.device)
        fraction = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        weights = self.compute_neighbor_weights(images, fraction * sample_mask(images, self.p))
        return (
            images.lerp(images.roll(1, 0), weights),
            targets.lerp(targets.roll(1, 0), weights.mean((1, 2, 3))[:, None]),
        )


@dataclass
class MixUp(Mix):
    alpha: PositiveFloat = 0.2

    def compute_neighbor_weights(self, images: Tensor, fraction: Tensor) -> Tensor:
        return broadcast_to_images(fraction)


@dataclass
class CutMix(Mix):
    def compute_neighbor_weights(self, images: Tensor, fraction: Tensor) -> Tensor:
        return sample_box_mask(images, fraction.sqrt(), fraction.sqrt()).float()
