import numpy as np
import pytest
import torch
from scipy import ndimage
from torchvision.transforms.v2 import functional as tv

from fieldguide import UserError
from fieldguide.transforms import Augmentation

STEPS = [
    "flip",
    {"flip": "vertical"},
    {"rotate": 30, "fill": [255, 0, 0]},
    {"rotate": 30, "fill": "edge", "interpolation": "nearest"},
    {"shift": 0.2, "fill": 0},
    "resized_crop",
    {"color_jitter": {"hue": 0.1}},
    {"erase": 0.7},
    {"torchvision": "RandomRotation", "degrees": 30},
    {"_target_": "torchvision.transforms.RandomPosterize", "bits": 2},
]


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def apply_step(step, images, labels=None):
    return Augmentation([step], images.shape[1:], num_classes=4)(images, labels)


def make_noise(count, channels=3, size=16, low=0, high=256):
    pixels = torch.randint(low, high, (count, size, size, channels), dtype=torch.uint8)
    return pixels.permute(0, 3, 1, 2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_each_image_gets_its_own_parameters(step, channels):
    same = make_noise(1, channels).repeat(16, 1, 1, 1)
    labels = torch.arange(16) % 4
    changed, targets = apply_step(step, same, labels)
    assert changed.shape == same.shape
    assert -1e-6 <= changed.min() <= changed.max() <= 1 + 1e-6
    assert len(changed.unique(dim=0)) > 1
    assert targets is labels


@pytest.mark.parametrize(
    ("fill", "mode"), [("reflect", "reflect"), ("edge", "nearest"), (51, "grid-constant")]
)
def test_rotation_agrees_with_scipy(fill, mode):
    images = make_noise(2)
    turned, _ = apply_step({"rotate": [25, 25], "fill": fill}, images)
    expected = ndimage.rotate(images.numpy() / 255, 25, (2, 3), False, order=1, mode=mode, cval=0.2)
    np.testing.assert_allclose(turned, expected, atol=1e-4)


def test_a_shift_moves_whole_pixels_within_its_limit():
    dot = torch.zeros(300, 1, 20, 20, dtype=torch.uint8)
    dot[:, :, 10, 10] = 255
    places = apply_step({"shift": 0.2, "fill": 0}, dot)[0].nonzero()[:, 2:]
    assert (len(places), places.min(), places.max()) == (300, 6, 14)


def test_a_crop_shows_the_requested_fraction_of_the_image():
    ramp = torch.arange(0, 256, 4, dtype=torch.uint8).expand(50, 1, 64, 64)
    cropped, _ = apply_step({"resized_crop": {"area": [0.25, 0.25], "ratio": [1, 1]}}, ramp)
    spans = cropped.amax((1, 2, 3)) - cropped.amin((1, 2, 3))
    np.testing.assert_allclose(spans, 0.5 * 252 / 255, atol=0.005)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_color_jitter_agrees_with_torchvision(name):
    images = make_noise(4, low=90, high=160)
    amounts = {"brightness": 0, "contrast": 0, "saturation": 0, name: 0.3}
    adjust = getattr(tv, f"adjust_{name}")
    for image, got in zip(
        images / 255, apply_step({"color_jitter": amounts}, images)[0], strict=True
    ):
        base = adjust(image, 0.0)
        factor = float(((got - base) * (image - base)).sum() / (image - base).square().sum())
        assert 0.7 <= factor <= 1.3
        torch.testing.assert_close(got, adjust(image, factor), atol=1e-3, rtol=0)


@pytest.mark.parametrize("step", [{"mixup": 1.0}, "cutmix"])
def test_a_mixed_target_is_the_fraction_of_each_class_in_the_image(step):
    labels = torch.arange(32) % 4
    flat = (labels * 80).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    mixed, targets = apply_step(step, flat, labels)
    torch.testing.assert_close(targets.sum(1), torch.ones(32))
    torch.testing.assert_close(mixed.mean((1, 2, 3)), targets @ torch.arange(4.0) * 80 / 255)
    assert len(targets.amax(1).unique()) > 8


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("rotat", "Did you mean 'rotate'"),
        ({"rotate": 5, "fil": 0}, "Did you mean 'fill'"),
        ({"flip": "sideways"}, "sideways"),
        ({"torchvision": "Nothing"}, "Cannot import"),
        ({"torchvision": "Resize", "size": 8}, "keep the image's shape"),
    ],
)
def test_a_bad_step_is_named(step, message):
    with pytest.raises(UserError, match=message):
        apply_step(step, make_noise(2))
