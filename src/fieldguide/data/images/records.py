"""Decode files in threads, with a record of each file's properties."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.images import decode, high_bit_depth
from fieldguide.data.images.signatures import SIGNATURE_BYTES, compute_signature
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec

MAX_THREADS = 8
RECORD = np.dtype(
    [
        ("digest", "S32"),
        ("signature", "u1", SIGNATURE_BYTES),
        ("original_size", "i8", 2),
        ("range_name", "S11"),  # The field of ImageSpec that scales the image. Empty for 8 bits.
        ("extremes", "f8", 2),
        ("checksum", "u4"),  # Of its pixels in the cache.
        ("problem", "S80"),  # Why it is unreadable.
    ]
)
Records = NDArray[np.void]


def decode_files(
    files: list[Path], spec: ImageSpec, defer_scaling: bool = False
) -> Iterator[tuple[Records, bytes]]:
    """Yield the `RECORD` and the pixels of each of `files`, in order.

    Args:
        files: The image files. An unreadable one has a `problem` and black pixels.
        spec: The pixels are those of an array of shape (size, size, channels).
        defer_scaling: Only measure images of high bit depth, and leave their pixels black.
    """
    decode_file = partial(_decode_file, spec=spec, defer_scaling=defer_scaling)
    batch_size = min(512, 2**26 // spec.size**2)  # Bounds the results that wait for a slow disk.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        for start in range(0, len(files), batch_size):
            yield from pool.map(decode_file, files[start : start + batch_size])


def fit_ranges(spec: ImageSpec, records: Records) -> ImageSpec:
    """Return `spec` with one range for all `records` of a kind, to keep relative brightness."""
    ranges = {}
    for name in high_bit_depth.RANGE_NAMES:
        extremes = records["extremes"][records["range_name"] == name.encode()]
        if len(extremes := extremes[~np.isnan(extremes[:, 0])]):
            ranges[name] = high_bit_depth.choose_range(float(extremes.min()), float(extremes.max()))
    return spec.model_copy(update=ranges)


def find_low_contrast(spec: ImageSpec, records: Records) -> list[int]:
    """Return the indices of the non-blank `records` that keep under 8 gray levels with `spec`."""
    spans = np.ptp(records["extremes"], axis=1)
    is_low = np.zeros(len(records), bool)
    for name in high_bit_depth.RANGE_NAMES:
        if limits := getattr(spec, name):
            is_low |= (records["range_name"] == name.encode()) & (spans < np.ptp(limits) / 32)
    return list(np.flatnonzero(is_low & (spans > 0)).tolist())


def _decode_file(file: Path, spec: ImageSpec, defer_scaling: bool) -> tuple[Records, bytes]:
    record: Any = np.zeros((), RECORD)
    pixels = bytes(spec.size**2 * spec.channels)
    working_size, min_size = decode.get_working_size(spec), decode.MIN_WORKING_SIZE
    try:
        if decoded := _read_file(file, spec, working_size, record, defer_scaling):
            image, size, is_outdated = decoded
            # Signatures determine the split, so they must be independent of `spec`.
            if is_outdated or (working_size > min_size and min(size) >= 2 * min_size):
                newest = spec.model_copy(update={"decoder_version": DECODER_VERSION})
                image = (_read_file(file, newest, min_size, record, defer_scaling) or decoded).image
            record["signature"] = compute_signature(decode.remove_alpha(image, 255), size)
            record["original_size"] = size
            pixels = decode.resize_to_input(decoded.image, spec).tobytes()
    except decode.UnreadableImageError as error:
        record = np.zeros((), RECORD)
        record["problem"] = error.reason.encode("ascii", "replace")
    record["checksum"] = zlib.crc32(pixels)
    return record, pixels


def _read_file(
    file: Path, spec: ImageSpec, min_size: int, record: Any, defer_scaling: bool
) -> decode.DecodedImage | None:
    with decode.open_image(file) as raw, file.open("rb") as stream:
        if isinstance(raw, high_bit_depth.HighBitDepthImage):
            record["range_name"] = high_bit_depth.get_range_name(raw.values)
            record["extremes"] = high_bit_depth.measure_extremes(raw.values)
            if defer_scaling:
                return None
        record["digest"] = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
        return decode.decode_image(raw, spec, min_size)
