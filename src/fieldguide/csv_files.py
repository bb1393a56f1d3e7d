"""CSV files in which text such as `=1+1` is escaped, so that spreadsheets do not evaluate it."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from fieldguide.files import write_atomically

Cell = str | int | float | None
Row = Iterable[Cell | list[float]]
"""A list fills a column with each number. Its numbers are formatted in one call, for speed."""

# Existing apostrophes count as part of the formula, so escaping is reversible.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def escape_csv_formula(cell: Cell) -> Cell:
    """Return `cell`, with a leading apostrophe if it is text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_csv_formula(cell: str) -> str:
    """Return the text that `escape_csv_formula` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_rows(stream: TextIO, rows: Iterable[Row]) -> None:
    """Write `rows` to `stream`. Text is escaped, numbers are not, and None is an empty cell."""
    csv.writer(stream).writerows(chain.from_iterable(map(_format_cells, row)) for row in rows)


def _format_cells(cell: Cell | list[float]) -> Iterable[Cell]:
    if isinstance(cell, list):
        return ("%.7g " * len(cell) % tuple(cell)).split()
    return (escape_csv_formula(cell),)


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Row]) -> None:
    """Atomically write `header` and `rows` to `path`, as UTF-8."""
    with (
        write_atomically(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        write_rows(stream, [header])
        write_rows(stream, rows)


def read_csv(path: Path, columns: int = -1) -> Iterator[list[str]]:
    """Yield the rows of `path` below the header. Apply `unescape_csv_formula` to text cells.

    Cells after the first `columns` may stay unsplit, which saves parsing class probabilities.
    """
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as stream:
        next(csv.reader(stream))
        for line in stream:
            if '"' in line:
                yield next(csv.reader(chain([line], stream)))
            else:
                yield line.rstrip("\r\n").split(",", columns)
