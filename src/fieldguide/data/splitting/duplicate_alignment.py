"""Align two thumbnails, and decide whether they show the same image.

The comparison uses the detail of each: its high frequencies divided by their local amplitude, which
changes of brightness, contrast and color hardly affect. The residual is 1 minus the correlation of
the details. Its limit grows with the amount of two-dimensional structure, because unrelated
silhouettes, digits and X-rays align well by chance, and unrelated textures do not.
"""

import math
from functools import cache

import cv2
import numpy as np

from fieldguide.data.images import signatures as layout
from fieldguide.data.images.signatures import THUMBNAIL_SIZE, Signatures, split_blocks
from fieldguide.data.splitting.duplicate_candidates import INPUT_SIZE
from fieldguide.data.splitting.duplicate_neighbors import Floats

# experiments/benchmarks/duplicates.py measures the effect of these limits.
RESIDUAL_AT_100_STRUCTURE = 0.035
STRUCTURE_EXPONENT = 2.5
MAX_RESIDUAL = 0.25
ORIENTED_STRUCTURE_FACTOR = 0.77
"""Flips and quarter turns are judged on the whole square, which has more area than the disc."""
MIN_ORIENTED_RESIDUAL = 0.012
"""Flips and quarter turns have no fitted parameter, so this close a match is never chance."""
MAX_NOISE_RESIDUAL = 0.72
"""In a faint texture, such as open sea, JPEG noise is as strong as the detail."""
MAX_NOISE_LEVEL = 0.8
"""That limit applies to pairs that differ by no more than this many gray levels (RMS)."""
FULL_NOISE_STRUCTURE = 125
NOISE_STRUCTURE_EXPONENT = 6
"""Below that structure, the limit for noise falls off with this power."""
MIN_COARSE_CORRELATION = 0.75
REFINED_MISMATCHES = (1 / 8, 4.0)
"""Outside this range, a registration at full resolution would not change the decision."""
MAX_UNREFINED_RESIDUAL = 0.6
MAX_ITERATIONS = 6
MIN_GAIN = 0.005
"""Registration stops when an iteration changes the correlation by less."""
TEMPLATE_MARGIN = 0.15
"""The fraction of the target, at each edge, that registration ignores."""
MIN_OVERLAP = 0.25
"""A fraction of the target's area."""
MAX_SCALE = 2.0

_AXIS = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - 0.5
# A rotation fills the corners, so a fitted alignment is judged within the inscribed discs.
_DISC = (np.hypot(_AXIS, _AXIS[:, None]) < 0.47).astype(np.float32)
_INNER_DISC = (np.hypot(_AXIS, _AXIS[:, None]) < 0.42).astype(np.float32)
_SQUARE = np.ones_like(_DISC)


