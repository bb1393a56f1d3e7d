"""Decoded images on disk, which later runs and parallel jobs reuse.

There is a `CacheStore` for each data directory and `ImageSpec`, with an entry for each list of
files. An entry is the raw pixels in `NAME.pixels`, and the index `NAME`, which is written last.
Arrays that are derived from an entry are named `NAME.*`, and are removed with it.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldguide.cache_store import CacheStore, hash_key
from fieldguide.data.images.records import RECORD, decode_files, find_low_contrast, fit_ranges
from fieldguide.data.images.signatures import find_exact_duplicates
from fieldguide.data.images.spec import ImageSpec
from fieldguide.files import write_atomically
from fieldguide.terminal import show_progress

VERSION = 8
"""Part of the cache key. Increment it when pixels, records or exact duplicates change."""

_Index = dict[str, Any]
"""`spec`, `paths`, `records`, `set_ids`, and `stamps` of each image and then of the pixel file."""


@dataclass(frozen=True)
class DecodedImages:
    """The first axis of each array is the file's index. Values of unreadable files are zero."""

    spec: ImageSpec
    pixels: NDArray[np.uint8]
    """Shape (image_count, size, size, channels), memory-mapped."""
    digests: NDArray[np.bytes_]
    signatures: NDArray[np.uint8]
    original_sizes: NDArray[np.int64]
    exact_set_ids: NDArray[np.int64]
    """The lowest index among each image's exact duplicates."""
    unreadable: dict[int, str]
    """The reason, by index."""
    low_contrast: list[int]
    """The indices of the images of high bit depth that keep almost no contrast."""
    store: CacheStore
    entry_name: str


def load_images(
    root: Path, paths: Sequence[str], spec: ImageSpec, *, choose_ranges: bool
) -> DecodedImages:
    """Return the images from the cache, after decoding the files that are new or changed.

    Args:
        root: The data directory.
        paths: The files, relative to `root`.
        spec: How to decode them.
        choose_ranges: Whether to fit the value ranges of the returned spec to the images.
    """
    key = str(VERSION), str(root.resolve()), spec.model_dump_json(), str(choose_ranges)
    store, name = CacheStore("images", *key), hash_key(*paths)
    pixel_file = store.path / f"{name}.pixels"
    with store.lock():
        prefix = os.path.join(root, "")  # noqa: PTH118  A Path costs more than its stat.
        stamps = [_read_stamp(prefix + path) for path in paths]
        index = store.read(name)
        if not index or not np.array_equal(index["stamps"], [*stamps, _read_stamp(pixel_file)]):
            index = _build_entry(store, root, paths, np.array(stamps), spec, choose_ranges)
        shape = (len(paths), spec.size, spec.size, spec.channels)
        pixels = np.memmap(pixel_file, np.uint8, "r", shape=shape)
    spec, records = ImageSpec.model_validate_json(str(index["spec"])), index["records"]
    return DecodedImages(
        spec,
        pixels,
        records["digest"].copy(),
        records["signature"],
        records["original_size"].copy(),
        index["set_ids"],
        {i: problem.decode() for i, problem in enumerate(records["problem"].tolist()) if problem},
        find_low_contrast(spec, records),
        store,
        name,
    )


def _build_entry(
    store: CacheStore,
    root: Path,
    paths: Sequence[str],
    stamps: NDArray[np.int64],
    spec: ImageSpec,
    choose_ranges: bool,
) -> _Index:
    pixel_file = store.path / f"{hash_key(*paths)}.pixels"
    entries = {f.stem: index for f in store.path.glob("*.pixels") if (index := store.read(f.stem))}
    _remove_other_entries(store, list(entries))
    for derived_file in store.path.glob(f"{pixel_file.stem}.*.npz"):
        derived_file.unlink()
    image_bytes = spec.size**2 * spec.channels
    required, free = len(paths) * (image_bytes + RECORD.itemsize), shutil.disk_usage(store.path)[2]
    if required > free:
        cause = f"data.size={spec.size} needs {required / 1e6:,.0f} MB"
        raise OSError(errno.ENOSPC, f"{cause} and {free / 1e6:,.0f} MB are free")

    records = np.zeros(len(paths), RECORD)
    reused_specs = {}
    # Plain writes, since writing through a memory map kills the process when the disk is full.
    with write_atomically(pixel_file) as partial, partial.open("wb") as stream:

        def write_image(i: int, record: Any, pixels: bytes) -> None:
            records[i] = record
            stream.seek(i * image_bytes)
            stream.write(pixels)

        def decode_images(indices: list[int], defer_scaling: bool) -> None:
            results = decode_files([root / paths[i] for i in indices], spec, defer_scaling)
            with show_progress("Reading images", len(indices)) as advance:
                for i, result in zip(indices, results, strict=True):
                    write_image(i, *result)
                    advance(1)

        for name, old in entries.items():
            old_spec = ImageSpec.model_validate_json(str(old["spec"]))
            file = store.path / f"{name}.pixels"
            for i, record, pixels in _read_unchanged(file, old, paths, stamps, image_bytes):
                write_image(i, record, pixels)
                reused_specs[i] = old_spec
        decode_images([i for i in range(len(paths)) if i not in reused_specs], choose_ranges)
        if choose_ranges:
            spec = fit_ranges(spec, records)
            scaled = np.flatnonzero(records["range_name"] != b"").tolist()
            decode_images([i for i in scaled if reused_specs.get(i) != spec], False)
        stream.flush()
        os.fsync(stream.fileno())
    os.utime(pixel_file, (0, 0))  # Any later write changes the stamp, however coarse the clock is.

    index = {
        "spec": np.array(spec.model_dump_json()),
        "paths": np.frombuffer(os.fsencode("\0".join(paths)), np.uint8),
        "stamps": np.vstack([stamps, _read_stamp(pixel_file)]),
        "records": records,
        "set_ids": find_exact_duplicates(records["digest"], records["signature"]),
    }
    store.write(pixel_file.stem, **index)
    # Two label files can list different images of one directory. Neither supersedes the other.
    listed, others = set(paths), {name: _get_paths(old) for name, old in entries.items()}
    kept = [name for name, p in others.items() if listed.isdisjoint(p) and (root / p[0]).exists()]
    _remove_other_entries(store, [pixel_file.stem, *kept])
    return index


def _read_unchanged(
    pixel_file: Path, old: _Index, paths: Sequence[str], stamps: NDArray[np.int64], image_bytes: int
) -> Iterator[tuple[int, Any, bytes]]:
    """Yield the index, record and pixels of each unchanged file whose cached pixels are valid."""
    old_indices = {path: i for i, path in enumerate(_get_paths(old))}
    with pixel_file.open("rb") as stream:
        for i, old_index in enumerate(map(old_indices.get, paths)):
            if old_index is not None and all(old["stamps"][old_index] == stamps[i]):
                stream.seek(old_index * image_bytes)
                record, pixels = old["records"][old_index], stream.read(image_bytes)
                if zlib.crc32(pixels) == record["checksum"]:
                    yield i, record, pixels


def _get_paths(index: _Index) -> list[str]:
    return os.fsdecode(index["paths"].tobytes()).split("\0")


def _remove_other_entries(store: CacheStore, kept_names: list[str]) -> None:
    for file in store.path.iterdir():
        if file.suffix in (".pixels", ".npz") and file.name.partition(".")[0] not in kept_names:
            with suppress(PermissionError):  # Windows cannot remove a file that a job has mapped.
                file.unlink()


def _read_stamp(file: str | Path) -> tuple[int, int, int]:
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
