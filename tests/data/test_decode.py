import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from synthetic_images import compute_mean_difference, make_photo, save_image

from fieldguide.data.images.decode import (
    UnreadableImageError,
    compute_placement,
    load_pixels,
    open_upright,
    resize_to_input,
)
from fieldguide.data.images.records import decode_files
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.sources.listing import list_tree

SPEC = ImageSpec(size=32)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM"])
def test_format_is_read_from_the_bytes_not_the_name(tmp_path, kind):
    file = save_image(make_photo(0, (160, 120)), tmp_path / "a.JPG", format=kind)
    assert (
        compute_mean_difference(
            load_pixels(file, SPEC), resize_to_input(make_photo(0, (160, 120)), SPEC)
        )
        < 5
    )


# How a camera stores an image under each EXIF orientation.
STORE_BY_ORIENTATION = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", STORE_BY_ORIENTATION)
def test_exif_orientation_is_applied_exactly_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save_image(
        STORE_BY_ORIENTATION[orientation](np.asarray(make_photo(0))),
        tmp_path / f"a.{suffix}",
        exif=exif,
    )
    oriented = open_upright(file, SPEC)
    assert compute_mean_difference(oriented, make_photo(0)) < 12
    assert next(decode_files([file], SPEC))[0]["original_size"].tolist() == [64, 48]
    assert compute_mean_difference(open_upright(oriented, SPEC), oriented) == 0
    with Image.open(file) as image:
        assert compute_mean_difference(open_upright(image, SPEC), oriented) == 0
        assert compute_mean_difference(load_pixels(image, SPEC), load_pixels(file, SPEC)) == 0


def test_invalid_exif_is_ignored(tmp_path):
    for suffix in ("jpg", "png", "webp"):
        file = save_image(make_photo(0), tmp_path / f"a.{suffix}", exif=b"Exif\0\0nonsense")
        assert compute_mean_difference(open_upright(file, SPEC), make_photo(0)) < 12


@pytest.mark.parametrize("background", [0, 255])
def test_transparent_pixels_get_the_background(tmp_path, background):
    layers = np.dstack([make_photo(0), np.zeros((48, 64), np.uint8)])
    layers[:, :32, 3] = 255
    spec = ImageSpec(size=32, background=background)
    pixels = np.asarray(open_upright(save_image(layers, tmp_path / "a.png"), spec))
    assert (pixels[:, 32:] == background).all()
    assert (pixels[:, :32] == layers[:, :32, :3]).all()


def test_animation_gives_its_first_frame(tmp_path):
    file = save_image(
        make_photo(0), tmp_path / "a.png", save_all=True, append_images=[make_photo(1)]
    )
    assert compute_mean_difference(open_upright(file, SPEC), make_photo(0)) == 0


def test_cmyk_and_lab_give_their_colors(tmp_path):
    for mode in ("CMYK", "LAB"):
        file = save_image(make_photo(0).convert(mode), tmp_path / "a.tif")
        assert compute_mean_difference(open_upright(file, SPEC), make_photo(0)) < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "avif"])
def test_truncated_file_is_unreadable(tmp_path, suffix):
    file = save_image(
        make_photo(0, (700, 700) if suffix == "jpg" else (64, 48)), tmp_path / f"a.{suffix}"
    )
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImageError, match=f"a.{suffix}"):
        load_pixels(file, SPEC)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"<html>", "not an image"), (b"%!PS-Adobe-3.0 EPSF", "not an image")],
)
def test_unreadable_image_error_has_the_reason(tmp_path, content, reason):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=reason) as caught:
        load_pixels(tmp_path / "a.jpg", SPEC)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [16_000, 60_000])
def test_too_many_pixels_are_rejected_from_the_header(tmp_path, size):
    file = save_image(make_photo(0), tmp_path / "a.png")
    data = bytearray(file.read_bytes())
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    file.write_bytes(data)
    with pytest.raises(UnreadableImageError, match="more than 250 megapixels"):
        load_pixels(file, SPEC)


@pytest.mark.parametrize("suffix", ["jpg", "bmp"])
def test_reduced_decoding_matches_full_decoding(tmp_path, suffix):
    file = save_image(make_photo(0, (2001, 1403)), tmp_path / f"a.{suffix}")
    assert (
        compute_mean_difference(
            load_pixels(file, SPEC), resize_to_input(open_upright(file, SPEC), SPEC)
        )
        < 1
    )


def test_downscaling_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (250, 125))
    assert np.ptp(load_pixels(stripes, SPEC)[2:-2, 2:-2]) <= 2


