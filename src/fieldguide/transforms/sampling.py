"""Random numbers for each image of a batch."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

Fraction = Annotated[float, Field(ge=0, le=1)]


def sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(images), device=images.device).uniform_(low, high)


def sample_mask(images: Tensor, p: float) -> Tensor:
    return sample_uniform(images, 0, 1) < p


def broadcast_to_images(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def sample_box_sizes(
    images: Tensor, area: tuple[float, float], ratio: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Width and height, as fractions of the image's."""
    size = sample_uniform(images, *area).sqrt()
    stretch = sample_uniform(images, math.log(ratio[0]), math.log(ratio[1])).div(2).exp()
    return (size * stretch).clamp(max=1), (size / stretch).clamp(max=1)


def sample_box_mask(images: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Return a mask (N, 1, H, W) of a box with the given size, at random in each image."""

    def sample_interval_mask(length: Tensor, pixels: int) -> Tensor:
        start = (sample_uniform(images, 0, 1) * (1 - length))[:, None]
        centers = (torch.arange(pixels, device=images.device) + 0.5) / pixels
        return (centers >= start) & (centers < start + length[:, None])

    rows, columns = (
        sample_interval_mask(height, images.shape[2]),
        sample_interval_mask(width, images.shape[3]),
    )
    return rows[:, None, :, None] & columns[:, None, None, :]
