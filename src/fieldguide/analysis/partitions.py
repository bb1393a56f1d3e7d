"""The splits and sample groups of runs, whose group ids are unrelated."""

from collections.abc import Collection
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fieldguide.runs.directory import RunDirectory, report_damage

ImageKey = tuple[str, bytes]
"""A label and the digest of a file."""


class Partition:
    """The split and the sample groups that `run` stored.

    Attributes:
        images: Every image by its path, sorted by path.
        groups: The group index of each image, of shape (images,).
        is_test: Whether each image is in the test split, of shape (images,).
    """

    def __init__(self, run: RunDirectory) -> None:
        with report_damage(run):
            rows = sorted(zip(run.read_split(), run.read_fingerprints()[0].tolist(), strict=True))
        self.images = {row.path: (row.label, digest) for row, digest in rows}
        self.groups = np.unique([row.group for row, _ in rows], return_inverse=True)[1]
        self.is_test = np.array([row.split == "test" for row, _ in rows])

    def can_pool(self, other: "Partition") -> bool:
        """Return whether `other`, a split of the same images, is another fold of this partition.

        The test sets must be disjoint, and neither may divide a group that the other keeps whole.
        """
        return not (self.is_test & other.is_test).any() and not any(
            (a._find_divided_groups(b.is_test) & ~a._find_divided_groups(a.is_test)).any()
            for a, b in ((self, other), (other, self))
        )

    def _find_divided_groups(self, is_test: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(self.groups, is_test) * np.bincount(self.groups, ~is_test) > 0


def merge_partitions(partitions: Collection[Partition]) -> dict[ImageKey, int] | None:
    """Return a group id for each test image of `partitions`, or None if all are independent.

    Two images have the same id if a chain of groups, from any of the partitions, connects them.
    """
    # Imported here: it is slow to import, and most tables have no groups to merge.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    indices: dict[ImageKey, int] = {}
    edges, test_sets = [], []
    for partition in partitions:
        first_members: dict[int, int] = {}
        for image, group in zip(partition.images.values(), partition.groups.tolist(), strict=True):
            index = indices.setdefault(image, len(indices))
            edges.append((index, first_members.setdefault(group, index)))
        test_sets.append(list(compress(partition.images.values(), partition.is_test)))
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), (len(indices),) * 2)
    components = connected_components(graph, directed=False)[1].tolist()
    ids = {image: components[indices[image]] for images in test_sets for image in images}
    has_identical_files = any(len(set(images)) < len(images) for images in test_sets)
    return ids if has_identical_files or len(set(ids.values())) < len(ids) else None
