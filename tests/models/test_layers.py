import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.nn import functional as F

from fieldguide import UserError
from fieldguide.models import LayerStack
from fieldguide.models.layers import Dropout, Logits


@pytest.mark.parametrize("probability", [0.1, 0.25, 0.5])
def test_dropout_zeroes_the_expected_fraction_and_preserves_the_mean(probability):
    torch.manual_seed(0)
    ones = torch.ones(7, 9, 31, 33).contiguous(memory_format=torch.channels_last).requires_grad_()
    dropout = Dropout(probability)
    first, second = dropout(ones), dropout(ones)
    assert binomtest(int((first == 0).sum()), ones.numel(), probability).pvalue > 0.001
    assert binomtest(int((first + second == 0).sum()), ones.numel(), probability**2).pvalue > 0.001
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert first.stride() == ones.stride()
    first.sum().backward()
    assert torch.equal(ones.grad, first)
    assert torch.equal(dropout.eval()(ones), ones)


def test_dropout_mask_is_independent_of_the_memory_format():
    images, outputs = torch.rand(2, 3, 4, 5), []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        outputs.append(Dropout(0.5)(images.contiguous(memory_format=memory_format)))
    assert torch.equal(*outputs)


def test_the_stack_computes_its_layers_in_the_listed_order():
    torch.manual_seed(0)
    layers = [{"conv": 4}, "relu", "max_pool", {"conv": 5}, {"leaky_relu": 0.5}, "max_pool"]
    stack = LayerStack(layers, num_classes=3, in_channels=2, image_size=21)
    first, second, output_layer = (
        layer for layer in stack if isinstance(layer, nn.Conv2d | nn.Linear)
    )
    assert stack.crop_size == 18
    images = torch.randn(6, 2, 21, 21, requires_grad=True)
    maps = F.max_pool2d(F.conv2d(images, first.weight, first.bias).relu(), 2)
    maps = F.max_pool2d(F.leaky_relu(F.conv2d(maps, second.weight, second.bias), 0.5), 2)
    expected, actual = output_layer(maps.permute(0, 2, 3, 1).flatten(1)), stack(images)
    torch.testing.assert_close(actual, expected)
    inputs = [images, *stack.parameters()]
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_glorot_weights_fill_their_range_with_zero_biases():
    dense = LayerStack([{"dense": 200}], 2, 1, 10, init="glorot")[1]
    assert dense.weight.abs().max().item() == pytest.approx((6 / 300) ** 0.5, rel=0.01)
    assert not dense.bias.any()


def test_logits_stay_float32_under_autocast():
    layer, features = Logits(8, 3), torch.randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(features)
    assert torch.equal(mixed, layer(features))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["rellu"], "Did you mean 'relu'"),
        ([{"conv": -1}], "greater than 0"),
        ([{"conv": 4, "kernal": 5}], "kernal"),
        (["max_pool"] * 4, "Layer 4.*Raise data.size"),
        ([{"dense": 4}, {"conv": 4}], "Layer 2"),
    ],
)
def test_an_invalid_layer_is_named_in_the_error(layers, message):
    with pytest.raises(UserError, match=message):
        LayerStack(layers, 2, 3, 8)


def test_mirror_averages_both_views_outside_training():
    stack, images = LayerStack([{"conv": 4}], 3, 1, 8, mirror=True), torch.randn(2, 1, 8, 8)
    plain = nn.Sequential(*stack)
    torch.testing.assert_close(stack.train()(images), plain(images))
    torch.testing.assert_close(stack.eval()(images), (plain(images) + plain(images.flip(3))) / 2)
