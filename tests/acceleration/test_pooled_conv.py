import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from fieldguide.acceleration.pooled_conv import run_with_pooled_conv
from fieldguide.models import LayerStack


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("pool", [2, 3])
@pytest.mark.parametrize(
    "conv", [{}, {"padding": "same", "bias": False}, {"kernel": 2, "stride": 2, "padding": 1}]
)
def test_values_and_gradients_match_convolution_and_pooling(conv, pool, channels):
    torch.manual_seed(0)
    stack = LayerStack([{"conv": 5, **conv}, "relu", {"max_pool": pool}], 3, channels, 17)
    images = torch.randn(4, channels, 17, 17).contiguous(memory_format=torch.channels_last)
    assert run_with_pooled_conv(list(stack)[:2], images).grad_fn.name() == "_PooledConvBackward"
    actual, expected = run_with_pooled_conv(list(stack), images), nn.Sequential(*stack)(images)
    torch.testing.assert_close(actual, expected)
    grad_output, weights = torch.randn_like(actual), list(stack.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(y, weights, grad_output) for y in (actual, expected))
    )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_pruned_first_layer_trains_through_its_mask(bfloat16):
    torch.manual_seed(0)
    stack = LayerStack([{"conv": 4}, "max_pool", "relu"], 2, 3, 8)
    conv = prune.l1_unstructured(stack[0], "weight", 0.5)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = run_with_pooled_conv(list(stack), torch.randn(2, 3, 8, 8))
        logits.square().sum().backward()
    assert torch.equal(conv.weight_orig.grad != 0, conv.weight_mask.bool())
