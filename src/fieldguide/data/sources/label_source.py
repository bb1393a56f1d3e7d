"""Choose between class directories and label files as the source of labels, and combine them."""

from collections import defaultdict
from pathlib import Path

from fieldguide.data.config import ColumnsConfig, DataConfig
from fieldguide.data.findings import FindingCode
from fieldguide.data.sources import label_files
from fieldguide.data.sources.class_directories import ClassDirectoryReader
from fieldguide.data.sources.label_file_columns import LabelFile
from fieldguide.data.sources.listing import DirectoryNode, list_tree
from fieldguide.data.sources.manifest import ManifestBuilder, Sample
from fieldguide.data.sources.names import format_names, normalize_name
from fieldguide.errors import UserError

_MAX_LABEL_FILES = 20
"""More tables than this at one depth are per-image measurements, not labels."""
_ANNOTATION_DIRECTORIES = {"annotations", "labels", "meta", "metadata"}


def read_label_file(file: Path, config: DataConfig) -> tuple[Path, ManifestBuilder]:
    """Return the directory that paths are relative to, and the samples that `file` lists."""
    root, tree = file.parent, list_tree(file.parent)
    if not tree.all_images and tree.key in _ANNOTATION_DIRECTORIES:
        root, tree = root.parent, list_tree(root.parent)
    path = file.relative_to(root).as_posix()
    files, errors = label_files.open_label_files(root, tree, [path], config, is_explicit=True)
    if not files:
        raise errors[0]
    builder = _read_label_files(files)
    # The file may be among unrelated data, so only siblings of its images count as unlisted.
    parents = {sample.path.rpartition("/")[0] for sample in builder.samples}
    siblings = [image for image in tree.all_images if image.rpartition("/")[0] in parents]
    _exclude_unlisted(siblings, builder)
    builder.unused_columns = label_files.read_unused_columns(files, config)
    return root, builder


def read_directory(root: Path, config: DataConfig, min_classes: int) -> ManifestBuilder:
    """Return the samples below `root`, labeled by class directories or by label files in it.

    An unusable label file is an error only if there are fewer than `min_classes` classes otherwise.
    """
    tree = list_tree(root)
    ignored = [file for directory in tree.walk() for file in directory.skipped]
    example = f"{ignored[0].path or '.'} ({ignored[0].reason})" if ignored else ""
    if not tree.all_images:
        raise UserError(
            f"No images in {config.path or root}{example and f'; ignored {example}'}. Give a "
            "directory with a subdirectory of images for each class, a label file or an archive."
        )
    paths = _list_label_files(tree)
    files, errors = label_files.open_label_files(root, tree, paths, config, is_explicit=False)
    # fieldguide's own predictions have a file and a label column too.
    files = [file for file in files if not {"predicted", "confidence"} <= set(file.header)]
    if config.columns != ColumnsConfig() and not files:
        message = f"data.columns is set, but {root} has no label file. Remove the setting."
        raise errors[0] if errors else UserError(message)
    builder = _choose_source(tree, files, config)
    builder.unused_columns = label_files.read_unused_columns(files, config)
    if errors and not files and len({sample.label for sample in builder.samples}) < min_classes:
        raise errors[0]
    for error in errors[:3]:  # Without the advice, which is for a file that is meant as labels.
        builder.add_finding(f"Not used: {error.args[0]}", FindingCode.IGNORED_FILES)
    if ignored:
        builder.skipped += ignored
        suffix = f" and {len(ignored) - 1:,} more files or directories" if ignored[1:] else ""
        builder.add_finding(f"Ignored {example}{suffix}.", FindingCode.IGNORED_FILES)
    return builder


def _choose_source(
    tree: DirectoryNode, files: list[LabelFile], config: DataConfig
) -> ManifestBuilder:
    if not config.columns.label:
        try:
            builder = ClassDirectoryReader(tree, [*(config.classes or ()), *config.display_names])
        except UserError:
            if not files:
                raise
        else:
            if not files:
                return builder
            if len({sample.label for sample in builder.samples}) > 1:
                return _combine_sources(builder, files)
    from_files = _read_label_files(files)
    _exclude_unlisted(tree.all_images, from_files)
    return from_files


