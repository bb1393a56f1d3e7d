"""Build the `Audit` from the results of decoding and splitting."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fieldguide.data.audit import Audit, DuplicateRecord
from fieldguide.data.config import DataConfig, Split
from fieldguide.data.findings import Finding, FindingCode
from fieldguide.data.images.pixel_cache import DecodedImages
from fieldguide.data.images.signatures import Indices
from fieldguide.data.sources.manifest import DatasetManifest, SkippedFile
from fieldguide.data.splitting.groups import MIN_GROUPS, Grouping


def audit_data(
    manifest: DatasetManifest,
    images: DecodedImages,
    duplicates: Indices,
    grouping: Grouping,
    split_indices: dict[Split, Indices],
    config: DataConfig,
) -> Audit:
    """Return the excluded files, the sets of duplicates and the findings of a prepared data set.

    Args:
        manifest: The samples.
        images: Their decoded files.
        duplicates: For each sample, the lowest index in its set, of shape (sample_count,).
        grouping: The sample groups.
        split_indices: The sample indices of each split.
        config: The config that the split was made with.
    """
    splits = {i: split for split, indices in split_indices.items() for i in indices.tolist()}
    leaks = [
        SkippedFile(sample.path, "a duplicate or a member of its group is in a held-out split")
        for index, sample in enumerate(manifest.samples)
        if index not in splits and index not in images.unreadable
    ]
    sets = defaultdict(list)
    for index in np.flatnonzero(np.bincount(duplicates)[duplicates] > 1).tolist():
        sample = manifest.samples[index]
        record = DuplicateRecord(path=sample.path, label=sample.label, split=splits.get(index))
        sets[duplicates[index]].append(record)
    audit = Audit(
        skipped=(*manifest.skipped, *list_unreadable_files(manifest, images), *leaks),
        copies=tuple(map(tuple, sets.values())),
        group_rules=tuple(grouping.ids),
    )
    findings = (
        *manifest.findings,
        *_audit_images(manifest, images),
        *_audit_duplicates(audit, [leak.path for leak in leaks]),
        *(Finding(FindingCode.GROUPS, note) for note in grouping.notes),
        *(Finding(FindingCode.SPLITS, m) for m in _audit_splits(manifest, split_indices, config)),
    )
    return audit.model_copy(update={"findings": findings})


def list_unreadable_files(manifest: DatasetManifest, images: DecodedImages) -> list[SkippedFile]:
    """Return the path and the reason of each sample of `manifest` that `images` lacks."""
    return [SkippedFile(manifest.samples[i].path, text) for i, text in images.unreadable.items()]


def format_reasons(files: Sequence[SkippedFile]) -> str:
    """Return the first five of `files`, each as `path (reason)`."""
    return _format_first([f"{file.path} ({file.reason})" for file in files], 5)


def _audit_images(manifest: DatasetManifest, images: DecodedImages) -> Iterator[Finding]:
    if files := list_unreadable_files(manifest, images):
        message = f"Excluded {_format_count(files, 'unreadable image')}: {format_reasons(files)}."
        yield Finding(FindingCode.EXCLUDED_IMAGES, message)
    ranges = {"12-bit and 16-bit": images.spec.value_range, "Float": images.spec.float_range}
    for kind, limits in ranges.items():
        if limits:
            message = f"{kind} images are scaled from {limits[0]:g} (black) to {limits[1]:g}"
            yield Finding(FindingCode.VALUE_RANGE, f"{message} (white).")
    if paths := [manifest.samples[index].path for index in images.low_contrast]:
        yield Finding(
            FindingCode.VALUE_RANGE,
            f"That range leaves almost no contrast in {_format_count(paths, 'image')}: "
            f"{_format_first(paths)}. If the data mixes bit depths, convert it to one.",
        )


def _audit_duplicates(audit: Audit, leaked_paths: list[str]) -> Iterator[Finding]:
    if audit.copies:
        message = f"Found duplicates of {_format_count(audit.copies, 'image')}."
        yield Finding(FindingCode.DUPLICATES, f"{message} None is used in two splits.")
    if leaked_paths:
        yield Finding(
            FindingCode.EXCLUDED_IMAGES,
            f"Excluded {_format_count(leaked_paths, 'image')} with a duplicate or a group member "
            f"in a held-out split, which stays as given: {_format_first(leaked_paths)}.",
        )
    if audit.conflicts:
        by_label = ({file.label: file.path for file in files} for files in audit.conflicts)
        pairs = [" = ".join(list(paths.values())[:2]) for paths in by_label]
        message = f"Conflicting labels on {_format_count(pairs, 'image')}"
        yield Finding(FindingCode.CONFLICTING_LABELS, f"{message}: {_format_first(pairs, 2)}.")


def _audit_splits(
    manifest: DatasetManifest, indices: dict[Split, Indices], config: DataConfig
) -> Iterator[str]:
    given_splits = {sample.split for sample in manifest.samples}
    if config.folds and given_splits - {None, "train"}:
        yield f"The given splits are pooled and divided into {config.folds} folds."
    elif "val" in given_splits and "test" not in given_splits:
        yield f"No test split is given: {len(indices['test']):,} validation images serve as one."
    groups = {sample.group for sample in manifest.samples}
    if None not in groups and len(groups) < MIN_GROUPS:
        yield (
            f"With only {_format_count(list(groups), 'group')}, the splits cannot have the "
            "requested fractions. To ignore the group column, set data.columns.group=none."
        )
    if config.val_fraction > 0 and not len(indices["val"]):
        yield "No image is left for a validation set."
    for name, members in (("training", indices["train"]), ("test", indices["test"])):
        present = {manifest.samples[index].label for index in members.tolist()}
        if present and (absent := [label for label in manifest.classes if label not in present]):
            yield f"Classes with no {name} image: {_format_first(absent, 5)}."


def _format_count(items: Sequence[object], noun: str) -> str:
    return f"{len(items):,} {noun}{'' if len(items) == 1 else 's'}"


def _format_first(names: Sequence[str], max_count: int = 3) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
