import copy

import pytest
import torch
from torch import nn

from fieldguide.training.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(16, 72), (32, 9), (12, 12)])
def test_only_the_singular_values_change_and_by_the_published_polynomial(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalize(matrix), (left * values @ right).float(), atol=1e-3, rtol=0
    )


def test_filters_follow_torchs_muon_and_the_rest_follow_adamw():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape)) for shape in ((8, 4, 3, 3), (5, 8), (8,))]
    theirs = [nn.Parameter(ours[0].detach().flatten(1).clone()), *copy.deepcopy(ours[1:])]
    start = theirs[0].detach().clone()
    optimizers = [
        Muon(ours, lr=0.1, weight_decay=0.1),
        torch.optim.Muon(theirs[:1], 0.1, 0.1, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1:], theirs[1:])
    # Torch iterates in bfloat16.
    assert (ours[0].flatten(1) - theirs[0]).norm() < 0.05 * (theirs[0] - start).norm()
