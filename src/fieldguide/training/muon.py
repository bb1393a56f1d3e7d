"""Muon (Jordan and others, 2024) for the filters of convolutions, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_ADAM_STEP_SIZE = 0.2
"""The usual RMS of Adam's step. Matching it lets one learning rate serve both rules."""


class Muon(torch.optim.AdamW):
    """Torch's own Muon takes no filters, and iterates in bfloat16 even where that is emulated."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
    ) -> None:
        """It has no `fused`: that would hand it gradients that are still scaled, or infinite."""
        super().__init__(params, lr, betas, eps, weight_decay)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim == 4 and weight.grad is not None:
                    self._step_filters(weight, weight.grad, group)
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    @torch.no_grad()
    def _step_filters(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group["betas"][0]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        nesterov = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - momentum), momentum)
        nesterov = nesterov.permute(0, 2, 3, 1)  # as it lies in memory
        direction = orthogonalize(nesterov.flatten(1))
        lr = group["lr"] * _ADAM_STEP_SIZE * max(direction.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction.reshape(nesterov.shape).permute(0, 3, 1, 2), alpha=lr)


def orthogonalize(matrix: Tensor, iterations: int = 4) -> Tensor:
    """Return `matrix` with its singular values near 1, by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    # Every iterate is a small square matrix times the first, so only that factor is iterated.
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    factor = step_factor = _compute_iteration_factor(gram)
    for _ in range(iterations - 1):
        gram = step_factor @ gram @ step_factor
        step_factor = _compute_iteration_factor(gram)
        factor = step_factor @ factor
    return factor @ matrix


def _compute_iteration_factor(gram: Tensor) -> Tensor:
    step_factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    step_factor.diagonal().add_(3.4445)
    return step_factor
