"""Layers whose results differ from torch's: in random numbers, in order or in precision."""

import numpy as np
import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """On the CPU, masks come from bulk random bits: `bernoulli_` costs as much as a convolution.

    The mask for a seed does not depend on the input's memory format.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1):
            return super().forward(input)
        # A byte for each value is exact for probabilities such as 0.25. Others get 16 bits.
        dtype = np.dtype(np.uint8 if (self.p * 256).is_integer() else np.uint16)
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        samples = generator.random_raw(input.numel() * dtype.itemsize // 8 + 1).view(dtype)
        is_kept = samples[: input.numel()] >= round(self.p * 256**dtype.itemsize)
        mask = torch.from_numpy(is_kept.view(np.uint8)).to(input.dtype).mul_(1 / (1 - self.p))
        return input * mask.view(input.movedim(1, -1).shape).movedim(-1, 1)


class Flatten(nn.Module):
    """Maps (N, C, H, W) to (N, H * W * C), which copies nothing in channels-last memory format."""

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)


class Logits(nn.Linear):
    """The last layer, in float32 even under autocast: bfloat16 logits tie and rank badly."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))
