"""The thumbnails of a page, encoded from the model's input pixels."""

import io
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldguide.data.dataset import PreparedDataset
from fieldguide.reports import findings

MAX_DUPLICATE_THUMBNAILS = 6
"""For one set of duplicates. The others are listed by path."""
PNG_SIGNATURE = b"\x89PNG"


def encode_image(pixels: NDArray[np.uint8], lossless: bool, max_size: int | None = None) -> bytes:
    """Encode `pixels` (H, W, C), reduced to `max_size`: as PNG if `lossless` or tiny, or JPEG."""
    image, stream = (
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels),
        io.BytesIO(),
    )
    if max_size:
        image.thumbnail((max_size, max_size))
    if lossless or image.width <= 32:
        image.save(stream, "PNG", compress_level=1)
    else:
        image.save(stream, "JPEG", quality=80, subsampling=0)
    return stream.getvalue()


class ThumbnailStore:
    """Collects encoded images of `dataset` in `images`, by path, at most `max_size` pixels wide."""

    def __init__(self, dataset: PreparedDataset, max_size: int | None = None) -> None:
        self.images: dict[str, bytes] = {}
        self._dataset, self._max_size = dataset, max_size
        self._indices = {path: index for index, path in enumerate(dataset.paths)}

    def add_groups(
        self, groups: Iterable[Sequence[str]], max_count: int, max_mb: float, lossless: bool = False
    ) -> None:
        """Add whole `groups` of paths: `max_count` at most, and none after `max_mb` megabytes."""
        byte_count = 0
        for group in islice(groups, max_count):
            for path in filter(self._indices.__contains__, group):
                if path not in self.images:
                    pixels = self._dataset.pixels[self._indices[path]]
                    self.images[path] = encode_image(pixels, lossless, self._max_size)
                byte_count += len(self.images[path])  # the page embeds each occurrence
            if byte_count > max_mb * 1e6:
                return

    def add_duplicates(self, max_count: int, max_mb: float) -> None:
        """Add the data set's sets of duplicates, conflicts first, as `add_groups` does."""
        audit = self._dataset.audit
        sets = [*audit.conflicts, *findings.find_consistent_duplicates(audit)]
        groups = ([file.path for file in files[:MAX_DUPLICATE_THUMBNAILS]] for files in sets)
        self.add_groups(groups, max_count, max_mb)


def select_thumbnails(
    dataset: PreparedDataset, predictions: findings.RecordsBySplit
) -> dict[str, bytes]:
    """Return the encoded images of `dataset` that the report on `predictions` shows, by path.

    Those to explain come first and are lossless, so the model predicts what the run recorded.
    """
    store, exemplars = ThumbnailStore(dataset), findings.find_exemplar_paths(predictions)
    to_explain = [
        [p.path] for p in findings.select_samples_to_explain(predictions, dataset.classes)
    ]
    store.add_groups(to_explain[: len(dataset.classes)], max_count=100, max_mb=1.2, lossless=True)
    store.add_groups(to_explain[len(dataset.classes) :], max_count=12, max_mb=0.5, lossless=True)
    for errors, max_count, max_mb in (
        (findings.find_errors(predictions.get("test", ())), 500, 4),
        (findings.find_suspected_label_errors(predictions), 48, 1),
    ):
        pairs = ([error.path, exemplars.get(error.predicted, "")] for error in errors)
        store.add_groups(pairs, max_count, max_mb)
    store.add_groups(([exemplars.get(c, "")] for c in dataset.classes), max_count=1000, max_mb=1.5)
    store.add_duplicates(max_count=24, max_mb=0.5)
    return store.images