class ThumbnailAligner:
    """Compares pairs of images.

    A mismatch is a residual divided by its limit, so a pair of duplicates has at most 1. A warp is
    an affine map of shape (2, 3) from target to source coordinates, which run from -0.5 to 0.5.

    Args:
        signatures: Of run format 1 or 2, with shape (image_count, byte_count).

    Attributes:
        coarse_thumbnails: Of shape (image_count, INPUT_SIZE, INPUT_SIZE).
        coarse_details: The detail of each of those, of the same shape.
    """

    def __init__(self, signatures: Signatures) -> None:
        self._signatures = signatures
        shape = (len(signatures), INPUT_SIZE, INPUT_SIZE)
        self.coarse_thumbnails: Floats = np.empty(shape, np.float32)
        self.coarse_details: Floats = np.empty(shape, np.float32)
        self._contrasts: list[float] = []  # in gray levels, which the stretched thumbnails lack
        for block in split_blocks(np.arange(len(signatures))):
            images, size = map(self._get_thumbnail, block), shape[1:]
            coarse = np.array([cv2.resize(i, size, interpolation=cv2.INTER_AREA) for i in images])
            self.coarse_thumbnails[block] = coarse - coarse.mean(axis=(1, 2), keepdims=True)
            self.coarse_details[block] = _extract_detail(self.coarse_thumbnails[block])
            self._contrasts += signatures[block, layout.GRAY].std(axis=1).tolist()

    def compare_oriented(self, source: int, target: int, warp: Floats, correlation: float) -> float:
        """Return the mismatch under `warp`, a flip or quarter turn with a coarse `correlation`."""
        if 1 - correlation > MAX_NOISE_RESIDUAL:
            return math.inf
        is_noise = self._measure_difference(source, target, warp) <= MAX_NOISE_LEVEL
        max_residual = MAX_NOISE_RESIDUAL if is_noise else MAX_RESIDUAL
        if 1 - correlation > max_residual:
            return math.inf
        residual, structure = self._measure_residual(source, target, warp, _SQUARE, max_residual)
        limit = _compute_limit(ORIENTED_STRUCTURE_FACTOR * structure)
        if is_noise:
            fraction = min(structure / FULL_NOISE_STRUCTURE, 1) ** NOISE_STRUCTURE_EXPONENT
            limit = max(limit, fraction * MAX_NOISE_RESIDUAL)
        return residual / max(limit, MIN_ORIENTED_RESIDUAL)

    def compare_registered(self, source: int, target: int, warp: Floats, _: float) -> float:
        """Return the mismatch after an affine registration that starts from `warp`."""
        # On intensities, since the fill of a rotation would dominate the detail around it.
        coarse = self.coarse_thumbnails
        correlation, warp = _register(coarse[source], coarse[target], warp)
        if correlation < MIN_COARSE_CORRELATION:
            return math.inf
        mismatch = self._measure_mismatch(source, target, warp, _DISC)
        if not REFINED_MISMATCHES[0] < mismatch <= REFINED_MISMATCHES[1]:
            return mismatch
        _, warp = _register(self._get_thumbnail(source), self._get_thumbnail(target), warp)
        # The fill of an expanded rotation touches the outer disc.
        refined = [self._measure_mismatch(source, target, warp, d) for d in (_DISC, _INNER_DISC)]
        return min(mismatch, *refined)

    def _measure_difference(self, source: int, target: int, warp: Floats) -> float:
        """Return the RMS difference in gray levels, after matching brightness and contrast."""
        first, second = self.coarse_thumbnails[source], self.coarse_thumbnails[target]
        matrix = _convert_to_pixels(warp, INPUT_SIZE)
        warped = cv2.warpAffine(first, matrix, first.shape, flags=cv2.WARP_INVERSE_MAP)
        norms = math.sqrt(np.vdot(first, first) * np.vdot(second, second)) + 1e-6
        unexplained = max(1 - (float(np.vdot(warped, second)) / norms) ** 2, 0)
        return max(self._contrasts[source], self._contrasts[target]) * math.sqrt(unexplained)

    def _measure_mismatch(self, source: int, target: int, warp: Floats, disc: Floats) -> float:
        scales = cv2.SVDecomp(warp[:, :2])[0].ravel()
        if scales[0] > MAX_SCALE or scales[1] < 1 / MAX_SCALE:
            return math.inf
        residual, structure = self._measure_residual(
            source, target, warp, disc, MAX_UNREFINED_RESIDUAL
        )
        return residual / _compute_limit(structure) if structure >= 1 else math.inf

    def _measure_residual(
        self, source: int, target: int, warp: Floats, region: Floats, max_residual: float
    ) -> tuple[float, float]:
        """Return the residual where `region` of both images overlaps, and the structure there.

        The structure is 0 if the residual exceeds `max_residual`.
        """
        matrix, size = _convert_to_pixels(warp, THUMBNAIL_SIZE), region.shape
        mask = region * cv2.warpAffine(region, matrix, size, flags=cv2.WARP_INVERSE_MAP)
        if (area := float(mask.sum())) < MIN_OVERLAP * mask.size:
            return 1, 0
        image, flags = self._get_thumbnail(source), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(image, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        # Normalized convolution, so that pixels outside the overlap have no influence.
        weights = mask / (_blur(mask, 2) + 1e-4)
        pair = _blur(np.array([warped, self._get_thumbnail(target)]), 0.7) * mask
        pair -= _blur(pair, 2) * weights
        energy = _blur(pair * pair, 2) * weights
        pair /= np.sqrt(energy + (0.05 / area * energy.sum(axis=(1, 2), keepdims=True) + 0.25))
        first, second = pair.reshape(2, -1)
        residual = 1 - float(first @ second) / math.sqrt((first @ first) * (second @ second) + 1e-6)
        if residual > max_residual:
            return residual, 0
        return residual, _measure_structure((pair[0] + pair[1]) / 2, mask)

    def _get_thumbnail(self, index: int) -> Floats:
        signature, size = self._signatures[index], (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        if len(signature) >= layout.THUMBNAIL.stop:
            return np.asarray(signature[layout.THUMBNAIL].reshape(size), np.float32)
        gray = signature[layout.GRAY].reshape(layout.GRAY_SIZE, -1).astype(np.float32)
        return np.asarray(cv2.resize(gray, size, interpolation=cv2.INTER_CUBIC), np.float32)


def _compute_limit(structure: float) -> float:
    limit = RESIDUAL_AT_100_STRUCTURE * math.pow(structure / 100, STRUCTURE_EXPONENT)
    return min(limit, MAX_RESIDUAL)


def _register(source: Floats, target: Floats, warp: Floats) -> tuple[float, Floats]:
    """Refine `warp` on the center of `target`. Return the correlation and the refined warp."""
    size = len(source)
    margin = round(size * TEMPLATE_MARGIN)
    matrix = _convert_to_pixels(warp, size)
    matrix[:, 2] += margin * matrix[:, :2].sum(axis=1)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, MAX_ITERATIONS, MIN_GAIN)
    template = target[margin:-margin, margin:-margin]
    try:
        correlation, refined = cv2.findTransformECC(
            template, source, matrix, cv2.MOTION_AFFINE, criteria, np.ones_like(source, np.uint8), 1
        )
    except cv2.error:  # Raised when the registration diverges.
        return 0, warp
    warp, center = np.asarray(refined, np.float32), (size - 1) / 2
    warp[:, 2] = (warp[:, 2] - center + (center - margin) * warp[:, :2].sum(axis=1)) / size
    return correlation, warp


def _convert_to_pixels(warp: Floats, size: int) -> Floats:
    center = (size - 1) / 2
    rows = [(x, y, shift * size + center * (1 - x - y)) for x, y, shift in warp.tolist()]
    return np.array(rows, np.float32)


def _extract_detail(images: Floats, sigma: float = 2.5) -> Floats:
    high_pass = images - _blur(images, sigma)
    energy = _blur(high_pass * high_pass, sigma)
    floor = 0.2 * energy.mean(axis=(-2, -1), keepdims=True) + 2
    return np.asarray(high_pass / np.sqrt(energy + floor), np.float32)


def _measure_structure(detail: Floats, mask: Floats) -> float:
    """Sum the root of the structure tensor's determinant, which is zero along a straight edge."""
    inner = mask[2:, 1:-1] * mask[:-2, 1:-1] * mask[1:-1, 2:] * mask[1:-1, :-2] / 2
    x = (detail[1:-1, 2:] - detail[1:-1, :-2]) * inner
    y = (detail[2:, 1:-1] - detail[:-2, 1:-1]) * inner
    xx, yy, xy = _blur(np.array([x * x, y * y, x * y]), 2)
    return 2 * float((np.sqrt(np.maximum(xx * yy - xy * xy, 0)) * inner).sum())


def _blur(images: Floats, sigma: float) -> Floats:
    """Blur the last two axes. At this size, two matrix products are faster than a filter."""
    kernel, transposed = _get_blur_matrices(images.shape[-1], sigma)
    return kernel @ images @ transposed


@cache
def _get_blur_matrices(size: int, sigma: float) -> tuple[Floats, Floats]:
    weights = np.exp(-0.5 * ((np.arange(size) - np.arange(size)[:, None]) / sigma) ** 2)
    weights[weights < 1e-4] = 0  # Denormal numbers are slow.
    kernel = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    return kernel, kernel.T.copy()
