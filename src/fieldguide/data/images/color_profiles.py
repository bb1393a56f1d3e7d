"""Conversion from an embedded ICC color profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_COLOR_SPACE_BY_MODE = {"RGB": b"RGB ", "RGBA": b"RGB ", "CMYK": b"CMYK"}
_COLOR_SPACE_FIELD = slice(16, 20)  # in the ICC header


def get_srgb_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB for images of the Pillow mode `mode`.

    Args:
        profile: The value of `image.info.get("icc_profile")`.
        mode: The mode of the input. The output is RGBA for RGBA, and otherwise RGB.

    Returns:
        None if the profile is missing, invalid, for another color space, or equivalent to sRGB.
    """
    if isinstance(profile, bytes) and profile[_COLOR_SPACE_FIELD] == _COLOR_SPACE_BY_MODE.get(mode):
        return _build_transform(profile, mode)
    return None


@lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb, output_mode = ImageCms.createProfile("sRGB"), "RGBA" if mode == "RGBA" else "RGB"
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, srgb, mode, output_mode)
    except (OSError, ImageCms.PyCMSError):
        return None
    return None if mode != "CMYK" and _is_identity(transform, mode) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """The many sRGB profiles differ in name and rounding, so compare their effect on colors."""
    colors = np.moveaxis(np.mgrid[0:256:17, 0:256:17, 0:256:17], 0, -1).reshape(64, 64, 3)
    probe = Image.fromarray(colors.astype(np.uint8)).convert(mode)
    converted = np.asarray(ImageCms.applyTransform(probe, transform))[..., :3]
    return bool(np.abs(converted - colors).mean() < 0.5)
