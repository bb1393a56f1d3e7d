"""Steps that move pixels. Images are square, with values from 0 to 1."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import grid_sample

from fieldguide.transforms.sampling import (
    Fraction,
    broadcast_to_images,
    sample_box_sizes,
    sample_mask,
    sample_uniform,
)

GrayLevel = Annotated[float, Field(ge=0, le=255)]
Fill = Literal["reflect", "edge"] | GrayLevel | tuple[GrayLevel, GrayLevel, GrayLevel]
Interpolation = Literal["bilinear", "nearest"]


@dataclass
class Flip:
    direction: Literal["horizontal", "vertical"] = "horizontal"
    p: Fraction = 0.5

    def __call__(self, images: Tensor) -> Tensor:
        flipped = images.flip(3 if self.direction == "horizontal" else 2)
        return torch.where(broadcast_to_images(sample_mask(images, self.p)), flipped, images)


@dataclass
class Rotate:
    degrees: float | tuple[float, float] = 15
    fill: Fill = "reflect"
    interpolation: Interpolation = "bilinear"

    def __call__(self, images: Tensor) -> Tensor:
        limits = self.degrees if isinstance(self.degrees, tuple) else (-self.degrees, self.degrees)
        angle = sample_uniform(images, *sorted(map(math.radians, limits)))
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        return _warp_images(
            images, [cos, -sin, zero, sin, cos, zero], self.fill, self.interpolation
        )


@dataclass
class Shift:
    fraction: Fraction = 0.1
    fill: Fill = "reflect"
    interpolation: Interpolation = "nearest"

    def __call__(self, images: Tensor) -> Tensor:
        x, y = (2 * sample_uniform(images, -self.fraction, self.fraction) for _ in range(2))
        one, zero = torch.ones_like(x), torch.zeros_like(x)
        return _warp_images(images, [one, zero, x, zero, one, y], self.fill, self.interpolation)


@dataclass
class ResizedCrop:
    area: tuple[Fraction, Fraction] = (0.6, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)

    def __call__(self, images: Tensor) -> Tensor:
        width, height = sample_box_sizes(images, self.area, self.ratio)
        x, y = (sample_uniform(images, -1, 1) * (1 - size) for size in (width, height))
        zero = torch.zeros_like(x)
        return _warp_images(images, [width, zero, x, zero, height, y], "edge", "bilinear")


def _warp_images(images: Tensor, matrix: list[Tensor], fill: Fill, mode: Interpolation) -> Tensor:
    """Resample through the six entries of an affine map from output to input, both -1 to 1."""
    size = images.shape[-1]
    centers = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    from_x, from_y, offset = torch.stack(matrix, 1).view(-1, 1, 1, 2, 3).unbind(-1)
    # One broadcast sum makes the grid, which is faster than `affine_grid`'s batched product.
    grid = from_x * centers.view(1, size, 1) + (from_y * centers.view(size, 1, 1) + offset)
    if isinstance(fill, str):
        padding = "reflection" if fill == "reflect" else "border"
        return grid_sample(images, grid, mode, padding, align_corners=False)
    color = torch.tensor(fill).to(images.device, non_blocking=True).view(-1, 1, 1) / 255
    if images.shape[1] == 1:
        color = color.mean()
    return grid_sample(images - color, grid, mode, "zeros", align_corners=False) + color
