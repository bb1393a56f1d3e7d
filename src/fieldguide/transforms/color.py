"""Steps that rotation pixel values."""

import math

import torch
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fieldguide.transforms.geometry import GrayLevel
from fieldguide.transforms.sampling import (
    Fraction,
    broadcast_to_images,
    sample_box_mask,
    sample_box_sizes,
    sample_mask,
    sample_uniform,
)

_RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ = torch.stack([_RGB_TO_YIQ, _RGB_TO_YIQ.inverse()])


@dataclass
class ColorJitter:
    """Each factor is sampled from 1 ± its amount. `hue` is a fraction of the color circle."""

    brightness: Fraction = 0.2
    contrast: Fraction = 0.2
    saturation: Fraction = 0.2
    hue: Fraction = 0.0

    def __call__(self, images: Tensor) -> Tensor:
        brightness, contrast, saturation = (
            sample_uniform(images, 1 - amount, 1 + amount)
            for amount in (self.brightness, self.contrast, self.saturation)
        )
        gray = images.mean((2, 3))
        if images.shape[1] == 3:
            to_yiq, from_yiq = _YIQ.to(images.device, non_blocking=True)
            gray = gray @ to_yiq[0]
            # Saturation scales the two color axes of YIQ, and hue rotates them.
            angle = sample_uniform(images, -self.hue, self.hue) * 2 * math.pi
            cos, sin = saturation * angle.cos(), saturation * angle.sin()
            one, zero = torch.ones_like(cos), torch.zeros_like(cos)
            rotation = torch.stack([one, zero, zero, zero, cos, -sin, zero, sin, cos], 1)
            matrix = from_yiq @ rotation.view(-1, 3, 3) @ to_yiq
            images = (matrix @ images.flatten(2)).view(images.shape)
        offset = broadcast_to_images(gray.flatten() * (1 - contrast) * brightness)
        return torch.addcmul(offset, images, broadcast_to_images(contrast * brightness)).clamp_(
            0, 1
        )


@dataclass
class Erase:
    p: Fraction = 0.25
    area: tuple[Fraction, Fraction] = (0.02, 0.25)
    ratio: tuple[PositiveFloat, PositiveFloat] = (0.3, 3.3)
    fill: GrayLevel = 128

    def __call__(self, images: Tensor) -> Tensor:
        width, height = sample_box_sizes(images, self.area, self.ratio)
        mask = sample_box_mask(images, width * sample_mask(images, self.p), height)
        return images.masked_fill(mask, self.fill / 255)
