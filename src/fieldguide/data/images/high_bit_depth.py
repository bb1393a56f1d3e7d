"""Images with more than 8 bits per channel, and their conversion to 8 bits."""

import math
import re
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from fieldguide.data.images.spec import ImageSpec, Range

Values = NDArray[Any]
"""Shape (height, width, channels). The last of two or four channels is alpha."""

RANGE_NAMES = ("value_range", "float_range")
OUTLIER_FRACTION = 0.001
"""The fraction of an image's pixels, at each end, that the range ignores."""


class HighBitDepthImage(NamedTuple):
    """Sample values, and the metadata that says how to display them."""

    values: Values
    icc_profile: bytes | None = None
    inverted_from_version: float = math.inf
    """For WhiteIsZero, the first `ImageSpec.decoder_version` that inverts the values."""


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has more than 8 bits per channel."""
    return image.mode.startswith(("I", "F")) or _is_16_bit_color(image)


def is_white_zero(image: Image.Image) -> bool:
    """Return whether `image` is a WhiteIsZero TIFF. Pillow inverts those only up to 8 bits."""
    return getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0


def read_values(image: Image.Image, stream: BinaryIO | None, inverted: bool) -> HighBitDepthImage:
    """Return the oriented values of an image that `is_high_bit_depth`.

    Args:
        image: The image, which is transposed in place.
        stream: The file that `image` was opened from, if any.
        inverted: Whether the file `is_white_zero`.
    """
    is_gray_alpha, is_color = _get_raw_mode(image) == "LA;16B", _is_16_bit_color(image)
    if isinstance(image, ImageFile.ImageFile):
        image.tile = [_use_native_byte_order(tile) for tile in image.tile]
    values = _read_oriented_values(image)
    if stream and is_color:
        # Pillow keeps only the high bytes of 16-bit color, which leaves 12-bit data nearly
        # black. Decoding once more in the opposite byte order gives the low bytes.
        swapped = Image.open(stream, formats=("PNG", "TIFF"))
        swapped.tile = [tile._replace(args=_swap_bytes(tile.args)) for tile in swapped.tile]
        high, low = values.astype(np.uint16) << 8, _read_oriented_values(swapped)
        values = high[..., ::3] | low[..., 1::2] if is_gray_alpha else high | low
    if (transparent_value := image.info.get("transparency")) is not None:
        values = np.dstack([values, (values != transparent_value).any(axis=2)])
    profile = image.info.get("icc_profile")
    return HighBitDepthImage(values, profile, 2 if inverted else math.inf)


def get_range_name(values: Values) -> str:
    """Return the name of the field of `ImageSpec` that scales `values`."""
    return RANGE_NAMES[values.dtype.kind == "f"]


def measure_extremes(values: Values) -> Range:
    """Return the min and max of `values` without outliers, or two NaNs if none is finite."""
    step = max(1, math.isqrt(values.shape[0] * values.shape[1] // 1_000_000))
    sample = _drop_alpha(values)[::step, ::step]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return math.nan, math.nan
    low, high = np.quantile(sample, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest")
    # If nearly all pixels are background, the outliers are the foreground.
    return (float(low), float(high)) if low < high else (float(sample.min()), float(sample.max()))


def choose_range(low: float, high: float) -> Range:
    """Return 0 to 1, 255, 4095 or the like if `low` to `high` spans half of it, else those two."""
    if math.isnan(low):
        return 0.0, 1.0
    full_scale = _get_full_scale(high)
    if low >= 0 and high <= full_scale and (high - low >= full_scale / 2 or high == low):
        return 0.0, full_scale
    return low, high if high > low else low + 1


def convert_to_8_bits(raw: HighBitDepthImage, spec: ImageSpec) -> Image.Image:
    """Scale `raw` by the range in `spec`. Return an L, LA, RGB or RGBA image with its profile."""
    values = raw.values
    low, high = getattr(spec, get_range_name(values)) or _choose_own_range(values)
    if spec.decoder_version >= raw.inverted_from_version:
        # Swapping the range needs no maximum value, which float and 12-bit files do not state.
        low, high = high, low
    opaque = _get_full_scale(values[..., -1].max())
    levels: NDArray[np.uint8] = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):  # In strips, since float64 copies are large.
        strip = values[top : top + 256].astype(np.float64)
        scaled = strip / opaque
        _drop_alpha(scaled)[:] = (_drop_alpha(strip) - low) / (high - low)
        levels[top : top + 256] = np.rint(np.nan_to_num(scaled.clip(0, 1)) * 255)
    return create_image(levels, raw.icc_profile)


def create_image(values: Values, icc_profile: bytes | None) -> Image.Image:
    """Return a Pillow image of 8-bit or boolean `values`, with `icc_profile` attached."""
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if icc_profile:
        image.info["icc_profile"] = icc_profile
    return image


def read_with_tifffile(stream: BinaryIO, check_size: Callable[[int], None]) -> HighBitDepthImage:
    """Read the TIFFs that Pillow cannot: float color, float64 and planar 16-bit color.

    Args:
        stream: The file.
        check_size: Called with the pixel count before anything is decoded.
    """
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream) as tiff:
        if not tiff.pages:
            raise ValueError("the file is truncated")
        page = tiff.pages.first
        check_size(page.imagewidth * page.imagelength * page.imagedepth)
        channels = page.samplesperpixel - (page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,))
        supported = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        white_is_zero = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        if channels not in (1, 3) or not (white_is_zero or page.photometric in supported):
            raise ValueError(f"its {page.samplesperpixel} channels are neither gray nor RGB")
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        # No decoder version has read these WhiteIsZero files as negatives.
        profile = page.tags.valueof("InterColorProfile")
        return HighBitDepthImage(values, profile, 1 if white_is_zero else math.inf)


def is_planar_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF with a plane of more than 8 bits for each channel."""
    tags = getattr(image, "tag_v2", {})
    bits: tuple[int, ...] = tags.get(ExifTags.Base.BitsPerSample, (8,))
    return len(bits) > 1 and bits[0] > 8 and tags.get(ExifTags.Base.PlanarConfiguration) == 2


def _get_full_scale(value: float) -> float:
    return next((2.0**bits - 1 for bits in (1, 8, 10, 12, 14) if value <= 2**bits - 1), 65535.0)


def _choose_own_range(values: Values) -> Range:
    """For a model trained on 8-bit images, 0 to 1 and 0 to 255 keep their usual meaning."""
    low, high = measure_extremes(values)
    return (0.0, _get_full_scale(high)) if 0 <= low <= high <= 255 else choose_range(low, high)


def _drop_alpha(values: Values) -> Values:
    return values[..., :-1] if values.shape[2] in (2, 4) else values


def _read_oriented_values(image: Image.Image) -> Values:
    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image))


def _is_16_bit_color(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in _get_raw_mode(image)


def _get_raw_mode(image: Image.Image) -> str:
    """Return the layout of the samples in a PNG or TIFF that is not decoded yet."""
    tiles = isinstance(image, ImageFile.ImageFile) and image.tile
    return str(tiles[0].args) if tiles and image.format in ("PNG", "TIFF") else ""


def _use_native_byte_order(tile: Any) -> Any:
    """libtiff returns native byte order, but Pillow swaps big-endian signed values again."""
    if tile.codec_name != "libtiff":
        return tile
    return tile._replace(args=(re.sub("B(?=[FS]$)", "N", tile.args[0]), *tile.args[1:]))


def _swap_bytes(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_swap_bytes(arguments[0]), *arguments[1:])
    if arguments == "LA;16B":
        return "RGBA"  # Pillow has no LA;16L. This gives all four bytes in file order.
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")
