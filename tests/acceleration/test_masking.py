import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fieldguide.acceleration.masking import _find_covering_array, compute_masked_logits
from fieldguide.data.images.spec import ImageSpec
from fieldguide.inference.predictor import Predictor
from fieldguide.models.classifier import Classifier, ModelCard

CNN = [{"conv": 6}, "relu", {"conv": 4, "padding": "same"}, "batch_norm", "max_pool", {"dense": 9}]


def build_predictor(network, channels=3):
    torch.manual_seed(0)
    if isinstance(network, str):
        options = {
            "_target_": "fieldguide.models.Backbone",
            "backbone": network,
            "pretrained": False,
        }
    else:
        options = {"_target_": "fieldguide.models.LayerStack", "layers": network}
    image = ImageSpec(size=32, channels=channels)
    classifier = Classifier.from_card(ModelCard(classes=tuple("abc"), image=image, network=options))
    # With the initial statistics, the activations would vanish.
    for layer in classifier.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
            layer.weight.data.uniform_(0.5, 1.5)
    classifier(torch.rand(16, channels, 32, 32))
    return Predictor(classifier, torch.device("cpu"))


def assert_matches_direct_logits(predictor, tolerance=0.01):
    """The tolerance is a fraction of the logits' standard deviation over the images."""
    rng = np.random.default_rng(0)
    pixels, filled = rng.integers(0, 256, (2, 32, 32, predictor.spec.channels), np.uint8)
    segments = np.arange(-1, 15).reshape(4, 4).repeat(8, 0).repeat(8, 1)
    masks = rng.random((150, 15)) < 0.5
    images = np.where((masks[:, segments] | (segments < 0))[..., None], pixels, filled)
    expected = predictor.compute_logits(images)
    pair = predictor.to_batch(np.stack([filled, pixels]))
    with predictor.enter_inference_mode():
        actual = compute_masked_logits(predictor.classifier, pair, segments, masks, 64)
    torch.testing.assert_close(
        actual, expected, rtol=1e-5, atol=float(expected.std(0).min()) * tolerance
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "network",
    [CNN, [{"dense": 8}], "test_resnet", "test_efficientnet", "test_convnext", "test_vit"],
)
def test_logits_are_those_of_the_masked_images(network, channels):
    predictor = build_predictor(network, channels)
    assert_matches_direct_logits(predictor)


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("network", [CNN, "test_efficientnet"])
def test_the_first_layer_runs_on_few_images_only_with_masking(network, is_enabled):
    predictor, counts = build_predictor(network), []
    if not is_enabled:
        del predictor.classifier.uses_masking
    conv = next(layer for layer in predictor.classifier.modules() if isinstance(layer, nn.Conv2d))
    conv.register_forward_hook(lambda _, __, output: counts.append(len(output)))
    assert_matches_direct_logits(predictor)
    # The reference runs on 150 images.
    assert (sum(counts) - 150 < 60) == is_enabled


def test_half_precision_gives_nearly_the_same_logits():
    predictor = build_predictor(CNN)
    predictor.precision = "bf16-mixed"
    assert_matches_direct_logits(predictor, 0.2)


def test_a_layer_that_does_not_propagate_nan_gives_correct_logits():
    predictor = build_predictor(CNN)
    predictor.classifier.network[0].register_forward_hook(lambda _, __, output: output.nan_to_num())
    assert_matches_direct_logits(predictor)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.sets(st.integers(0, 9), max_size=5), min_size=1, max_size=12))
def test_a_covering_array_has_every_case_for_every_position(positions):
    dependencies = np.array(
        [[superpixel in field for field in positions] for superpixel in range(10)]
    )
    cover = _find_covering_array(dependencies, 10)
    for field in positions:
        assert len({tuple(row) for row in cover.patterns[:, list(field)]}) == 2 ** len(field)


def test_a_model_that_mirrors_is_explained_with_both_views():
    predictor = build_predictor(CNN)
    predictor.classifier.network.mirror = True
    assert_matches_direct_logits(predictor)
