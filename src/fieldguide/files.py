"""The cache and data directories, and atomic writes."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
"""The name of a temporary file of `write_atomically`, which a killed process leaves behind."""


def get_cache_root() -> Path:
    """Return `FIELDGUIDE_CACHE`, or else the user's cache directory for fieldguide."""
    return Path(os.environ.get("FIELDGUIDE_CACHE") or user_cache_path("fieldguide")).expanduser()


def get_data_root() -> Path:
    """Return the directory of the named data sets: `FIELDGUIDE_DATA`, or `data` in the cache."""
    return Path(os.environ.get("FIELDGUIDE_DATA") or get_cache_root() / "data").expanduser()


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `target` if the block completes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
