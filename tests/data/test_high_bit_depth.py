import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from synthetic_images import compute_mean_difference, make_photo, save_image

from fieldguide.data.config import DataConfig
from fieldguide.data.images.decode import UnreadableImageError, load_pixels, open_upright
from fieldguide.data.images.records import decode_files
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec
from fieldguide.data.prepare import prepare_dataset

SPEC = ImageSpec(size=32)
NEWEST_SPEC = ImageSpec(size=32, decoder_version=DECODER_VERSION)
COLOR = np.asarray(make_photo(0))
GRAY = COLOR[..., 0]


def scale_levels(levels, full_scale, dtype):
    values = levels / 255 * full_scale
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


@pytest.mark.parametrize("levels", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("full_scale", "dtype"),
    [
        (65535, "<u2"),
        (4095, "<u2"),
        (4095, ">u2"),
        (4095, "<i2"),
        (4095, ">i2"),
        (4095, ">i4"),
        (1, "<f4"),
        (1, ">f4"),
        (255, "<f8"),
    ],
)
def test_high_bit_depth_tiff_equals_its_8_bit_equivalent(
    tmp_path, levels, compression, full_scale, dtype
):
    options = {"compression": compression, "photometric": "rgb" if levels.ndim == 3 else None}
    tifffile.imwrite(tmp_path / "a.tif", scale_levels(levels, full_scale, dtype), **options)
    assert compute_mean_difference(open_upright(tmp_path / "a.tif", SPEC), levels) == 0


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_planar_color_tiff_is_decoded(tmp_path, compression):
    planes = np.moveaxis(scale_levels(COLOR, 4095, "u2"), 2, 0)
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", planes, **options)
    assert compute_mean_difference(open_upright(tmp_path / "a.tif", SPEC), COLOR) == 0


@pytest.mark.parametrize("levels", [GRAY[..., None], COLOR], ids=["gray", "color"])
@pytest.mark.parametrize("alpha", [False, True])
def test_12_bit_values_in_a_16_bit_png_are_scaled(tmp_path, levels, alpha):
    values = scale_levels(levels, 4095, "u2")
    kind = (2 if levels.shape[2] == 3 else 0) + 4 * alpha
    if alpha:
        values = np.dstack([values, np.full((48, 64), 65535)])
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 64, 48, 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert (
        compute_mean_difference(np.atleast_3d(open_upright(tmp_path / "a.png", SPEC)), levels) == 0
    )


def test_extra_bands_are_rejected_and_not_read_as_alpha(tmp_path):
    bands = np.ones((8, 8, 4), np.float32)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UnreadableImageError, match="4 channels"):
        load_pixels(tmp_path / "a.tif", SPEC)


def test_hot_and_missing_pixels_do_not_set_the_range():
    values = scale_levels(GRAY, 4095, "f4")
    values[0, :3] = 1e9, np.nan, -np.inf
    assert compute_mean_difference(np.asarray(open_upright(values, SPEC))[1:], GRAY[1:]) == 0


def test_narrow_band_of_values_is_stretched():
    assert (
        compute_mean_difference(open_upright(scale_levels(GRAY, 500, "u2") + 30_000, SPEC), GRAY)
        < 2
    )


def test_usual_arrays_keep_their_brightness():
    dim = np.dstack([COLOR // 4 + 20, np.full((48, 64), 255, np.uint8)])
    for array in (dim / 255, dim.astype(np.int64), dim.astype(np.float32)):
        assert compute_mean_difference(load_pixels(array, SPEC), load_pixels(dim, SPEC)) == 0


def write_12_bit_dataset(root):
    for n in range(8):
        levels = np.asarray(make_photo(n))[..., 0]
        save_image(
            scale_levels(levels, 4095 if n % 2 else 1000, "u2"),
            root / ("dark", "light")[n % 2] / f"{n}.png",
        )
    return DataConfig(path=str(root), size=32)


def test_training_and_prediction_use_one_range(tmp_path):
    save_image(scale_levels(GRAY, 1, "f4"), tmp_path / "light/float.tif")
    dataset = prepare_dataset(write_12_bit_dataset(tmp_path))
    assert (dataset.spec.value_range, dataset.spec.float_range) == ((0, 4095), (0, 1))
    means = dataset.pixels.mean(axis=(1, 2, 3))
    assert means[dataset.labels == 0].max() < 40 < 100 < means[dataset.labels == 1].min()
    saved = ImageSpec.model_validate_json(dataset.spec.model_dump_json())
    for path, pixels in zip(dataset.paths, dataset.pixels, strict=True):
        assert (load_pixels(tmp_path / path, saved) == pixels).all()


def test_new_image_that_widens_the_range_rescales_the_others(tmp_path):
    config = write_12_bit_dataset(tmp_path)
    before = prepare_dataset(config).pixels[0].mean()
    save_image(scale_levels(GRAY, 65535, "u2"), tmp_path / "light/new.png")
    dataset = prepare_dataset(config)
    assert dataset.pixels[0].mean() == pytest.approx(before / 16, abs=0.2)
    assert any("no contrast in 4 images" in note for note in dataset.audit.notes)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("full_scale", "dtype"),
    [(255, "u1"), (65535, "<u2"), (65535, ">u2"), (4095, "<u2"), (1, "<f4"), (1, ">f4"), (1, "f8")],
)
def test_white_is_zero_tiff_equals_its_8_bit_equivalent(tmp_path, compression, full_scale, dtype):
    file, values = tmp_path / "a.tif", scale_levels(255 - GRAY, full_scale, dtype)
    tifffile.imwrite(file, values, photometric="miniswhite", compression=compression)
    assert compute_mean_difference(open_upright(file, NEWEST_SPEC), GRAY) == 0
    assert (
        compute_mean_difference(load_pixels(file, NEWEST_SPEC), load_pixels(GRAY, NEWEST_SPEC)) == 0
    )


@pytest.mark.parametrize(("full_scale", "dtype"), [(255, "u1"), (65535, "u2")])
def test_white_is_zero_does_not_invert_alpha(tmp_path, full_scale, dtype):
    alpha = np.full_like(GRAY, 255)
    alpha[:, :8] = 0
    values = scale_levels(np.dstack([255 - GRAY, alpha]), full_scale, dtype)
    options = {"photometric": "miniswhite", "extrasamples": ["unassalpha"]}
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    decoded = open_upright(tmp_path / "a.tif", NEWEST_SPEC).convert("L")
    assert compute_mean_difference(decoded, np.where(alpha, GRAY, 255)) == 0


def test_white_is_zero_applies_to_an_open_pillow_image(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", scale_levels(255 - GRAY, 65535, "u2"), photometric="miniswhite"
    )
    with Image.open(tmp_path / "a.tif") as image:
        assert compute_mean_difference(open_upright(image, NEWEST_SPEC), GRAY) == 0


@pytest.mark.parametrize(("full_scale", "dtype"), [(65535, "<u2"), (1, "<f4")])
def test_decoder_version_1_ignores_white_is_zero_except_in_signatures(tmp_path, full_scale, dtype):
    file = tmp_path / "a.tif"
    tifffile.imwrite(file, scale_levels(255 - GRAY, full_scale, dtype), photometric="miniswhite")
    assert compute_mean_difference(open_upright(file, SPEC), 255 - GRAY) == 0
    (record, pixels), (expected, _) = decode_files(
        [file, save_image(GRAY, tmp_path / "a.png")], SPEC
    )
    assert (record["signature"] == expected["signature"]).all()
    assert pixels == load_pixels(255 - GRAY, SPEC).tobytes()
