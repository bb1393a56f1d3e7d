import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from synthetic_images import compute_mean_difference, make_photo, save_image

from fieldguide.data.images.decode import load_pixels, open_upright
from fieldguide.data.images.pixel_cache import load_images
from fieldguide.data.images.records import decode_files
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec

SPEC = ImageSpec(size=32, decoder_version=DECODER_VERSION)
VERSION_1_SPEC = ImageSpec(size=32)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def make_display_p3_profile():
    """Replace the primaries of the sRGB profile. Display P3 has the same transfer curve."""
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    profile = bytearray(SRGB.tobytes())
    for tag, values in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(v * 65536) for v in values))
    return bytes(profile)


P3_PROFILE = make_display_p3_profile()
PHOTO = make_photo(0, (160, 120))
P3_PHOTO = ImageCms.profileToProfile(PHOTO, SRGB, io.BytesIO(P3_PROFILE))


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp", "avif", "heic"])
def test_rgb_profile_is_applied_exactly_once(tmp_path, suffix):
    options = {} if suffix == "tif" else {"quality": 100}
    file = save_image(P3_PHOTO, tmp_path / f"a.{suffix}", icc_profile=P3_PROFILE, **options)
    decoded = open_upright(file, SPEC)
    assert (
        compute_mean_difference(decoded, PHOTO)
        < 3
        < 6
        < compute_mean_difference(open_upright(file, VERSION_1_SPEC), PHOTO)
    )
    assert compute_mean_difference(open_upright(decoded, SPEC), decoded) == 0
    with Image.open(file) as image:
        assert compute_mean_difference(load_pixels(image, SPEC), load_pixels(file, SPEC)) == 0


def test_rgb_profile_is_applied_to_alpha_palette_and_16_bit_images(tmp_path):
    layers = np.dstack([P3_PHOTO, np.full((120, 160), 255, np.uint8)])
    layers[:, :8, 3] = 0
    decoded = np.asarray(
        open_upright(save_image(layers, tmp_path / "a.png", icc_profile=P3_PROFILE), SPEC)
    )
    assert (decoded[:, :8] == 255).all()
    assert compute_mean_difference(decoded[:, 8:], np.asarray(PHOTO)[:, 8:]) < 1

    palette = P3_PHOTO.quantize()
    files = [
        save_image(palette.convert(mode), tmp_path / f"{mode}.png", icc_profile=P3_PROFILE)
        for mode in ("P", "RGB")
    ]
    assert compute_mean_difference(*(open_upright(file, SPEC) for file in files)) == 0

    for dtype, scale in [("u2", 257), ("f4", 1 / 255)]:
        values = (np.asarray(P3_PHOTO, float) * scale).astype(dtype)
        tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", iccprofile=P3_PROFILE)
        assert compute_mean_difference(open_upright(tmp_path / "a.tif", SPEC), PHOTO) < 1


@pytest.mark.parametrize("spec", [SPEC, VERSION_1_SPEC])
def test_display_p3_image_is_a_duplicate_of_its_srgb_export(tmp_path, spec):
    file = save_image(P3_PHOTO, tmp_path / "p3.png", icc_profile=P3_PROFILE)
    save_image(PHOTO, tmp_path / "srgb.png")
    images = load_images(tmp_path, ["p3.png", "srgb.png"], spec, choose_ranges=True)
    assert images.exact_set_ids.tolist() == [0, 0]
    assert (images.signatures[0] == next(decode_files([file], SPEC))[0]["signature"]).all()
    assert (images.pixels[0] == load_pixels(file, spec)).all()


def test_decoder_version_1_ignores_rgb_profiles(tmp_path):
    file = save_image(P3_PHOTO, tmp_path / "a.png", icc_profile=P3_PROFILE)
    assert compute_mean_difference(open_upright(file, VERSION_1_SPEC), P3_PHOTO) == 0


def test_srgb_profile_is_parsed_once_and_not_applied(tmp_path, monkeypatch):
    file = save_image(PHOTO, tmp_path / "a.png", icc_profile=SRGB.tobytes())
    open_upright(file, SPEC)
    for name in ("buildTransform", "applyTransform"):
        monkeypatch.delattr(ImageCms, name)
    assert compute_mean_difference(open_upright(file, SPEC), PHOTO) == 0


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "profile",
    [b"invalid", P3_PROFILE[:200], P3_PROFILE.replace(b"RGB ", b"CMYK", 1)[:140]],
    ids=["invalid", "truncated_rgb", "truncated_cmyk"],
)
def test_invalid_profile_is_ignored(tmp_path, mode, profile):
    file = save_image(PHOTO.convert(mode), tmp_path / "a.tif", icc_profile=profile)
    assert (
        compute_mean_difference(open_upright(file, SPEC), open_upright(PHOTO.convert(mode), SPEC))
        == 0
    )