@pytest.mark.parametrize("level", [0, 255])
def test_padding_continues_the_background(level):
    silhouette = np.full((20, 60), level, np.uint8)
    silhouette[4:16, 5:55] = 255 - level
    pixels = load_pixels(silhouette, ImageSpec(size=30, channels=1, resize="pad"))
    assert pixels.shape == (30, 30, 1)
    assert (pixels[:10] == level).all()
    assert pixels[15, 15] == 255 - level


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
@pytest.mark.parametrize(("width", "height"), [(200, 120), (121, 203)])
def test_placement_maps_image_coordinates_to_input_coordinates(resize, width, height):
    image, spec = np.zeros((height, width), np.uint8), ImageSpec(size=64, resize=resize)
    image[50:60, 60:70] = 255
    weights = load_pixels(image, spec)[..., 0].astype(float)
    y, x = ((np.indices(weights.shape) + 0.5) * weights).sum(axis=(1, 2)) / weights.sum()
    left, top, right, bottom = compute_placement(width, height, spec)
    assert x == pytest.approx(left + 65 / width * (right - left), abs=0.1)
    assert y == pytest.approx(top + 55 / height * (bottom - top), abs=0.1)


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2)])
def test_extreme_aspect_ratios_are_resized(resize, shape):
    assert (load_pixels(np.full(shape, 7, np.uint8), ImageSpec(size=8, resize=resize)) == 7).all()


def test_pngsuite_matches_its_reference_pixels(shared_data):
    references = sorted((shared_data / "image_forms/pngsuite/reference-rgba").glob("*.bmp"))
    assert references
    for reference in references:
        with Image.open(reference) as image:
            rgba = np.asarray(image.convert("RGBA"), float)
        expected = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
        actual = open_upright(reference.parents[1] / f"{reference.stem}.png", SPEC).convert("RGB")
        assert np.abs(np.asarray(actual) - expected).max() <= 2, reference.name


def test_real_encodings_of_one_image_agree(shared_data):
    forms = shared_data / "image_forms"
    for first, pattern in [
        ("exif-orientation/Portrait_1.jpg", "exif-orientation/*.jpg"),
        ("pillow/hopper.png", "pillow/hopper.*"),
        ("pillow/g4_orientation_1.tif", "pillow/g4_*"),
        ("pillow/tiff_16bit_RGB_target.png", "pillow/tiff_16bit_RGB.tiff"),
    ]:
        files = list(forms.glob(pattern))
        assert files
        for file in files:
            assert (
                compute_mean_difference(load_pixels(file, SPEC), load_pixels(forms / first, SPEC))
                < 5
            ), file.name


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("suffix", "max_gigabytes"), [("jpg", 0.3), ("png", 1.3)])
def test_several_200_megapixel_photos_fit_in_memory(tmp_path, suffix, max_gigabytes):
    file = save_image(
        Image.new("RGB", (16320, 12240), "teal"), tmp_path / f"a.{suffix}", compress_level=1
    )
    script = f"""
import os, pathlib
os.cpu_count = lambda: 8
from fieldguide.data.images.records import ImageSpec, decode_files
for record, pixels in decode_files([pathlib.Path({str(file)!r})] * 4, ImageSpec(size=32)):
    assert record["original_size"].tolist() == [16320, 12240]
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", script]))
    assert kilobytes < max_gigabytes * 1e6


@pytest.mark.parametrize("name", ["a.jp2", "a.J2K", "a.jpx", "no_suffix"])
def test_jpeg_2000_files_are_listed_and_decoded(tmp_path, name):
    file = save_image(make_photo(0), tmp_path / name, format="JPEG2000")
    assert list_tree(tmp_path).images == [name]
    assert compute_mean_difference(open_upright(file, SPEC), make_photo(0)) == 0


@pytest.mark.slow
def test_import_and_decoding_leave_the_host_process_unchanged(tmp_path):
    save_image(Image.new("1", (16320, 12240)), tmp_path / "large.tif", compression="group4")
    save_image(make_photo(0), tmp_path / "valid.png")
    content = save_image(make_photo(0), tmp_path / "a.tif").read_bytes()
    (tmp_path / "truncated.tif").write_bytes(content[:60])  # Pillow warns, and tifffile logs.
    script = f"""
import logging, pathlib, warnings
import numpy, scipy.spatial, tifffile  # These add warning filters of their own.
from PIL import Image

Image.MAX_IMAGE_PIXELS = 1000

def get_state():
    loggers = map(logging.getLogger, ("PIL", "PIL.TiffImagePlugin", "tifffile"))
    levels = [(logger.level, logger.disabled) for logger in loggers]
    return Image.MAX_IMAGE_PIXELS, Image.core.get_block_size(), list(warnings.filters), levels

expected = get_state()
from fieldguide.data.images.pixel_cache import ImageSpec, load_images
assert get_state() == expected
paths = ["truncated.tif", "large.tif", *["valid.png"] * 200]
images = load_images(pathlib.Path({str(tmp_path)!r}), paths, ImageSpec(size=8), choose_ranges=True)
assert list(images.unreadable) == [0]
assert images.original_sizes[1].tolist() == [16320, 12240]
assert get_state() == expected
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
