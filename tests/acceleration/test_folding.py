import copy
import pickle

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from fieldguide.acceleration.folding import FoldedConv2d, fold_batch_norm


def randomize_norms(network):
    """A newly initialized batch norm is the identity, whether it is folded or not."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                tensor.data.uniform_(0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                tensor.data.normal_(0, 0.2)
    return network.eval()


def create_folded_copy(network):
    folded = copy.deepcopy(network)
    fold_batch_norm(folded, torch.zeros(1, 3, 32, 32))
    return folded


def count_modules(network, module_type):
    return sum(isinstance(layer, module_type) for layer in network.modules())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_values_gradients_and_keys_match_the_plain_network(name):
    torch.manual_seed(0)
    plain = randomize_norms(timm.create_model(name, num_classes=0))
    folded, images = (
        pickle.loads(pickle.dumps(create_folded_copy(plain))),
        torch.randn(2, 3, 64, 64),
    )
    assert count_modules(folded, FoldedConv2d) == count_modules(plain, nn.BatchNorm2d) > 0
    assert list(folded.state_dict()) == list(plain.state_dict())
    outputs = [network(images) for network in (folded, plain)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for output in outputs:
        output.square().sum().backward()
    for actual, expected in zip(folded.parameters(), plain.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm()


def test_weights_loaded_after_folding_are_used():
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    folded, images = create_folded_copy(plain), torch.randn(2, 3, 8, 8)
    folded.load_state_dict(randomize_norms(plain).state_dict())
    torch.testing.assert_close(folded(images), plain(images))


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("act", ["relu", "prelu"])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": (1, 2), "groups": 3},
        {"dilation": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
    ],
)
def test_inference_matches_for_each_padding_and_activation(options, act, bfloat16):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 6, 3, **options), BatchNormAct2d(6, act_layer=act))
    folded, images = create_folded_copy(randomize_norms(plain)), 8 * torch.randn(2, 3, 9, 9)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        actual = folded(images)
    expected = plain(images)
    assert (actual - expected).norm() < expected.norm() * (1e-2 if bfloat16 else 1e-5)


class CustomGraph(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.conv, self.norm, self.compute = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), compute

    def forward(self, images):
        return self.compute(self.conv, self.norm, images)


@pytest.mark.parametrize(
    "compute",
    [
        lambda conv, norm, x: norm(y := conv(x)) + y,
        lambda conv, norm, x: norm(conv(x).relu_()),
        lambda conv, norm, x: norm(conv(conv(x))),
        lambda conv, norm, x: norm(norm(conv(x))),
    ],
)
def test_a_norm_that_is_not_the_only_consumer_is_not_folded(compute):
    assert count_modules(create_folded_copy(CustomGraph(compute).eval()), FoldedConv2d) == 0
