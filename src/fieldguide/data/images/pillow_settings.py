"""Pillow's process-wide settings, which are changed only while an image is open."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from PIL import Image

MAX_PIXELS = 250_000_000
"""Pillow's default limit rejects a 200-megapixel phone photo."""

_lock, _restore, _user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def configure_pillow() -> Iterator[None]:
    """Apply the decoder's settings. The last thread to leave the block restores the host's."""
    global _user_count
    with _lock:
        _user_count += 1
        if _user_count == 1:
            _apply_settings(_restore)
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if _user_count == 0:
                _restore.close()


def _apply_settings(restore: ExitStack) -> None:
    restore.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    # glibc keeps smaller blocks in each thread's own heap, where large images would accumulate.
    core = Image.core  # type: ignore[attr-defined]
    restore.callback(core.set_block_size, core.get_block_size())
    core.set_block_size(2**27)
    # The libraries' warnings about damaged files name no file. UnreadableImageError does.
    # `catch_warnings` is not thread-safe: it could restore another thread's temporary filters.
    filters: Any = warnings.filters
    filters.insert(0, ("ignore", None, Warning, re.compile(r"PIL\."), 0))
    restore.callback(filters.remove, filters[0])
    for logger in map(logging.getLogger, ("PIL.TiffImagePlugin", "tifffile")):
        restore.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
