"""Image signatures, and the search for exact duplicates: identical, re-encoded or resized."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Signatures = NDArray[np.uint8]
Digests = NDArray[np.bytes_]
Indices = NDArray[np.int64]

GRAY_SIZE, CHROMA_SIZE = 30, 6
GRAY = slice(0, GRAY_SIZE**2)
CHROMA = slice(GRAY.stop, GRAY.stop + 2 * CHROMA_SIZE**2)
DIMENSIONS = slice(CHROMA.stop, CHROMA.stop + 8)
THUMBNAIL_SIZE = 44
THUMBNAIL = slice(DIMENSIONS.stop, DIMENSIONS.stop + THUMBNAIL_SIZE**2)
"""For the alignment of transformed duplicates. The signatures of run format 1 end before it."""
SIGNATURE_BYTES = THUMBNAIL.stop

# In gray levels. experiments/benchmarks/duplicates.py measures the effect of these limits.
MIN_DETAIL = 1.0
MAX_RMS_ERROR = 7.0
MAX_PEAK_ERROR = 40.0
MAX_CHROMA_ERROR = 5.0
MAX_DETAIL_ERROR = 0.4
"""A fraction of the detail of the two images."""
MAX_PEAK_RATIO = 8.0
"""Encoding and resizing spread their error, so a peak above this times the RMS is content."""
SAME_SIZE_FACTOR = 0.5
"""Similar images from one source have one size, and such a duplicate has no resampling error."""

NEIGHBOR_COUNT = 8
BLOCK_SIZE = 1024


def compute_signature(image: Image.Image, original_size: tuple[int, int]) -> Signatures:
    """Summarize an L or RGB image in `SIGNATURE_BYTES` bytes.

    The parts are `GRAY`, `CHROMA`, `DIMENSIONS` (`original_size`) and `THUMBNAIL`.
    """
    # This is what `reducing_gap=4` does, but both thumbnails reuse the reduction.
    x_factor, y_factor = (max(1, length // (4 * GRAY_SIZE)) for length in image.size)
    box = (0, 0, image.width / x_factor, image.height / y_factor)
    image = image.reduce((x_factor, y_factor))
    small = image.resize((GRAY_SIZE, GRAY_SIZE), Image.Resampling.BILINEAR, box)
    values = small.convert("RGB").convert("YCbCr")
    chroma = np.asarray(values.reduce(GRAY_SIZE // CHROMA_SIZE))[..., 1:]
    dimensions = np.array(original_size, "<u4").view(np.uint8)
    # Stretched before rounding, because the detail of a sea tile is below one gray level.
    gray = image.convert("F").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, box)
    levels = np.asarray(gray) - np.asarray(gray).min()
    thumbnail = np.rint(levels * (255 / max(levels.max(), 1))).astype(np.uint8)
    return np.concatenate([np.asarray(values)[..., 0], chroma, dimensions, thumbnail], axis=None)


def find_exact_duplicates(digests: Digests, signatures: Signatures) -> Indices:
    """Return, for each image, the lowest index among its exact duplicates.

    Args:
        digests: The hash of each file, of shape (image_count,).
        signatures: Of shape (image_count, byte_count).
    """
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    set_ids: Indices = first[inverse]
    targets = queries = _select_detailed(signatures, np.sort(first))
    # An image can have more than NEIGHBOR_COUNT duplicates, so each set that grew is queried
    # again, with one representative for each set.
    while len(queries):
        left, right = _find_matches(signatures, queries, signatures, targets)
        previous, set_ids = set_ids, merge_sets(set_ids, left, right)
        queries = np.unique(set_ids[set_ids != previous])
        targets = targets[set_ids[targets] == targets]
    return set_ids


def find_known_exact_duplicates(
    digests: Digests, signatures: Signatures, known_digests: Digests, known_signatures: Signatures
) -> NDArray[np.bool_]:
    """Return a mask of shape (image_count,) of the exact duplicates of the known images.

    Each pair of arguments is as for `find_exact_duplicates`.
    """
    is_known = np.isin(digests, known_digests)
    queries = _select_detailed(signatures, np.flatnonzero(~is_known))
    targets = _select_detailed(known_signatures, np.arange(len(known_signatures)))
    is_known[_find_matches(signatures, queries, known_signatures, targets)[0]] = True
    return is_known


def merge_sets(set_ids: Indices, left: Indices, right: Indices) -> Indices:
    """Return `set_ids` with the sets of each pair `left[i]`, `right[i]` merged.

    The id of a set is its lowest index. `set_ids` has the shape (element_count,).
    """
    # SciPy's connected_components would do, but importing it takes longer than a warm start.
    set_ids = set_ids.copy()
    while (is_separate := set_ids[left] != set_ids[right]).any():
        roots = set_ids[left[is_separate]], set_ids[right[is_separate]]
        np.minimum.at(set_ids, np.maximum(*roots), np.minimum(*roots))
        while (set_ids[set_ids] != set_ids).any():
            set_ids = set_ids[set_ids]
    return set_ids


def compare_signatures(a: Signatures, b: Signatures) -> NDArray[np.bool_]:
    """Return whether `a[i]` and `b[i]`, of shape (pair_count, byte_count), are duplicates."""
    gray_a, gray_b = _get_gray(a), _get_gray(b)
    error = gray_a - gray_b
    rms_error, peak_error = _compute_rms(error), np.abs(error).max(axis=(1, 2))
    factor = np.where((a[:, DIMENSIONS] == b[:, DIMENSIONS]).all(axis=1), SAME_SIZE_FACTOR, 1)
    detail = _measure_detail((gray_a + gray_b) / 2)
    is_match: NDArray[np.bool_] = (
        (rms_error <= factor * MAX_RMS_ERROR)
        & (peak_error <= factor * MAX_PEAK_ERROR)
        & (peak_error <= MAX_PEAK_RATIO * (rms_error + 0.5))
        & (_measure_detail(error) <= factor * MAX_DETAIL_ERROR * detail)
        & (_compute_rms(a[:, CHROMA].astype(np.float32) - b[:, CHROMA]) <= MAX_CHROMA_ERROR)
    )
    return is_match


def _find_matches(
    signatures: Signatures, queries: Indices, others: Signatures, targets: Indices
) -> tuple[Indices, Indices]:
    """Return the indices of the queries and of the targets in each pair of duplicates."""
    if not len(queries) or not len(targets):
        return queries[:0], targets[:0]
    from scipy.spatial import KDTree

    tree = KDTree(np.vstack([_compute_dct(others[i]) for i in split_blocks(targets, BLOCK_SIZE)]))
    pairs = []
    for indices in split_blocks(queries, BLOCK_SIZE):
        # A duplicate is far nearer than any other image, so an approximate search finds it.
        _, nearest = tree.query(
            _compute_dct(signatures[indices]),
            NEIGHBOR_COUNT,
            eps=1,
            distance_upper_bound=MAX_RMS_ERROR,
        )
        query, rank = np.nonzero(nearest < len(targets))
        left, right = indices[query], targets[np.asarray(nearest)[query, rank]]
        is_match = compare_signatures(signatures[left], others[right])
        pairs.append(np.stack([left, right])[:, is_match])
    left, right = np.concatenate(pairs, axis=1)
    return left, right


def _compute_dct(signatures: Signatures) -> NDArray[np.float32]:
    """Return the lowest frequencies. Their distance is a lower bound of the RMS error."""
    basis = np.cos(np.outer(np.arange(5), np.arange(GRAY_SIZE) + 0.5) * np.pi / GRAY_SIZE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    coefficients = basis @ _get_gray(signatures) @ basis.T / GRAY_SIZE
    return np.asarray(coefficients.reshape(-1, 25), np.float32)


def _select_detailed(signatures: Signatures, indices: Indices) -> Indices:
    """Blank images have equal signatures, so they are duplicates only by their digests."""
    details = [_measure_detail(_get_gray(signatures[block])) for block in split_blocks(indices)]
    return indices[np.concatenate([[], *details]) >= MIN_DETAIL]


def split_blocks(indices: Indices, size: int = 256) -> list[Indices]:
    """Split `indices` into blocks of `size`, which bounds the size of temporary arrays."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _get_gray(signatures: Signatures) -> NDArray[np.float32]:
    return signatures[:, GRAY].reshape(-1, GRAY_SIZE, GRAY_SIZE).astype(np.float32)


def _measure_detail(gray: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the RMS gradient."""
    return np.hypot(_compute_rms(np.diff(gray, axis=1)), _compute_rms(np.diff(gray, axis=2)))


def _compute_rms(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.sqrt(np.square(values).mean(axis=tuple(range(1, values.ndim)))))
