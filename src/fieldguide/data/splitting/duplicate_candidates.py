"""Retrieve the pairs of thumbnails that may be transformed duplicates, with their rough alignment.

A window is a disc in a thumbnail, described by its lowest Fourier-Bessel coefficients. Rotation
only shifts the phases of those, and a flip conjugates them. Each window on a grid in a source image
looks up the target image whose central window is most similar. Coordinates run from -0.5 to 0.5.
"""

from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fieldguide.data.images.signatures import Indices
from fieldguide.data.splitting.duplicate_neighbors import Floats, NeighborIndex, normalize

Coefficients = NDArray[np.complex64]

INPUT_SIZE = 22
CENTRAL_RADIUS = 0.4
# For each radius of a window, relative to the central one, the largest shift in grid steps.
GRID = {1.0: 3, 0.88: 2, 0.79: 3, 0.7: 0}
# The same for crops that narrow mainly one axis, by their relative width and height.
STRIP_GRID = {(0.75, 0.98): 2, (0.64, 0.96): 3}
GRID_STEP = 0.055
STRETCH = 0.16
# In radians per window radius. The lookup omits the highest, which misalignment changes most.
MAX_FREQUENCY = 14.0
MAX_LOOKUP_FREQUENCY = 12.0
WHITENING = 0.5
"""Coefficients are weighted by this power of their frequency, as photos lack high ones."""
ANGLE_COUNT = 48
CANDIDATES_PER_SOURCE = 2


class Candidates(NamedTuple):
    """Pairs of images. The first axis of each array is the pair."""

    sources: Indices
    targets: Indices
    correlations: Floats
    warps: Floats
    """Affine maps from target coordinates to source coordinates, of shape (pair_count, 2, 3)."""


class OrientationIndex:
    """Retrieves flips and quarter turns of whole images, by their normalized detail.

    Args:
        details: Images with a mean of about zero, of shape (image_count, size, size).
    """

    def __init__(self, details: Floats) -> None:
        self._details = normalize(details.reshape(len(details), -1)).reshape(details.shape)
        self._index = NeighborIndex(self._details.reshape(len(details), -1))

    def find_candidates(self, sources: Indices, set_ids: Indices) -> Candidates:
        """Return the best target for each of `sources`, outside its own set in `set_ids`."""
        details = self._details[sources]
        turned = [np.rot90(details, turns, (1, 2)) for turns in range(4)]
        queries = np.stack([*turned, *(images[:, ::-1] for images in turned)], axis=1)
        nearest, similarities = self._index.find_nearest(
            queries.reshape(8 * len(sources), -1), np.repeat(set_ids[sources], 8), set_ids
        )
        orientations = similarities.reshape(-1, 8).argmax(axis=1)
        best = 8 * np.arange(len(sources)) + orientations
        is_flipped, turns = np.divmod(orientations, 4)
        warps = _build_warps(_get_windows()[:1], turns * np.pi / 2, is_flipped)
        return Candidates(sources, nearest[best], similarities[best], warps.round())


class WindowIndex:
    """Retrieves rotations and crops: the targets whose central window a source may contain.

    Args:
        thumbnails: Gray images of shape (image_count, INPUT_SIZE, INPUT_SIZE).
    """

    def __init__(self, thumbnails: Floats) -> None:
        self._thumbnails = thumbnails
        self._coefficients = _describe_windows(thumbnails, 1)
        self._index = NeighborIndex(_compute_invariants(self._coefficients))

    def find_candidates(self, sources: Indices, set_ids: Indices) -> Candidates:
        """Return the best targets for each of `sources`, outside its own set in `set_ids`."""
        windows = _get_windows()
        coefficients = _describe_windows(self._thumbnails[sources], len(windows))
        nearest, similarities = self._index.find_nearest(
            _compute_invariants(coefficients), np.repeat(set_ids[sources], len(windows)), set_ids
        )
        correlations = _correlate_orientations(coefficients, self._coefficients[nearest])
        orientations = correlations.argmax(axis=1)
        best = correlations[np.arange(len(nearest)), orientations]

        remaining = np.where(np.isfinite(similarities), best, -1).reshape(len(sources), -1)
        selected = []
        for _ in range(CANDIDATES_PER_SOURCE):
            queries = len(windows) * np.arange(len(sources)) + remaining.argmax(axis=1)
            selected.append(queries[remaining.max(axis=1) > 0])
            remaining[nearest.reshape(remaining.shape) == nearest[queries, None]] = -1
        kept = np.concatenate(selected)
        source_indices, window_indices = np.divmod(kept, len(windows))
        is_flipped, steps = np.divmod(orientations[kept], ANGLE_COUNT)
        warps = _build_warps(windows[window_indices], steps * 2 * np.pi / ANGLE_COUNT, is_flipped)
        return Candidates(sources[source_indices], nearest[kept], best[kept], warps)


