"""The search for transformed duplicates among the images of one class."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from fieldguide.data.images.signatures import Indices, Signatures, merge_sets, split_blocks
from fieldguide.data.splitting.duplicate_alignment import ThumbnailAligner
from fieldguide.data.splitting.duplicate_candidates import OrientationIndex, WindowIndex
from fieldguide.data.splitting.duplicate_neighbors import Floats

ALWAYS_PLAUSIBLE_SET_SIZE = 16
MAX_SET_SIZE = 256
LINK = np.dtype([("source", np.int64), ("target", np.int64), ("mismatch", np.float64)])
_Comparison = Callable[[int, int, Floats, float], float]
"""From the source, the target, a warp and its correlation to a mismatch."""


def get_max_set_size(image_count: int, fraction: float = 0.5) -> int:
    """Return the size above which a set is suspect: about `fraction` of `image_count` images."""
    return min(max(ALWAYS_PLAUSIBLE_SET_SIZE, int(image_count * fraction)), MAX_SET_SIZE)


def match_transformed(signatures: Signatures, is_new: NDArray[np.bool_]) -> Indices:
    """Partition images into sets of flips, turns, rotations, crops and color changes.

    Args:
        signatures: Of run format 1 or 2, with shape (image_count, byte_count).
        is_new: Of shape (image_count,). Two images are compared only if one of them is new.

    Returns:
        For each image, the lowest index in its set, of shape (image_count,).
    """
    image_count = len(signatures)
    aligner = ThumbnailAligner(signatures)
    collector = _LinkCollector(is_new)
    collector.search(OrientationIndex(aligner.coarse_details), aligner.compare_oriented)
    collector.search(WindowIndex(aligner.coarse_thumbnails), aligner.compare_registered)

    # A set that takes up much of a class may be a chain of similar images, such as frames of a
    # fixed camera. It keeps only its strongest links, and finally none.
    links, set_ids = np.array(collector.links, LINK), collector.set_ids
    for fraction, max_mismatch in ((0.5, 1 / 8), (0.9, 1 / 128), (0.9, -np.inf)):
        is_suspect = np.bincount(set_ids)[set_ids] > get_max_set_size(image_count, fraction)
        links = links[~is_suspect[links["source"]] | (links["mismatch"] <= max_mismatch)]
        set_ids = merge_sets(np.arange(image_count), links["source"], links["target"])
    return set_ids


class _LinkCollector:
    """Verifies candidate pairs, and keeps a spanning tree of each set of duplicates."""

    def __init__(self, is_new: NDArray[np.bool_]) -> None:
        self._is_new = is_new
        self.set_ids = np.arange(len(is_new))
        self.links: list[tuple[int, int, float]] = []

    def search(self, index: OrientationIndex | WindowIndex, compare: _Comparison) -> None:
        """Search from every image, and again from each set that grew, whose members hid others."""
        sources = np.arange(len(self.set_ids))
        compared: set[tuple[int, int]] = set()
        while len(sources):
            blocks = [index.find_candidates(block, self.set_ids) for block in split_blocks(sources)]
            pair_sources, targets, scores, warps = map(np.concatenate, zip(*blocks, strict=True))
            sets = DisjointSet(self.set_ids.tolist())
            new_links = []
            for pair_index in np.argsort(-scores, kind="stable"):
                pair = source, target = int(pair_sources[pair_index]), int(targets[pair_index])
                set_pair = self.set_ids[source], self.set_ids[target]
                is_needed = self._is_new[source] or self._is_new[target]
                if not is_needed or pair in compared or sets.connected(*set_pair):
                    continue
                compared.add(pair)
                mismatch = compare(*pair, warps[pair_index], scores[pair_index])
                if mismatch <= 1:
                    sets.merge(*set_pair)
                    new_links.append((source, target, mismatch))
            self.links += new_links
            links = np.array(new_links, LINK)
            self.set_ids = merge_sets(self.set_ids, links["source"], links["target"])
            has_grown = np.isin(self.set_ids, self.set_ids[links["source"]])
            is_plausible = np.bincount(self.set_ids)[self.set_ids] <= MAX_SET_SIZE
            sources = np.flatnonzero(has_grown & is_plausible)
