import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from fieldguide import UserError
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.models.serialization import load_classifier, save_classifier


def build_classifier(backbone, size=32, channels=3, **options):
    network = {"_target_": "fieldguide.models.Backbone", "backbone": backbone, "pretrained": False}
    image = ImageSpec(size=size, channels=channels)
    return Classifier.from_card(
        ModelCard(classes=("a", "b", "c"), image=image, network=network | options)
    )


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "mobilenetv3_small_050", "test_convnext", "test_mambaout"]
)
def test_any_backbone_accepts_gray_images_and_round_trips_through_its_file(name, tmp_path):
    model = build_classifier(name, channels=1).eval()
    images = torch.randint(256, (2, 1, 32, 32), dtype=torch.uint8)
    save_classifier(model, tmp_path / "model")
    assert model(images).shape == (2, 3)
    assert torch.equal(load_classifier(tmp_path / "model")(images), model(images))


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050"])
def test_pixels_are_normalized_as_the_weights_expect(name):
    expected = timm.get_pretrained_cfg(name)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (expected.mean, expected.std))
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    for inputs in (images, images / 255):
        torch.testing.assert_close(
            build_classifier(name).normalize(inputs), (images / 255 - mean) / std
        )


def test_earlier_blocks_add_their_mean_patch_after_the_last_blocks_features():
    network = build_classifier("test_vit", earlier_blocks=[0.5]).network
    encoder, images, outputs = network.encoder, torch.rand(2, 3, 32, 32), []
    encoder.blocks[len(encoder.blocks) // 2 - 1].register_forward_hook(
        lambda _, __, y: outputs.append(y)
    )
    last = encoder.forward_features(images)
    expected = [last[:, 0], last[:, 1:].mean(1), encoder.norm(outputs[0])[:, 1:].mean(1)]
    torch.testing.assert_close(network.encode(images), torch.cat(expected, 1))
    assert network.head.final_width == 2 * encoder.embed_dim


@pytest.mark.parametrize(("size", "expected_scale"), [(0.001, 0.01), (0.15, 0.1), (15, 1)])
def test_larger_weights_get_a_higher_learning_rate(size, expected_scale):
    network = build_classifier("test_resnet", lr_scale=0.01).network
    network.is_from_scratch = False
    for weight in network.encoder.parameters():
        torch.nn.init.constant_(weight, size)
    assert network.get_lr_scales()[network.encoder] == pytest.approx(expected_scale)


def test_training_does_not_update_frozen_batch_norm_statistics():
    model = build_classifier("test_resnet").train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model(torch.rand(4, 3, 32, 32))
    torch.testing.assert_close(dict(model.state_dict()), before)


def test_weights_can_come_from_a_file(tmp_path):
    encoder = timm.create_model("test_resnet")
    save_file(encoder.state_dict(), tmp_path / "encoder.safetensors")
    model = build_classifier(
        "test_resnet", pretrained=True, weights_file=f"{tmp_path}/encoder.safetensors"
    )
    assert torch.equal(model.network.encoder.conv1[0].weight, encoder.conv1[0].weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "resnet81"}, "no backbone 'resnet81'. Did you mean 'resnet"),
        ({"backbone": "resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"backbone": "test_vit", "size": 50}, "Try data.size=48"),
        ({"backbone": "test_vit2", "pretrained": True}, "model.weights_file=FILE"),
    ],
)
def test_an_invalid_backbone_is_a_user_error(arguments, message):
    with pytest.raises(UserError, match=message):
        build_classifier(**arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"_target_": "hooks.Viewing"},
        {"lr_scale": {"_target_": "builtins.float"}},
        {"_args_": ["test_resnet"]},
        {"backbone": "hf-hub:someone/model"},
        {"pretrained": True, "weights_file": "weights.pth"},
    ],
)
def test_a_saved_model_with_external_references_requires_trust(change, tmp_path):
    model, file = build_classifier("test_resnet"), tmp_path / "model"
    save_classifier(model, file)
    card = model.card.model_dump()
    card["network"] |= change
    save_file(load_file(file), tmp_path / "changed", metadata={"fieldguide": json.dumps(card)})
    with pytest.raises(UserError, match="--trust"):
        load_classifier(tmp_path / "changed")
