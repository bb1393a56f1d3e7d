"""The summary that `fieldguide inspect` prints, and the page that it writes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from fieldguide.data.audit import Audit
from fieldguide.data.config import SPLITS, Split
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.findings import FindingCode
from fieldguide.formatting import format_count, format_percent
from fieldguide.instantiate import StepConfig
from fieldguide.reports.page import write_page
from fieldguide.reports.thumbnails import ThumbnailStore, encode_image
from fieldguide.runs.records import Baseline

_MAX_PRINTED_CLASSES, _MAX_PRINTED_FILES, _THUMBNAIL_SIZE = 20, 10, 128


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. It displays itself in a terminal."""

    page: Path
    counts: dict[str, dict[Split, int]]
    """The number of images in use, by class and split."""
    baseline: Baseline
    sizes: Counter[tuple[int, int]]
    """The number of images by (width, height), after EXIF orientation."""
    audit: Audit

    @property
    def split_counts(self) -> dict[Split, int]:
        return {split: sum(counts[split] for counts in self.counts.values()) for split in SPLITS}

    @property
    def messages(self) -> list[str]:
        """The audit's findings, except for the one that the list of conflicts would repeat."""
        return [f.message for f in self.audit.findings if f.code != FindingCode.CONFLICTING_LABELS]

    def describe_sizes(self) -> str:
        """Return a sentence with the smallest, median and largest image size."""
        by_area = sorted(self.sizes.elements(), key=lambda size: size[0] * size[1])
        low, median, high = ("{} × {}".format(*by_area[i]) for i in (0, len(by_area) // 2, -1))
        if len(self.sizes) == 1:
            return f"All images are {low} pixels."
        return f"The images run from {low} to {high} pixels, with a median of {median}."

    def __rich_console__(self, *_: Console | ConsoleOptions) -> Iterator[RenderableType]:
        images = format_count(self.sizes.total(), "image")
        yield Text(f"{images} in {len(self.counts):,} classes", "bold")
        columns = (Column(name, justify="right") for name in (*SPLITS, "all"))
        table = Table(Column("class", overflow="fold"), *columns, box=None, pad_edge=False)
        for name, counts in list(self.counts.items())[:_MAX_PRINTED_CLASSES]:
            table.add_row(Text(name), *_format_counts(counts))
        if len(self.counts) > _MAX_PRINTED_CLASSES:
            table.add_row(f"and {len(self.counts) - _MAX_PRINTED_CLASSES:,} more")
        table.add_row("all", *_format_counts(self.split_counts), style="bold")
        yield table
        yield from map(Text, ["", *self._describe_findings()])

    def _describe_findings(self) -> Iterator[str]:
        if self.baseline.accuracy is not None:
            accuracy = format_percent(self.baseline.accuracy)
            yield f"Baseline: always answering '{self.baseline.label}' scores {accuracy}."
        yield from (self.describe_sizes(), *self.messages)
        if not self.audit.copies:
            yield "No duplicates were found."
        conflicts = [" = ".join(f"{f.path} ({f.label})" for f in s) for s in self.audit.conflicts]
        skipped = [f"{file.path}: {file.reason}" for file in self.audit.skipped]
        for heading, lines in ("Conflicting labels", conflicts), ("Skipped files", skipped):
            if lines:
                yield "\n  ".join([f"\n{heading}: {len(lines):,}", *lines[:_MAX_PRINTED_FILES]])
            if len(lines) > _MAX_PRINTED_FILES:
                yield f"  and {len(lines) - _MAX_PRINTED_FILES:,} more, on the page"
        yield f"\nPage: {self.page}"


def compute_majority_baseline(dataset: PreparedDataset) -> Baseline:
    """Return the largest training class of `dataset`, and the test accuracy of predicting it."""
    label = np.bincount(dataset.labels[dataset.split_indices["train"]]).argmax()
    correct = dataset.labels[dataset.split_indices["test"]] == label
    return Baseline(label=dataset.classes[label], accuracy=correct.mean() if len(correct) else None)


def inspect_data(
    dataset: PreparedDataset,
    augment_steps: Sequence[StepConfig],
    seed: int,
    page: Path,
    title: str | None = None,
) -> Inspection:
    """Write a page about a data set.

    Args:
        dataset: The data, as a run would get it.
        augment_steps: The augmentation to preview.
        seed: Selects the sample images and the augmentation parameters.
        page: The HTML file to write.
        title: Replaces the name of the data directory, which for an archive is a cache key.

    Returns:
        The counts, sizes and findings that the page shows.
    """
    from fieldguide.reports import figures  # matplotlib is slow to import

    labels, indices = dataset.labels, dataset.split_indices
    by_split = {s: np.bincount(labels[indices[s]], minlength=len(dataset.classes)) for s in SPLITS}
    counts = {c: {s: int(by_split[s][i]) for s in SPLITS} for i, c in enumerate(dataset.classes)}
    sizes = dataset.original_sizes[np.concatenate(list(indices.values()))]
    size_counts = Counter((width, height) for width, height in sizes.tolist())
    result = Inspection(
        page, counts, compute_majority_baseline(dataset), size_counts, dataset.audit
    )
    shuffled = np.random.default_rng(seed).permutation(indices["train"])
    previews = [(encode_image(dataset.pixels[shuffled[0]], True), dataset.paths[shuffled[0]])]
    if augment_steps:
        from fieldguide.reports.augmented import sample_augmentations  # imports torch

        previews += sample_augmentations(dataset, augment_steps, shuffled, seed)
    sample_count, shuffled_labels = min(8, max(1, 2000 // len(counts))), labels[shuffled]
    samples = {
        name: [dataset.paths[index] for index in shuffled[shuffled_labels == label][:sample_count]]
        for label, name in enumerate(dataset.classes)
    }
    store = ThumbnailStore(dataset, _THUMBNAIL_SIZE)
    store.add_groups(samples.values(), max_count=len(samples), max_mb=20)
    store.add_duplicates(max_count=500, max_mb=4)
    write_page(
        page,
        "data.html",
        title=title or dataset.root.name,
        inspection=result,
        spec=dataset.spec,
        input_size=dataset.spec.size,
        size_chart=figures.encode_figure(figures.draw_image_sizes(size_counts), "svg").decode(),
        upscaled_count=int((sizes.max(1) < dataset.spec.size).sum()),
        steps=list(augment_steps),
        previews=previews,
        samples=samples,
        thumbnails=store.images,
    )
    return result


def _format_counts(counts: dict[Split, int]) -> list[str]:
    return [f"{count:,}" for count in (*counts.values(), sum(counts.values()))]
