import pytest
import torch
from torch.nn import functional as F

from fieldguide.acceleration.winograd import winograd_conv2d


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("size", [3, 8, 9, 10, 11])
def test_winograd_gives_the_values_and_gradients_of_a_convolution(size, padding):
    torch.manual_seed(size)
    shapes = (2, 5, size, size), (7, 5, 3, 3), (7,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual, expected = winograd_conv2d(*inputs, padding), F.conv2d(*inputs, padding=padding)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    grad_output = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, inputs, grad_output) for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
