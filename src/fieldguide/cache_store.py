"""The keyed, locked and checksummed store behind every cache."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fieldguide.errors import UserError
from fieldguide.files import PARTIAL_NAME, get_cache_root, write_atomically

MARKER_NAME = ".fieldguide-tally"
"""Marks a directory that `ensure_directory` wrote. Caches of version 0.3.3 have this name too."""


class CacheStore:
    """One directory of the cache: either named sets of arrays, or a tree of files.

    Each set of arrays is a zip archive, with its own checksums. A tree is verified by the number
    and the total size of its files.

    Args:
        kind: The subdirectory of the cache, such as `features`.
        key: Everything that determines the content.
        name: The name of the directory, in place of the hash of `key`.
    """

    def __init__(self, kind: str, *key: str, name: str | None = None) -> None:
        self.path = get_cache_root().absolute() / kind / (name or hash_key(*key))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other jobs, and remove the temporary files of any that were killed.

        Raises:
            UserError: In place of an OSError in the block, such as that of a full disk.
        """
        with _hold_lock(self.path / "lock"):
            for file in self.path.iterdir():
                if PARTIAL_NAME.fullmatch(file.name):
                    file.unlink()
            yield

    def list_names(self, suffix: str = "") -> list[str]:
        """Return the names of the sets of arrays that end in `suffix`."""
        return sorted(path.stem for path in self.path.glob(f"*{suffix}.npz"))

    def read(self, name: str, *keys: str) -> dict[str, NDArray[Any]] | None:
        """Return the arrays of `name`, or only `keys`. None if it is missing or damaged."""
        try:
            with (self.path / f"{name}.npz").open("rb") as stream, np.load(stream) as arrays:
                return {key: arrays[key] for key in keys or arrays}
        except Exception:  # A damaged file can make the zip and array readers raise any type.
            return None

    def write(self, name: str, **arrays: Any) -> None:
        """Replace `name` atomically, inside `lock`. It must start with 16 hexadecimal digits."""
        with write_atomically(self.path / f"{name}.npz") as path, path.open("wb") as stream:
            np.savez(stream, **arrays)

    def ensure_directory(self, write_files: Callable[[Path], None]) -> Path:
        """Return `path`, after calling `write_files(directory)` if it is missing or damaged.

        Raises:
            UserError: If `path` holds files that this method did not write, or the disk is full.
        """
        if self._is_complete():  # Before locking, since the cache may be read-only.
            return self.path
        staging = self.path.with_name(f".{self.path.name}.partial")
        with _hold_lock(staging.with_suffix(".lock")):
            if self._is_complete():
                return self.path
            if any(self.path.glob("*")) and not (self.path / MARKER_NAME).exists():
                raise UserError(
                    f"{self.path} has no {MARKER_NAME}, so fieldguide will not replace it.",
                    "Move or remove it, or set FIELDGUIDE_CACHE to another directory.",
                )
            for directory in (staging, self.path):
                shutil.rmtree(directory, ignore_errors=True)
            try:
                staging.mkdir()
                write_files(staging)
                (staging / MARKER_NAME).write_bytes(_summarize_tree(staging))
                return staging.rename(self.path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _is_complete(self) -> bool:
        try:
            return (self.path / MARKER_NAME).read_bytes() == _summarize_tree(self.path)
        except OSError:
            return False


def hash_key(*key: str) -> str:
    """Return 16 hexadecimal digits that identify `key`."""
    return hashlib.sha256(os.fsencode("\0".join(key))).hexdigest()[:16]


@contextmanager
def _hold_lock(lock_file: Path) -> Iterator[None]:
    try:
        with FileLock(lock_file):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {get_cache_root()}: {error.strerror or error}.",
            "Run `fieldguide cache --clear`, or set FIELDGUIDE_CACHE to another directory.",
        ) from error


def _summarize_tree(root: Path) -> bytes:
    """The result changes when a file is removed or truncated."""
    sizes = [
        os.lstat(f"{parent}/{name}").st_size
        for parent, _, names in os.walk(root)
        for name in names
        if not name.startswith(".")
    ]
    return f"{len(sizes)} files, {sum(sizes)} bytes".encode()
