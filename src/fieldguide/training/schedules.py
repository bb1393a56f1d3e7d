"""Learning-rate schedules, stepped after each batch. They scale every parameter group alike."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup_cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.0) -> LambdaLR:
    """Return a linear warmup over the fraction `warmup` of `total_steps`, then a cosine decay."""
    if not 0 <= warmup < 1:
        raise ValueError(f"warmup is a fraction of the steps, from 0 to below 1, not {warmup}.")
    warmup_steps = int(warmup * total_steps)

    def compute_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        return (
            1 + math.cos(math.pi * (step - warmup_steps) / max(1, total_steps - warmup_steps))
        ) / 2

    return LambdaLR(optimizer, compute_factor)


def inverse_time(optimizer: Optimizer, decay: float) -> LambdaLR:
    """Return Keras's schedule `lr / (1 + decay * step)`."""
    return LambdaLR(optimizer, lambda step: 1 / (1 + decay * step))
