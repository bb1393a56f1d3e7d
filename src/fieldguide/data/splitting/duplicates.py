"""Sets of duplicates: identical, resized or transformed images, and Roboflow exports."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.images.pixel_cache import DecodedImages
from fieldguide.data.images.signatures import (
    Indices,
    Signatures,
    find_known_exact_duplicates,
    merge_sets,
)
from fieldguide.terminal import show_progress

SEARCH_VERSION = 5
"""Part of the cache key. Increment it when the search gives other results."""
UNKNOWN_LABEL = -1
ROBOFLOW_SEPARATOR = ".rf."
MAX_FILES_PER_ROBOFLOW_NAME = 50
"""A name with more files is a generic one, such as `images.jpg`, of many source photos."""


def find_duplicates(images: DecodedImages, paths: Sequence[str], labels: Indices) -> Indices:
    """Partition `images` into sets of duplicates. The result is cached.

    Identical and resized images are duplicates under any labels. Transformed images, and files
    that have one name before `.rf.`, are duplicates within one label. Across labels, both the name
    and the images must match. The result depends neither on the model's input nor on the
    numbering of the classes. Unreadable images have no duplicates.

    Args:
        images: The decoded files.
        paths: The path of each image.
        labels: The class index of each image, of shape (image_count,).

    Returns:
        For each image, the lowest index in its set, of shape (image_count,).
    """
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    canonical_labels = np.where(labels == UNKNOWN_LABEL, UNKNOWN_LABEL, first_indices[inverse])
    key = f"duplicates {SEARCH_VERSION} {list(paths)!a}".encode() + canonical_labels.tobytes()
    name = f"{images.entry_name}.{hashlib.sha256(images.digests.tobytes() + key).hexdigest()[:20]}"
    with images.store.lock():
        if cached := images.store.read(name):
            return cached["set_ids"]
        set_ids = _search_sets(images, paths, labels, len(labels))
        images.store.write(name, set_ids=set_ids)
    return set_ids


def find_known_duplicates(
    images: DecodedImages,
    paths: Sequence[str],
    labels: Indices,
    known_digests: NDArray[np.bytes_],
    known_signatures: Signatures,
    known_paths: Sequence[str],
    known_labels: Indices,
) -> NDArray[np.bool_]:
    """Find the images that duplicate a known image, by the rules of `find_duplicates`.

    Args:
        images: The decoded files.
        paths: The path of each image.
        labels: The class index of each image, of shape (image_count,). An image with the label
            -1, an unknown class, is matched only with identical and resized images.
        known_digests: The stored `DecodedImages.digests`, of shape (known_count,).
        known_signatures: The stored `DecodedImages.signatures` of run format 1 or 2, of shape
            (known_count, byte_count).
        known_paths: The path of each known image.
        known_labels: The class index of each known image, numbered as in `labels`.

    Returns:
        A mask of shape (image_count,).
    """
    image_count, known_count = len(labels), len(known_labels)
    if not known_count:
        return np.zeros(image_count, bool)
    digests, signatures = images.digests, images.signatures[:, : known_signatures.shape[1]]
    combined = replace(
        images,
        exact_set_ids=np.concatenate([images.exact_set_ids, image_count + np.arange(known_count)]),
        digests=np.concatenate([digests, known_digests]),
        signatures=np.concatenate([signatures, known_signatures]),
    )
    all_labels = np.concatenate([labels, known_labels])
    set_ids = _search_sets(combined, [*paths, *known_paths], all_labels, image_count)
    is_exact = find_known_exact_duplicates(digests, signatures, known_digests, known_signatures)
    new_ids, known_ids = np.split(set_ids, [image_count])
    return np.isin(new_ids, np.concatenate([new_ids[is_exact], known_ids]))


def _search_sets(
    images: DecodedImages, paths: Sequence[str], labels: Indices, new_count: int
) -> Indices:
    """Merge the exact duplicates by name and by content. Each pair has an index < `new_count`."""
    # OpenCV and SciPy take longer to import than a start from the cache takes.
    from fieldguide.data.splitting.duplicate_search import get_max_set_size, match_transformed

    set_ids, unreadable = images.exact_set_ids.copy(), list(images.unreadable)
    set_ids[unreadable] = unreadable  # Their digests are all empty, and so equal.
    names, is_new = list(map(_get_roboflow_name, paths)), np.arange(len(labels)) < new_count
    # In the order of their content, so that neither file names nor class names affect the result.
    ordered = np.argsort(images.digests, kind="stable")
    ordered = ordered[(labels[ordered] != UNKNOWN_LABEL) & ~np.isin(ordered, unreadable)]
    classes = list(_partition(ordered, labels.tolist()))
    pairs = [np.zeros((2, 0), np.int64)]
    for class_indices in classes:
        max_size = min(get_max_set_size(len(class_indices)), MAX_FILES_PER_ROBOFLOW_NAME)
        for indices in _partition(class_indices, names):
            if len(indices) <= max_size:
                pairs.append(np.stack([indices, np.roll(indices, 1)]))
    # Each class may have its own `1.jpg`, so across labels a name only selects what to compare.
    common_names = [indices for indices in _partition(ordered, names) if np.ptp(labels[indices])]
    searches = [indices for indices in (*classes, *common_names) if is_new[indices].any()]
    with show_progress("Finding duplicates", sum(map(len, searches))) as advance:
        for indices in searches:
            distinct = indices[np.sort(np.unique(set_ids[indices], return_index=True)[1])]
            matches = match_transformed(images.signatures[distinct], is_new[distinct])
            pairs.append(np.stack([distinct, distinct[matches]]))
            advance(len(indices))
    return merge_sets(set_ids, *np.concatenate(pairs, axis=1))


def _get_roboflow_name(path: str) -> str | None:
    name, separator, _ = PurePosixPath(path).name.rpartition(ROBOFLOW_SEPARATOR)
    # A set that was exported twice has two separators, as in `a_jpg.rf.1f_jpg.rf.2e.jpg`.
    return name.partition(ROBOFLOW_SEPARATOR)[0] if separator and name else None


def _partition(indices: Indices, keys: Sequence[int | str | None]) -> Iterator[Indices]:
    """Yield, for each key but None that several of `indices` have, those indices in order."""
    members = defaultdict(list)
    for index in indices.tolist():
        members[keys[index]].append(index)
    members.pop(None, None)
    return (np.array(indices) for indices in members.values() if len(indices) > 1)
