"""The one decoder from an image to a model's input, for training and inference."""

import errno
import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from fieldguide.data.images import color_profiles, high_bit_depth
from fieldguide.data.images.high_bit_depth import HighBitDepthImage
from fieldguide.data.images.pillow_settings import MAX_PIXELS, configure_pillow
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec
from fieldguide.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]
RawImage = Image.Image | HighBitDepthImage

# Pillow supports more, but some of those run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
LARGE_PIXELS = 25_000_000
"""Larger images are decoded one at a time, so that memory use is independent of threads."""
MIN_WORKING_SIZE = 336
# `exif_transpose` also writes the metadata again, and fails where that is broken.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
_large_image_lock = threading.RLock()


class UnreadableImageError(UserError):
    """The image `name` cannot be decoded, because of `reason`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


class DecodedImage(NamedTuple):
    """The result of `decode_image`."""

    image: Image.Image
    """Oriented and 8-bit, in mode L, RGB or RGBA. It may be downscaled."""
    original_size: tuple[int, int]
    is_outdated: bool
    """Whether `DECODER_VERSION` gives other pixels than the requested decoder version did."""


class Box(NamedTuple):
    """A rectangle in pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int


def load_pixels(source: ImageSource, spec: ImageSpec) -> NDArray[np.uint8]:
    """Return the model's input for `source`, of shape (size, size, channels) as in `spec`."""
    with open_image(source) as raw:
        return resize_to_input(decode_image(raw, spec, get_working_size(spec)).image, spec)


def open_upright(source: ImageSource, spec: ImageSpec) -> Image.Image:
    """Return `source` oriented and at full resolution, in mode L or RGB, as decoded by `spec`."""
    with open_image(source) as raw:
        return remove_alpha(decode_image(raw, spec).image, spec.background).copy()


def compute_placement(width: int, height: int, spec: ImageSpec) -> Box:
    """Return the box of a `width`×`height` image in the input. With `crop` it exceeds the input."""
    if spec.resize == "squash":
        return Box(0, 0, spec.size, spec.size)
    scale = spec.size / (max if spec.resize == "pad" else min)(width, height)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = (spec.size - width) // 2, (spec.size - height) // 2
    return Box(left, top, left + width, top + height)


def resize_to_input(image: Image.Image, spec: ImageSpec) -> NDArray[np.uint8]:
    """Return an oriented 8-bit `image` as an array of shape (size, size, channels)."""
    image = remove_alpha(image, spec.background)
    if spec.channels == 1:
        image = image.convert("L")
    left, top, right, bottom = compute_placement(*image.size, spec)
    square = np.empty((spec.size, spec.size, spec.channels), np.uint8)
    if spec.resize == "pad":
        resized = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC)
        inner = np.atleast_3d(np.asarray(resized))
        square[:] = np.median(np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]]), 0)
        square[top:bottom, left:right] = inner
    else:
        x0, x1 = (image.width * (x - left) / (right - left) for x in (0, spec.size))
        y0, y1 = (image.height * (y - top) / (bottom - top) for y in (0, spec.size))
        resized = image.resize(square.shape[:2], Image.Resampling.BICUBIC, (x0, y0, x1, y1))
        square[:] = np.atleast_3d(np.asarray(resized))
    return square


def remove_alpha(image: Image.Image, background: int) -> Image.Image:
    """Composite `image` on the gray level `background`. Dropping alpha would show hidden colors."""
    if image.mode in ("L", "RGB"):
        return image
    result, layer = Image.new("RGB", image.size, (background,) * 3), image.convert("RGBA")
    result.paste(layer, mask=layer)
    return result


def get_working_size(spec: ImageSpec) -> int:
    """Return the min size to which a large image is first reduced. It is constant up to 224."""
    return max(MIN_WORKING_SIZE, math.ceil(1.5 * spec.size))