@cache
def _get_windows() -> Floats:
    """Affine maps from the central window to each window, of shape (window_count, 2, 3)."""
    windows = [
        [[scale, 0, x * GRID_STEP], [0, scale, y * GRID_STEP]]
        for scale, limit in GRID.items()
        for x in sorted(range(-limit, limit + 1), key=abs)
        for y in sorted(range(-limit, limit + 1), key=abs)
        if x**2 + y**2 <= limit * (limit + 1)
    ]
    for (width, height), limit in STRIP_GRID.items():
        for shift in GRID_STEP * np.arange(-limit, limit + 1):
            windows += [[[width, 0, shift], [0, height, 0]], [[height, 0, 0], [0, width, shift]]]
    # Thumbnails are square, so the rotation of an oblong image also stretches its thumbnail.
    directions = np.exp(2j * np.pi * np.arange(8) / 8)
    windows += [
        [[scale * (1 + z.real), scale * z.imag, 0], [scale * z.imag, scale * (1 - z.real), 0]]
        for scale in GRID
        for z in STRETCH * directions
    ]
    return np.array(windows, np.float32)


@cache
def _get_harmonics() -> tuple[Indices, Floats]:
    """Return the angular order and the frequency of each coefficient."""
    zeros = np.array([special.jn_zeros(order, 6) for order in range(int(MAX_FREQUENCY))])
    is_kept = zeros <= MAX_FREQUENCY
    is_kept[0, 0] = False  # This one measures the mean brightness.
    return np.nonzero(is_kept)[0], zeros[is_kept].astype(np.float32)


@cache
def _get_projection() -> Floats:
    """Return the linear map from pixels to the real and imaginary parts of all coefficients."""
    orders, frequencies = _get_harmonics()
    windows = _get_windows()
    axis = (np.arange(INPUT_SIZE) + 0.5) / INPUT_SIZE - 0.5
    points = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    x, y = np.linalg.solve(windows[..., :2], points - windows[..., 2:]).transpose(1, 2, 0)
    offsets = (x + 1j * y) / CENTRAL_RADIUS
    distances = np.minimum(np.abs(offsets), 1)[..., None]
    radii = np.linspace(0, 1, 256)
    profiles = special.jv(orders, frequencies * radii[:, None])
    profiles *= frequencies**WHITENING / np.abs(special.jv(orders + 1, frequencies))
    radial = profiles[np.rint(distances[..., 0] * 255).astype(int)]
    basis = radial * np.exp(-1j * orders * np.angle(offsets)[..., None])
    taper = 1 - distances**2
    basis -= taper * basis.sum(axis=0) / taper.sum(axis=0)  # Ignore any brightness offset.
    basis[..., orders > 0] *= np.sqrt(2)  # These represent the negative orders too.
    return np.ascontiguousarray(basis, np.complex64).view(np.float32).reshape(INPUT_SIZE**2, -1)


def _describe_windows(thumbnails: Floats, window_count: int) -> Coefficients:
    """Return unit vectors of shape (image_count * window_count, coefficient_count)."""
    width = 2 * len(_get_harmonics()[0])
    parts = thumbnails.reshape(len(thumbnails), -1) @ _get_projection()[:, : window_count * width]
    return normalize(parts.reshape(-1, width)).view(np.complex64)


def _compute_invariants(coefficients: Coefficients) -> Floats:
    """Unit vectors that neither rotations nor flips change: each order's scaled Gram matrix."""
    orders, frequencies = _get_harmonics()
    is_used = frequencies <= MAX_LOOKUP_FREQUENCY
    real, imaginary = coefficients.real.T.copy(), coefficients.imag.T.copy()
    features = [real[is_used & (orders == 0)]]
    for order in range(1, orders[is_used].max() + 1):
        indices = np.flatnonzero(is_used & (orders == order))
        first, second = np.array(list(combinations_with_replacement(indices, 2))).T
        gram = real[first] * real[second] + imaginary[first] * imaginary[second]
        norm = np.sqrt(gram[first == second].sum(axis=0) + 1e-12)
        gram[first != second] *= np.sqrt(2)
        features.append(gram / norm)
    return normalize(np.concatenate(features).T)


def _correlate_orientations(sources: Coefficients, targets: Coefficients) -> Floats:
    """Return correlations of shape (pair_count, 2 * ANGLE_COUNT); the second half is flipped."""
    angles = np.arange(ANGLE_COUNT) * 2 * np.pi / ANGLE_COUNT
    phases = _get_harmonics()[0][:, None] * angles
    waves = np.stack([np.cos(phases), -np.sin(phases)], axis=1).reshape(-1, ANGLE_COUNT)
    products = np.stack([sources * targets.conj(), sources * targets], axis=1).view(np.float32)
    correlations = products.reshape(-1, len(waves)) @ waves.astype(np.float32)
    return correlations.reshape(len(sources), -1)


def _build_warps(windows: Floats, angles: NDArray[np.floating], is_flipped: Indices) -> Floats:
    rotation = np.exp(1j * angles)
    columns = np.stack([rotation, 1j * rotation * (1 - 2 * is_flipped)], axis=1)
    linear = windows[..., :2] @ np.stack([columns.real, columns.imag], axis=1)
    shifts = np.broadcast_to(windows[..., 2:], (len(angles), 2, 1))
    return np.concatenate([linear, shifts], axis=2, dtype=np.float32)
