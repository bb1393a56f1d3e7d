"""Read a CSV, TSV or xlsx file as rows of text."""

import csv
import io
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fieldguide.errors import UserError

MAX_BYTES = 256 * 2**20
MAX_WORKBOOK_BYTES = 2**30
"""Decompressed: XML is several times larger than CSV."""
MAX_ROWS = 2_000_000
MAX_CELLS = 50_000_000

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class NotLabelFileError(UserError):
    """The file may have another purpose, so a directory that contains it is still usable."""


@dataclass(frozen=True, slots=True)
class Row:
    """The cells of a row, and its number from 1 as in a spreadsheet."""

    number: int
    cells: list[str]

    def get_cell(self, column: int | None) -> str:
        """Return the cell in `column`, or "" if there is none."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """A text file or a worksheet."""

    name: str
    """The name in messages."""
    title: str
    """The name of the file without its extension, or of one of several worksheets."""
    rows: list[Row]
    """Empty rows are omitted."""

    def get_column(self, column: int, max_count: int = sys.maxsize) -> list[str]:
        """Return the cells of `column`, in up to `max_count` evenly spaced rows."""
        return [row.get_cell(column) for row in self.rows[:: len(self.rows) // max_count + 1]]


def read_tables(file: Path, name: str) -> list[Table]:
    """Return a table for each visible worksheet of `file`, or one for text, called `name`."""
    try:
        _check_limit(name, file.stat().st_size, MAX_BYTES, "bytes")
        if zipfile.is_zipfile(file):
            return _read_workbook(file, name)
        return [Table(name, file.stem, _read_text(file.read_bytes(), name))]
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from error


def _read_text(raw: bytes, name: str) -> list[Row]:
    from charset_normalizer import from_bytes

    _check_limit(name, max(raw.count(b"\n"), raw.count(b"\r")), MAX_ROWS, "rows")
    _check_limit(name, max(map(raw.count, b",;\t|")), MAX_CELLS, "cells")
    # File names are not natural language, so the order of _ENCODINGS decides, not the score.
    decodings = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=10)
    decoded = min(decodings, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if decoded is None:
        raise UserError(f"{name} is not text or a valid workbook. Save it as xlsx or CSV UTF-8.")
    text = str(decoded)
    # The added empty line comes back as an empty row, unless a quote is unclosed.
    lines = io.StringIO(text + "\n\n", newline="")
    rows: list[list[str]] = []
    try:
        rows += csv.reader(lines, delimiter=_detect_delimiter(text), skipinitialspace=True)
    except csv.Error:
        rows.append(["too long"])
    if rows[-1]:
        raise UserError(f'{name}, row {len(rows)}: a quote (") is never closed.')
    return _number_rows(rows)


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that splits the most lines into an equal number of cells."""
    lines = text[:50_000].splitlines()[:200]

    def count_consistent_lines(delimiter: str) -> int:
        rows = (next(csv.reader([line], delimiter=delimiter), []) for line in lines)
        return max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)

    # The comma comes last because it also occurs inside cells.
    return max("\t;|,", key=count_consistent_lines)


def _read_workbook(file: Path, name: str) -> list[Table]:
    import openpyxl

    try:
        with zipfile.ZipFile(file) as zip_file:
            size = sum(member.file_size for member in zip_file.infolist())
        _check_limit(name, size, MAX_WORKBOOK_BYTES, "decompressed bytes")
        with (
            warnings.catch_warnings(action="ignore"),
            file.open("rb") as stream,
            closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as workbook,
        ):
            tables = []
            for worksheet in (w for w in workbook.worksheets if w.sheet_state == "visible"):
                worksheet.reset_dimensions()  # some programs record them wrongly
                rows = _read_worksheet(worksheet.iter_rows(values_only=True), name)
                tables.append(Table(f"{name} [{worksheet.title}]", worksheet.title, rows))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl propagates the errors of its zip and XML readers
        raise UserError(f"{name} is damaged or not xlsx. Save it again as xlsx or CSV.") from error
    return [Table(name, file.stem, tables[0].rows)] if len(tables) == 1 else tables


def _read_worksheet(values: Iterable[tuple[object, ...]], name: str) -> list[Row]:
    rows: list[list[str]] = []
    cell_count = 0
    for cells in values:
        cell_count += len(cells)
        _check_limit(name, cell_count, MAX_CELLS, "cells")
        _check_limit(name, len(rows), MAX_ROWS, "rows")
        rows.append(["" if cell is None else str(cell) for cell in cells])
    filled = _number_rows(rows)
    width = max((len(row.cells) for row in filled), default=0)
    _check_limit(name, width * len(filled), MAX_CELLS, "cells")
    for row in filled:
        row.cells.extend([""] * (width - len(row.cells)))
    return filled


def _number_rows(rows: list[list[str]]) -> list[Row]:
    for cells in rows:
        cells[:] = [cell.strip().strip("\0\ufeff\u200b") for cell in cells]
    return [Row(number, cells) for number, cells in enumerate(rows, 1) if any(cells)]


def _check_limit(name: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise NotLabelFileError(
            f"{name} is over the limit of {limit:,} {unit} for a label file.",
            "Save a CSV with only the rows and columns that are needed.",
        )