def _combine_sources(builder: ManifestBuilder, files: list[LabelFile]) -> ManifestBuilder:
    """Label files beside class directories add splits and groups, and must agree on labels."""
    unused = [file.name for file in files if file.candidates and not file.has_labels]
    advice = f" To use {format_names(unused)}, set data.columns.label." if unused else ""
    builder.add_finding(f"The labels are the directory names.{advice}")
    files = [file for file in files if file.has_annotations]
    listed = label_files.read_samples(files)
    labels = {sample.path: sample.label for sample in listed.samples}
    if not _is_renaming({(s.label, labels[s.path]) for s in builder.samples if labels.get(s.path)}):
        file = next(file for file in files if file.has_labels)
        column = None if file.label_column is None else file.get_name(file.label_column)
        fix = f"add data.columns.label={column}" if column else "give it as DATA"
        raise UserError(
            f"The class directories and {file.name} label the images differently. "
            f"To use the label file, {fix}; to use the directories, move the file away."
        )
    return _add_annotations(builder, listed, files)


def _add_annotations(
    builder: ManifestBuilder, listed: ManifestBuilder, files: list[LabelFile]
) -> ManifestBuilder:
    """Add the splits and groups of `listed` to `builder`. Exclude a sample that might leak."""
    by_path = {sample.path: sample for sample in listed.samples}
    invalid = {file.path for file in listed.skipped} - set(by_path)
    group_files = [file.name for file in files if file.group_column is not None]
    unlisted = (s for s in builder.samples if s.path not in by_path and s.path not in invalid)
    training = (s for s in unlisted if s.split in (None, "train")) if group_files else ()
    ungrouped = [sample.path for sample in training if not sample.group]
    if len(ungrouped) * 2 > len(builder.samples):
        cause = f" ({listed.skipped[0].reason})" if listed.skipped else ""
        raise UserError(
            f"{group_files[0]} gives no group for {len(ungrouped):,} images, such as {ungrouped[0]}"
            f"{cause}. Give each image a row, or ignore the groups with data.columns.group=none."
        )
    excluded = invalid.union(ungrouped)
    builder.samples = [
        Sample(s.path, s.label, row.split or s.split, row.group or s.group) if row else s
        for s in builder.samples
        if s.path not in excluded
        for row in [by_path.get(s.path)]
    ]
    builder.skipped += listed.skipped
    builder.findings += listed.findings
    builder.exclude_images(ungrouped, f"no row of {format_names(group_files)} gives its group")
    return builder


def _is_renaming(pairs: set[tuple[str, str]]) -> bool:
    """Return whether the (directory name, label) `pairs` are one-to-one and swap no names."""
    pairs = {(normalize_name(name), normalize_name(label)) for name, label in pairs}
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    is_swapped = any(label != name and label in names for name, label in pairs)
    return len(pairs) == len(names) == len(labels) and not is_swapped


def _list_label_files(tree: DirectoryNode) -> list[str]:
    by_depth: dict[int, list[str]] = defaultdict(list)
    for directory in tree.walk():
        by_depth[directory.prefix.count("/")] += directory.label_files
    paths = [p for level in by_depth.values() if len(level) <= _MAX_LABEL_FILES for p in level]
    # Kaggle's sample_submission.csv gives the test images placeholder labels.
    return [path for path in paths if "submission" not in Path(path).name.lower()]


def _read_label_files(files: list[LabelFile]) -> ManifestBuilder:
    """Files without labels may still give the splits or the groups."""
    labeled = label_files.select_labeled(files)
    others = [file for file in files if all(file.name != other.name for other in labeled)]
    builder = label_files.read_samples(labeled)
    if unused := format_names(file.name for file in others if not file.has_annotations):
        builder.add_finding(f"No label, split or group column is recognized in {unused}.")
    others = [file for file in others if file.has_annotations]
    return _add_annotations(builder, label_files.read_samples(others), others)


def _exclude_unlisted(images: list[str], builder: ManifestBuilder) -> None:
    listed = {sample.path for sample in builder.samples} | {file.path for file in builder.skipped}
    unlisted = [image for image in images if image not in listed]
    builder.exclude_images(unlisted, "no row of the label file names it")
