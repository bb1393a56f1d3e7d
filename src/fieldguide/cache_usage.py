"""Measure and clear the caches that can be recomputed, which excludes downloaded data sets."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fieldguide.cache_store import MARKER_NAME
from fieldguide.files import PARTIAL_NAME, get_cache_root

KINDS = ("images", "features", "archives")

# FIELDGUIDE_CACHE may be a directory in which the user has an `images` of their own. An entry is
# recognized by its hashed name together with a file that fieldguide always writes into it.
_ENTRY_NAME = re.compile(r"[0-9a-f]{16,32}")
_ENTRY_FILE_NAME = re.compile(rf"lock|[0-9a-f]{{16,}}[\w.-]*\.(npz|pixels)|{PARTIAL_NAME.pattern}")
_UNFINISHED_ARCHIVE_NAME = re.compile(r"\.[0-9a-f]{16}\.(partial|lock)")


def measure_cache_usage() -> dict[str, int]:
    """Return the size in bytes of the entries that fieldguide wrote, by kind."""
    return {kind: sum(map(_measure_size, _find_own_paths(kind))) for kind in KINDS}


def clear_cache() -> dict[str, int]:
    """Remove the entries that fieldguide wrote, and return their size in bytes, by kind."""
    usage = measure_cache_usage()
    for kind in KINDS:
        for path in list(_find_own_paths(kind)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            with suppress(OSError):  # raised for a directory that is not empty
                for parent in path.relative_to(get_cache_root() / kind).parents[:-1]:
                    (get_cache_root() / kind / parent).rmdir()
    return usage


def _find_own_paths(kind: str) -> Iterator[Path]:
    for entry in (get_cache_root() / kind).glob("*"):
        if entry.is_symlink():
            continue
        is_hashed = _ENTRY_NAME.fullmatch(entry.name)
        if kind == "archives":
            is_unpacked = is_hashed and (entry / MARKER_NAME).is_file()
            if is_unpacked or _UNFINISHED_ARCHIVE_NAME.fullmatch(entry.name):
                yield entry
        elif is_hashed and (entry / "lock").is_file():
            files = filter(Path.is_file, entry.rglob("*"))
            yield from (file for file in files if _ENTRY_FILE_NAME.fullmatch(file.name))


def _measure_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
