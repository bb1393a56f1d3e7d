"""Labels, splits and groups from the rows of label files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

from fieldguide.data.config import SPLITS, ColumnsConfig, DataConfig, Split
from fieldguide.data.findings import FindingCode
from fieldguide.data.sources.file_index import FileIndex
from fieldguide.data.sources.label_file_cells import NotLabelFileError, Row, Table, read_tables
from fieldguide.data.sources.label_file_columns import LabelFile, infer_columns, parse_group_id
from fieldguide.data.sources.listing import DirectoryNode
from fieldguide.data.sources.manifest import ManifestBuilder, Sample, SkippedFile
from fieldguide.data.sources.names import (
    find_split_in_path,
    find_split_names,
    format_names,
    normalize_name,
    parse_split_name,
)
from fieldguide.errors import UserError

_MAX_ID_COLUMNS = 32
"""Of each label file. Further columns are features, such as one for each pixel."""
_FLAG_VALUES = {"0", "1", "-1", "0.0", "1.0", "-1.0", "true", "false", "yes", "no", "x"}
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")


def open_label_files(
    root: Path, tree: DirectoryNode, paths: list[str], config: DataConfig, *, is_explicit: bool
) -> tuple[list[LabelFile], list[NotLabelFileError]]:
    """Return the tables in `paths` that name images, and an error for each of the others.

    Args:
        root: The data directory.
        tree: Its listing.
        paths: The files to try, relative to `root`.
        config: Gives `columns` and `group_by`.
        is_explicit: Whether the user named the file. Only then may it name images outside `root`.
    """
    tables, files, errors = [], [], []
    for path in paths:
        try:
            tables += [(path, table) for table in read_tables(root / path, path)]
        except NotLabelFileError as error:
            errors.append(error)
    split_by_title = find_split_names(table.title for _, table in tables)
    all_headings = set().union(*(_get_headings(table) for _, table in tables))
    for path, table in tables:
        base = path.removesuffix(Path(path).name)
        split = split_by_title.get(table.title) or find_split_in_path(path)
        images = [image for image in tree.all_images if image.startswith(base)] or tree.all_images
        if split:  # `1.jpg` is often in both `train` and `test`
            images = [image for image in images if find_split_in_path(image) == split] or images
        index = FileIndex(images, base, root if is_explicit else None)
        columns = _resolve_columns(config, all_headings - _get_headings(table) - {"none"})
        try:
            file = infer_columns(table, columns, index)
        except NotLabelFileError as error:
            errors.append(error)
        else:
            uses_paths = normalize_name(config.columns.split or "") != "none"
            files.append(replace(file, split=split, uses_path_splits=True) if uses_paths else file)
    return files, errors


def _get_headings(table: Table) -> set[str]:
    return {normalize_name(cell) for row in table.rows[:50] for cell in row.cells}


def _resolve_columns(config: DataConfig, other_headings: set[str]) -> ColumnsConfig:
    """A configured column may be in another file, as with `labels.csv` beside `patients.csv`."""
    columns = config.columns.model_dump()
    for role in ("label", "split", "group"):
        if normalize_name(columns[role] or "none") in other_headings:
            columns[role] = "none" if role == "label" else None
    if config.group_by == "none" and config.columns.group is None:
        columns["group"] = "none"  # It also turns off a column that is recognized by its name.
    return ColumnsConfig(**columns)


def select_labeled(files: list[LabelFile]) -> list[LabelFile]:
    """Return the `files` with a recognized label column, or else those with one candidate."""
    if labeled := [file for file in files if file.has_labels]:
        return labeled
    for file in files:
        if len(file.candidates) > 1:
            raise UserError(
                f"Which column of {file.name} holds the labels? Add data.columns.label= and one "
                f"of {format_names(map(file.get_name, file.candidates))}."
            )
        for column in file.candidates:
            group_column = None if file.group_column == column else file.group_column
            labeled.append(replace(file, label_column=column, group_column=group_column))
    if not labeled:
        raise UserError(f"{files[0].name} has no labels. Put them in a column named 'label'.")
    return labeled


def read_samples(files: list[LabelFile]) -> ManifestBuilder:
    """Return one sample for each image in `files`. Its label is empty if no file has labels."""
    builder = ManifestBuilder()
    for file in files:
        builder.add_finding(_describe_columns(file))
    samples: dict[str, Sample] = {}
    first_rows, conflicts = {}, {}
    for file in files:
        _check_groups(file, builder)
        for row, sample in _read_rows(file, builder):
            path = sample.path
            if (earlier := samples.setdefault(path, sample)) is sample:
                first_rows[path] = f"{file.name}, row {row.number}"
                continue
            rows = f"{first_rows[path]} and {file.name}, row {row.number}"
            labels = [earlier.label, sample.label]
            if all(labels) and normalize_name(earlier.label) != normalize_name(sample.label):
                conflicts[path] = f"{rows}: two labels, {format_names(labels)}"
            elif earlier.group and sample.group and earlier.group != sample.group:
                conflicts[path] = f"{rows}: two groups"
            splits = [split for split in SPLITS if split in (earlier.split, sample.split)]
            if len(splits) > 1:
                message = f"{rows} put {path} in two splits: it is {splits[-1]}."
                builder.add_finding(message, FindingCode.SPLITS)
            split, group = splits[-1] if splits else None, earlier.group or sample.group
            samples[path] = Sample(path, earlier.label or sample.label, split, group)
    builder.skipped += [SkippedFile(path, reason) for path, reason in conflicts.items()]
    builder.samples = [sample for path, sample in samples.items() if path not in conflicts]
    if skipped := builder.skipped:
        suffix = f" Also {len(skipped) - 1:,} more rows." if skipped[1:] else ""
        message = f"Excluded {skipped[0].path} ({skipped[0].reason}).{suffix}"
        builder.add_finding(message, FindingCode.EXCLUDED_IMAGES)
    return builder


def read_unused_columns(files: list[LabelFile], config: DataConfig) -> dict[str, dict[str, str]]:
    """Return the columns with no role that may hold group ids: each id by column name and path.

    The result is empty unless `config` leaves the groups to be inferred.
    """
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files if config.group_by == "auto" and config.columns.group is None else ():
        used = file.label_column, *file.one_hot_columns
        unused = dict.fromkeys(
            c for c in file.other_group_columns + file.candidates if c not in used
        )
        id_columns = (c for c in unused if _may_hold_ids([row.get_cell(c) for row in file.rows]))
        indices = list(islice(id_columns, _MAX_ID_COLUMNS))
        rows = list(_read_rows(file, ManifestBuilder())) if indices else []
        for index in indices:
            ids = ((sample.path, parse_group_id(row.get_cell(index))) for row, sample in rows)
            columns[file.get_name(index)].update((path, id_) for path, id_ in ids if id_)
    return dict(columns)


def _may_hold_ids(cells: list[str]) -> bool:
    values = set(cells) - {""}
    is_flag = {value.lower() for value in values} <= _FLAG_VALUES
    is_measurement = 2 * sum(bool(_FRACTION.fullmatch(value)) for value in values) > len(values)
    # Ids such as 2019.007 repeat. Group inference rejects the measurements that do too.
    has_repeats = 2 * len(values) <= len(cells) - cells.count("")
    return not is_flag and (has_repeats or not is_measurement)


def _read_rows(file: LabelFile, builder: ManifestBuilder) -> Iterator[tuple[Row, Sample]]:
    matches = [file.index.find_images(row.get_cell(file.file_column)) for row in file.rows]
    # Where names repeat between directories, a missing file must not match another of its name.
    has_repeats = any(len(images) > 1 for images in matches)
    classes = {normalize_name(c) for row in file.rows if has_repeats for c in file.get_labels(row)}
    split_example = None
    for row, images in zip(file.rows, matches, strict=True):
        if file.header and any(row.cells[len(file.header) :]):
            raise UserError(
                f"{file.name}, row {row.number} has more cells than the header. "
                "Quote values that contain the delimiter, or name every column."
            )
        cell = row.get_cell(file.file_column)
        labels = file.get_labels(row) if file.has_labels else [""]
        split = _read_split(file, row) if images and labels else None
        if len(images) > 1 and labels:
            images = (labels[0] and file.index.find_images(f"{labels[0]}/{cell}")) or images
            images = [i for i in images if split and find_split_in_path(i) == split] or images
        elif has_repeats and labels and not {"/", "\\"} & set(cell):
            images = [i for i in images if _is_consistent(i, labels[0], split, classes)]
        if len(images) == len(labels) == 1:
            if split is None and file.uses_path_splits:
                split = find_split_in_path(images[0])
                split = None if split == parse_split_name(labels[0]) else split
                split_example = images[0] if split and split != "train" else split_example
            group = parse_group_id(row.get_cell(file.group_column))
            yield row, Sample(images[0], labels[0], split, group)
        else:
            reason = f"{file.name}, row {row.number}: {_describe_problem(cell, images, labels)}"
            builder.skipped.append(SkippedFile(images[0] if len(images) == 1 else cell, reason))
    if split_example:
        message = f"Directories give the split, as in {split_example}. To ignore them, set"
        builder.add_finding(f"{message} data.columns.split=none.", FindingCode.SPLITS)


def _is_consistent(image: str, label: str, split: Split | None, classes: set[str]) -> bool:
    """Return whether the directories of `image` agree with `label`, and on being a test image."""
    directories = set(map(normalize_name, image.split("/")[:-1])) & classes
    path_split = find_split_in_path(image)
    crosses_test = split and path_split and (split == "test") != (path_split == "test")
    return not crosses_test and (not directories or normalize_name(label) in directories)


def _check_groups(file: LabelFile, builder: ManifestBuilder) -> None:
    if file.group_column is None:
        return
    groups = [parse_group_id(row.get_cell(file.group_column)) for row in file.rows]
    if not (empty_count := groups.count(None)):
        return
    row, filled_count = file.rows[groups.index(None)], len(groups) - empty_count
    problem = f"{file.name}, row {row.number} has no '{file.get_name(file.group_column)}'"
    # Merged cells name each group once. Read literally, they would split the groups.
    gap_count = sum(bool(group) and not following for group, following in pairwise(groups))
    is_merged = len(set(groups) - {None}) == filled_count or gap_count * 2 > filled_count
    if filled_count and is_merged and empty_count * 4 >= len(groups):
        raise UserError(
            f"{problem}, as with merged cells. Write the group in every row, "
            "or ignore the column with data.columns.group=none."
        )
    message = f"{problem}. Each such row ({empty_count:,} in all) is a group of its own."
    builder.add_finding(message, FindingCode.GROUPS)


def _read_split(file: LabelFile, row: Row) -> Split | None:
    if not (cell := row.get_cell(file.split_column)):
        return file.split
    if split := parse_split_name(cell):
        return split
    raise UserError(
        f"{file.name}, row {row.number}: the split '{cell}' is not train, val or test. "
        "Correct it, or ignore the column with data.columns.split=none."
    )


def _describe_problem(cell: str, images: list[str], labels: list[str]) -> str:
    if not images:
        return "the file is missing" if cell else "no file is named"
    if len(images) > 1:
        return f"the name matches several files, {format_names(images, 2)}; write its full path"
    return f"more than one label, {format_names(labels)}" if labels else "the label is empty"


def _describe_columns(file: LabelFile) -> str:
    columns = file.file_column, file.label_column, file.split_column, file.group_column
    roles = zip(("files", "labels", "splits", "groups"), columns, strict=True)
    parts = [f"{role} in column '{file.get_name(c)}'" for role, c in roles if c is not None]
    if file.one_hot_columns:
        parts.insert(1, f"labels in {len(file.one_hot_columns)} one-hot columns")
    return f"{file.name} has {', '.join(parts)}."
