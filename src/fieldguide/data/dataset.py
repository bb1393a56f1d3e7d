"""A labeled data set that is decoded, searched for duplicates and split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.audit import Audit
from fieldguide.data.config import Split
from fieldguide.data.images.spec import ImageSpec


@dataclass(frozen=True)
class PreparedDataset:
    """The first axis of each array is the sample index. Samples in no split are unused."""

    root: Path
    classes: tuple[str, ...]
    spec: ImageSpec
    paths: tuple[str, ...]
    labels: NDArray[np.int64]
    """Indices into `classes`."""
    pixels: NDArray[np.uint8]
    """Shape (sample_count, size, size, channels), memory-mapped from the cache."""
    digests: NDArray[np.bytes_]
    """A hexadecimal hash of each file's bytes."""
    signatures: NDArray[np.uint8]
    """Shape (sample_count, SIGNATURE_BYTES): the input of the search for duplicates."""
    original_sizes: NDArray[np.int64]
    """Shape (sample_count, 2): width and height after EXIF orientation."""
    groups: NDArray[np.int64]
    """Equal for the images that must stay together: duplicates, and members of one group."""
    split_indices: dict[Split, NDArray[np.int64]]
    """The sample indices of each split, in ascending order."""
    audit: Audit
    fingerprint: str
    """Changes when an image, a label or the split does, but not when the data is moved."""
    group_hashes: Sequence[bytes] = ()
    """The hashed group ids of the training and validation images."""
    has_stored_split: bool = False
    """Whether the split is that of a format 1 run with the same images and labels."""
