"""The split of a run that started in format 1, which found fewer duplicates and groups."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.config import SPLITS, Split
from fieldguide.data.images.signatures import Indices
from fieldguide.data.sources.manifest import Sample

_POSSIBLE_SPLITS: dict[Split | None, tuple[Split, ...]] = {
    None: SPLITS,
    "train": ("train", "val"),
    "val": ("val", "test"),
    "test": ("test",),
}
"""By the split that the user gave an image."""


@dataclass(frozen=True)
class StoredSplit:
    """The samples of a run, as its `split.csv` and `fingerprints.npz` record them."""

    samples: Mapping[str, tuple[str, bytes, Split]]
    """The label, digest and split of each path."""
    excluded_paths: Set[str]
    is_fold: bool
    is_finished: bool

    def restore(
        self, samples: Sequence[Sample], digests: NDArray[np.bytes_], usable: Indices
    ) -> dict[Split, Indices] | None:
        """Return the indices of each split, or None if the data or its given split changed."""
        indices: dict[Split, list[int]] = {split: [] for split in SPLITS}
        for index in usable.tolist():
            sample = samples[index]
            if sample.path in self.samples:
                label, digest, split = self.samples[sample.path]
                if (label, digest) != (sample.label, digests[index]):
                    return None
                if not self.is_fold and split not in _POSSIBLE_SPLITS[sample.split]:
                    return None
                indices[split].append(index)
            elif sample.path not in self.excluded_paths:
                return None
        if sum(map(len, indices.values())) != len(self.samples):
            return None
        return {split: np.array(members, np.int64) for split, members in indices.items()}