@contextmanager
def open_image(source: ImageSource) -> Iterator[RawImage]:
    """Yield `source` for `decode_image`, which must be called in the block.

    Yields:
        An 8-bit image that is not decoded yet, or the values of one of high bit depth.

    Raises:
        UnreadableImageError: If opening fails, or the block does.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        with configure_pillow(), ExitStack() as stack:
            if isinstance(source, np.ndarray):
                yield _open_array(HighBitDepthImage(source))
            elif isinstance(source, Image.Image):
                # A copy, since decoding transposes and reduces in place.
                yield _select_bit_depth(source.copy(), None, high_bit_depth.is_white_zero(source))
            else:
                yield _open_stream(stack.enter_context(Path(source).open("rb")), stack)
    except MemoryError:
        raise UserError(f"There is not enough memory to decode {name}. Reduce its size.") from None
    except Exception as error:  # A damaged file can make a decoder raise any type.
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.EMFILE, errno.ESTALE):
            # The file may be valid, and excluding it would change the split.
            raise UserError(f"Reading {name} failed: {error.strerror}. Try again.") from error
        raise UnreadableImageError(name, _describe_error(error)) from error


def decode_image(raw: RawImage, spec: ImageSpec, min_size: int | None = None) -> DecodedImage:
    """Return the oriented 8-bit sRGB image.

    Args:
        raw: The result of `open_image`.
        spec: Gives the value ranges and the decoder version.
        min_size: If given, the image may be reduced, to at least this width and height.
    """
    image = raw if isinstance(raw, Image.Image) else high_bit_depth.convert_to_8_bits(raw, spec)
    size = image.size
    if min_size and image.format in ("JPEG", "MPO"):
        image.draft(None, (min_size, min_size))
    image.load()  # First, since this orients a TIFF and drops its orientation tag.
    orientation, profile = _read_orientation(image), image.info.get("icc_profile")
    image = _convert_mode(image, profile)
    if min_size and (factor := min(image.size) // (2 * min_size)) > 1:
        image = image.reduce(factor)
    transform = color_profiles.get_srgb_transform(profile, image.mode)
    if transform and spec.decoder_version >= 2:
        image = ImageCms.applyTransform(image, transform) or image
    is_inverted = isinstance(raw, HighBitDepthImage) and math.isfinite(raw.inverted_from_version)
    is_outdated = spec.decoder_version < DECODER_VERSION and (bool(transform) or is_inverted)
    if orientation != 1:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
        image.info = {}  # The orientation must not be applied twice.
    return DecodedImage(image, size[::-1] if orientation >= 5 else size, is_outdated)


def _open_stream(stream: BinaryIO, stack: ExitStack) -> RawImage:
    magic = stream.read(3)
    if not magic:
        raise ValueError("the file is empty")
    try:
        image = Image.open(stream, formats=FORMATS)
    except UnidentifiedImageError:
        if magic not in (b"II*", b"II+", b"MM\0"):
            raise
        image = None
    if image is None or high_bit_depth.is_planar_16_bit_color(image):
        return _open_array(high_bit_depth.read_with_tifffile(stream, partial(_check_size, stack)))
    _check_size(stack, image.width * image.height)
    return _select_bit_depth(image, stream, high_bit_depth.is_white_zero(image))


def _select_bit_depth(image: Image.Image, stream: BinaryIO | None, inverted: bool) -> RawImage:
    if high_bit_depth.is_high_bit_depth(image):
        return high_bit_depth.read_values(image, stream, inverted)
    return image


def _check_size(stack: ExitStack, pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
    if pixel_count > LARGE_PIXELS:
        stack.enter_context(_large_image_lock)


def _open_array(raw: HighBitDepthImage) -> RawImage:
    values = np.atleast_3d(raw.values)
    if raw.values.ndim not in (2, 3) or values.shape[2] > 4 or not values.size:
        raise ValueError(f"its shape is {raw.values.shape}, not (height, width, 1 to 4 channels)")
    if values.dtype not in (np.uint8, np.bool_):
        return raw._replace(values=values)
    if math.isfinite(raw.inverted_from_version):
        values[..., 0] = ~values[..., 0]
    return high_bit_depth.create_image(values, raw.icc_profile)


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # Invalid metadata does not affect the pixels.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _convert_mode(image: Image.Image, profile: object) -> Image.Image:
    if image.mode == "CMYK" and (transform := color_profiles.get_srgb_transform(profile, "CMYK")):
        image = ImageCms.applyTransform(image, transform) or image
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {MAX_PIXELS // 1_000_000} megapixels"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():  # Pillow has no exception type for this.
        return "the file is truncated"
    return (str(error).strip() or "the file is damaged").splitlines()[0].rstrip(".")
