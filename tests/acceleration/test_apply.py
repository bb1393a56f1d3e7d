import copy
import pickle

import pytest
import torch
from torch import nn

from fieldguide import UserError
from fieldguide.acceleration.apply import MEASURES, accelerate
from fieldguide.acceleration.folding import FoldedConv2d
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier, ModelCard

LAYERS = [{"conv": 32}, "relu", "max_pool", {"dropout": 0.3}, {"conv": 32}, {"dense": 8}, "dropout"]
RESNET = {"_target_": "fieldguide.models.Backbone", "backbone": "test_resnet", "pretrained": False}
NETWORKS = {
    "stack": {"_target_": "fieldguide.models.LayerStack", "layers": LAYERS},
    "frozen": RESNET,
    "scratch": RESNET | {"lr_scale": 1.0},
}


def build_classifier(name):
    torch.manual_seed(0)
    card = ModelCard(classes=("a", "b"), image=ImageSpec(size=33), network=NETWORKS[name])
    return Classifier.from_card(card).train()


def compute_logits(classifier):
    torch.manual_seed(1)
    return classifier(torch.rand(4, 3, 33, 33))


def list_custom_functions(output):
    nodes, pending = set(), [output.grad_fn]
    while pending:
        nodes.add(node := pending.pop())
        pending += {source for source, _ in node.next_functions if source} - nodes
    return {name for node in nodes if (name := type(node).__name__).startswith("_")}


@pytest.mark.parametrize("name", NETWORKS)
def test_logits_gradients_and_keys_are_unchanged_after_two_calls_and_copies(name):
    plain, accelerated = build_classifier(name), build_classifier(name)
    accelerate(plain, False)
    accelerate(accelerated)
    accelerate(accelerated)
    accelerated = pickle.loads(pickle.dumps(copy.deepcopy(accelerated)))
    assert list(accelerated.state_dict()) == list(plain.state_dict())
    outputs = [compute_logits(classifier) for classifier in (accelerated, plain)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for output in outputs:
        output.square().sum().backward()
    for actual, expected in zip(accelerated.parameters(), plain.parameters(), strict=True):
        if expected.requires_grad:
            assert (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm() + 1e-6


@pytest.mark.parametrize(
    ("measures", "expected"),
    [
        (False, set()),
        ([], set()),
        (["winograd"], {"_WinogradBackward"}),
        (["pooled_conv"], {"_PooledConvBackward"}),
        (True, {"_WinogradBackward", "_PooledConvBackward"}),
    ],
)
def test_only_the_selected_measures_run(measures, expected):
    accelerate(classifier := build_classifier("stack"), measures)
    classifier = pickle.loads(pickle.dumps(classifier))
    assert list_custom_functions(compute_logits(classifier)) == expected
    assert (classifier.layout == torch.channels_last) == (measures is True)


@pytest.mark.parametrize(
    ("name", "measures", "is_folded"),
    [("frozen", ["folding"], True), ("frozen", ["winograd"], False), ("scratch", True, False)],
)
def test_only_fixed_batch_norm_is_folded(name, measures, is_folded):
    accelerate(classifier := build_classifier(name), measures)
    assert any(isinstance(module, FoldedConv2d) for module in classifier.modules()) == is_folded


def test_a_deep_copy_uses_its_own_folded_statistics():
    accelerate(original := build_classifier("frozen"))
    duplicate, expected = copy.deepcopy(original), compute_logits(original)
    for buffer in original.network.encoder.buffers():
        buffer.add_(1)
    assert not torch.equal(compute_logits(original), expected)
    assert torch.equal(compute_logits(duplicate), expected)


def test_a_custom_module_is_unchanged():
    accelerate(classifier := Classifier(nn.Conv2d(32, 32, 3)), MEASURES)
    assert not list_custom_functions(classifier(torch.rand(1, 32, 8, 8)))
    assert classifier.layout == torch.contiguous_format


def test_an_unknown_measure_is_a_user_error():
    with pytest.raises(UserError, match=r"'winnograd'.*Did you mean 'winograd'"):
        accelerate(Classifier(nn.Identity()), ["winnograd"])
