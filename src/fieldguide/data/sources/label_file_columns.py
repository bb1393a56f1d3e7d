"""Infer a label file's header and the role of each column."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fieldguide.data.config import ColumnsConfig, Split
from fieldguide.data.sources.file_index import FileIndex
from fieldguide.data.sources.label_file_cells import NotLabelFileError, Row, Table
from fieldguide.data.sources.listing import IMAGE_SUFFIXES
from fieldguide.data.sources.names import (
    format_names,
    normalize_group_id,
    normalize_name,
    parse_split_name,
)
from fieldguide.errors import UserError, suggest_name


def _combine_words(words: str, suffixes: Sequence[str]) -> list[str]:
    return [word + suffix for word in words.split() for suffix in suffixes]


_ID_SUFFIXES = ("no", "nr", "num", "number", "code")
# In order of preference, without case, spaces or punctuation.
_FILE_SUFFIXES = ("path", "filename", "file", "name", "", "s", "id")
_FILE_NAMES = _combine_words("file image img photo picture", _FILE_SUFFIXES)
_FILE_NAMES += ["path", "fname", "name", "id"]
_LABEL_WORDS = "label class category target species breed diagnosis dx"
_LABEL_NAMES = _combine_words(_LABEL_WORDS, ("", "s", "es", "name", "label", "id", "index"))
# `group` comes last because it often means an arm of an experiment.
_GROUP_NAMES = [
    *_combine_words("patient subject participant", ("id", "", "name", *_ID_SUFFIXES)),
    *_combine_words("person individual animal specimen plant lesion", ("id", "", *_ID_SUFFIXES)),
    *_combine_words("site group", ("id", "", "name", *_ID_SUFFIXES)),
]
_GROUP_OR_LABEL = {"group", "plant", "animal", "person"}
_SPLIT_NAMES = ["split", "partition"]
_TRUE = {"1", "1.0", "1,0", "true", "yes", "x"}
_FALSE = {"0", "0.0", "0,0", "false", "no", ""}
_NO_GROUP = {"", "na", "n/a", "nan", "null", "-", "?", *('"', "''", "〃", "ditto")}
_FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")
_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class LabelFile:
    """A table that names images, and the role of each column. Columns are indexed from 0."""

    name: str
    index: FileIndex
    header: list[str]
    """Empty if the file has none."""
    rows: list[Row]
    file_column: int
    label_column: int | None
    one_hot_columns: list[int]
    split_column: int | None
    group_column: int | None
    candidates: list[int]
    """The columns that could hold labels, if none is recognized."""
    other_group_columns: list[int]
    """Further columns with the name of a group, which inference may add."""
    split: Split | None = None
    """The split in the name of the file, of its worksheet or of its directory."""
    uses_path_splits: bool = False
    """Whether an image's directory, such as `test`, may give its split."""

    @property
    def has_labels(self) -> bool:
        """Whether there is a label column or one-hot columns."""
        return self.label_column is not None or bool(self.one_hot_columns)

    @property
    def has_annotations(self) -> bool:
        """Whether the file gives labels, splits or groups."""
        return self.has_labels or {self.split, self.split_column, self.group_column} != {None}

    def get_labels(self, row: Row) -> list[str]:
        """Return the labels of `row`. Several are possible only with one-hot columns."""
        if self.label_column is not None:
            return [cell] if (cell := _parse_value(row.get_cell(self.label_column))) else []
        names = [self.header[c] for c in self.one_hot_columns if row.get_cell(c).lower() in _TRUE]
        return [name for name in names if name != "Unlabeled"]  # as Roboflow writes it

    def get_name(self, column: int) -> str:
        """Return the heading of `column`, or else its number from 1."""
        return (self.header[column] if column < len(self.header) else "") or str(column + 1)


def parse_group_id(cell: str) -> str | None:
    """Return the normalized id in `cell`, or None for a placeholder such as `n/a`."""
    value = cell and normalize_name(_parse_value(cell))
    return None if value in _NO_GROUP else normalize_group_id(value)


def infer_columns(table: Table, config: ColumnsConfig, index: FileIndex) -> LabelFile:
    """Return `table` with its header and the roles of its columns.

    Args:
        table: The rows.
        config: The columns that the user named. The others are inferred.
        index: The images that cells may name.

    Raises:
        NotLabelFileError: If `table` names no image, or lacks a column in `config`.
    """
    header, rows = _split_header(table, config, index)
    table, keys = replace(table, rows=rows), [_normalize_heading(name) for name in header]
    columns = range(max(len(row.cells) for row in rows))

    def find_columns(role: str, usual_names: Iterable[str]) -> list[int]:
        if (name := getattr(config, role)) is None:
            return [c for key in usual_names for c in range(len(keys)) if keys[c] == key]
        if exact := [c for c, h in enumerate(header) if normalize_name(h) == normalize_name(name)]:
            return exact
        if name.isdecimal() and int(name) - 1 in columns:
            return [int(name) - 1]
        if role != "file" and normalize_name(name) == "none":
            return []
        choices = format_names(header or (str(c + 1) for c in columns))
        advice = f"{suggest_name(name, header)} Set data.columns.{role} to one of {choices}."
        raise NotLabelFileError(f"{table.name} has no column '{name}'.", advice.lstrip())

    named_counts = ((c, _count_matches(table, c, index)) for c in find_columns("file", _FILE_NAMES))
    file, (name_count, match_count) = next((p for p in named_counts if any(p[1])), (None, (0, 0)))
    labels = find_columns("label", _LABEL_NAMES)
    if file is None:
        file = _find_file_column(table, find_columns("file", ()) or columns, index)
    elif config.file is None and not name_count:
        # The column may hold row numbers, so others that match half as many images compete.
        others = [c for c, key in enumerate(keys) if key and c not in labels]
        kind = 1 if keys[file] == "id" else 0
        others = [c for c in others if _count_matches(table, c, index)[kind] * 2 > match_count]
        file = _find_file_column(table, {file, *others}, index)
    values = {c: {row.get_cell(c).lower() for row in rows} - {""} for c in columns if c != file}
    free = [c for c in values if values[c] and (not header or keys[c : c + 1] != [""])]

    labels = [c for c in labels if c != file]
    splits = find_columns("split", _SPLIT_NAMES)
    if config.split is None:
        splits += [c for c in free if c not in labels[:1] and _is_split_column(table, c)]
    groups = find_columns("group", _GROUP_NAMES)
    free = [c for c in free if c not in splits and not (config.group and c in groups)]

    flags = [c for c in free if c < len(header) and values[c] <= _TRUE | _FALSE]
    has_text = any(c not in flags and c not in groups for c in free)
    one_hot = flags if not config.label and _is_one_hot(rows, flags, labels, has_text) else []
    label = None if one_hot else next(iter(labels), None)
    if len(labels) > 1 and keys[labels[0]] == keys[labels[1]]:
        raise UserError(f"{table.name} has two columns '{header[labels[0]]}'. Rename one.")
    groups = [c for c in groups if config.group or (c in free and c not in (label, *one_hot))]
    split, group = next(iter(splits), None), next(iter(groups), None)
    candidates = [c for c in free if c not in groups]
    candidates = candidates or [c for c in free if keys[c] in _GROUP_OR_LABEL]
    return LabelFile(
        table.name, index, header, rows, file, label, one_hot, split, group, candidates, groups[1:]
    )


def _parse_value(cell: str) -> str:
    """Return "" for a formula error, and 1 for the 1.0 that pandas writes in columns with NaN."""
    if cell in _FORMULA_ERRORS:
        return ""
    return cell[:-2] if _INTEGRAL_FLOAT.fullmatch(cell) else cell


def _normalize_heading(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(name))


def _split_header(
    table: Table, config: ColumnsConfig, index: FileIndex
) -> tuple[list[str], list[Row]]:
    rows = table.rows
    if not rows:
        raise NotLabelFileError(f"{table.name} is empty.", "It needs a row for each image.")
    file_keys = {_normalize_heading(config.file or ""), *_FILE_NAMES} - {""}
    label_keys = {_normalize_heading(config.label or ""), *_LABEL_NAMES} - {""}
    top = [set(map(_normalize_heading, row.cells[:1000])) for row in rows[:50]]
    headers = [n for n, keys in enumerate(top) if keys & file_keys and keys & label_keys]
    if not headers:
        file = _find_file_column(table, range(max(len(row.cells) for row in rows)), index)
        first = next(n for n, row in enumerate(rows) if index.find_images(row.get_cell(file)))
        above = [n for n, row in enumerate(rows[:first][:50]) if sum(map(bool, row.cells)) > 1]
        headers = [n for n in above if top[n] & (file_keys | label_keys)]
        headers = headers or [n for n in above if not _is_file_name(rows[n].get_cell(file))]
        if not headers:
            return [], rows[min([*above, first]) :]
    # Concatenated files repeat their header.
    start = next(n for n in headers if rows[n].cells == rows[headers[-1]].cells)
    header = rows[start].cells
    body = [row for row in rows[start + 1 :] if row.cells != header]
    if not body:
        raise NotLabelFileError(f"{table.name} has only a header.", "Add a row for each image.")
    return header, body


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) or any(map(str.isdigit, cell))


def _count_matches(table: Table, column: int, index: FileIndex) -> tuple[int, int]:
    """Count the non-numeric cells that name images, and all. Row numbers may match by chance."""
    cells = list(filter(index.find_images, set(table.get_column(column, _SAMPLED_ROWS))))
    if not cells and table.rows[-1].get_cell(column).lower().endswith(IMAGE_SUFFIXES):
        cells = list(filter(index.find_images, set(table.get_column(column))))
    return sum(not cell.isdecimal() for cell in cells), len(cells)


def _find_file_column(table: Table, columns: Iterable[int], index: FileIndex) -> int:
    scores = {c: counts for c in columns if any(counts := _count_matches(table, c, index))}
    if not scores:
        row = table.rows[len(table.rows) // 2]
        raise NotLabelFileError(
            f"No column of {table.name} names an image (row {row.number} has "
            f"{format_names((cell[:60] for cell in row.cells), 4)}).",
            "Put the images in or below its directory, or give the directory that contains both.",
        )
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(best) > 1 and not scores[best[0]][0] and scores[best[1]][1] > 0.9 * scores[best[0]][1]:
        raise UserError(
            f"Columns {best[0] + 1} and {best[1] + 1} of {table.name} could both name the images. "
            "Choose one with data.columns.file=."
        )
    return best[0]


def _is_split_column(table: Table, column: int) -> bool:
    """A few invalid cells are errors to report, not a reason to ignore the column."""
    splits = [parse_split_name(cell) for cell in table.get_column(column, _SAMPLED_ROWS) if cell]
    return splits.count(None) * 4 < len(splits)


def _is_one_hot(rows: list[Row], flags: list[int], labels: list[int], has_text: bool) -> bool:
    """Return whether each of `flags` is a class. One may be named like a label column."""
    if not flags or not set(labels) <= set(flags) or (len(flags) == 1 and (labels or has_text)):
        return False
    one_hot_count = sum(sum(row.get_cell(c).lower() in _TRUE for c in flags) == 1 for row in rows)
    # Beside a text column, flags are more often metadata, such as `flash` or `checked`.
    min_fraction = 1 if labels or len(flags) == 1 else 0.9 if has_text else 0.51
    return one_hot_count >= min_fraction * len(rows)
