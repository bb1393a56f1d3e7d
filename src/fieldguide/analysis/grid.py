"""A table as columns of text, and its rendering for the terminal and as Markdown."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from tabulate import tabulate

_COLUMN_GAP = 3
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# An underscore inside a word has no meaning in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Column(NamedTuple):
    """One column of unescaped text."""

    title: str
    cells: list[str]
    heading: str = ""
    """Above the title. It spans the adjacent columns that have the same one."""
    is_numeric: bool = True
    best_rows: Collection[int] = ()
    """The indices of the cells to mark as the best on validation."""

    def format_cells(self, escape: Callable[[str], str], best_template: str) -> list[str]:
        """Return each cell through `escape`, and the best ones through `best_template % cell`."""
        cells = enumerate(map(escape, self.cells))
        return [best_template % cell if row in self.best_rows else cell for row, cell in cells]


class Grid(NamedTuple):
    """A table in no particular format."""

    labels: list[Column]
    values: list[Column]
    notes: list[str]
    best_note: str = ""
    """What a marked cell means. Empty if there is none."""

    def list_notes(self, marker: str) -> list[str]:
        """Return the notes, after one that explains `marker` if any cell is marked."""
        return [f"{marker} {self.best_note}", *self.notes] if self.best_note else self.notes

    def split_columns(self, max_width: float) -> list[list[Column]]:
        """Return blocks of columns of at most `max_width` characters. Each repeats the labels."""
        labels, values = self.labels, self.values
        if _measure_width(labels + values) <= max_width:
            return [labels + values]
        if _measure_width(labels) > max_width * 0.6:
            numbers = [str(row + 1) for row in range(len(labels[0].cells))]
            labels, values = [Column("#", numbers)], labels + values
        blocks: list[list[Column]] = []
        for span in group_by_heading(values):
            keep_together = span[0].heading and _measure_width(labels + span) <= max_width
            for columns in [span] if keep_together else ([column] for column in span):
                if not blocks or _measure_width(blocks[-1] + columns) > max_width:
                    blocks.append(list(labels))
                blocks[-1] += columns
        return blocks


def group_by_heading(columns: list[Column]) -> list[list[Column]]:
    """Return the spans of adjacent `columns` that have the same heading."""
    return [list(span) for _, span in groupby(columns, lambda column: column.heading)]


def replace_control_characters(text: str) -> str:
    """Return `text` on one line, with a space for each control character or surrogate."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def render_terminal(grid: Grid, max_width: float, note_width: int) -> Iterator[RenderableType]:
    """Yield `grid` as tables of at most `max_width`, and its notes wrapped at `note_width`."""
    for columns in grid.split_columns(max_width):
        # rich has no column spans, so the columns under each heading are a nested table.
        table, spans = Table.grid(padding=(0, _COLUMN_GAP)), group_by_heading(columns)
        table.width = _measure_width(columns)  # or rich would truncate cells in a narrow pipe
        if any(column.heading for column in columns):
            table.add_row(*map(_render_heading, spans), style="bold")
        table.add_row(*map(_render_span, spans))
        yield from (table, "")
    wrapper = textwrap.TextWrapper(note_width, "", "  ", break_long_words=False)
    wrapper.break_on_hyphens = False
    for note in grid.list_notes("*"):
        yield Text(wrapper.fill(replace_control_characters(note)), style="dim")


def render_markdown(grid: Grid) -> str:
    """Return `grid` as a pipe table, with each note as a paragraph below it."""
    columns = grid.labels + grid.values
    table = tabulate(
        zip(*(column.format_cells(_escape_markdown, "**%s**") for column in columns), strict=True),
        [_escape_markdown(f"{column.heading} {column.title}".strip()) for column in columns],
        tablefmt="pipe",
        colalign=["right" if column.is_numeric else "left" for column in columns],
        disable_numparse=True,
    )
    return "\n\n".join([table, *map(_escape_markdown, grid.list_notes("Bold:"))]) + "\n"


def _render_heading(span: list[Column]) -> RenderableType:
    heading = Text(replace_control_characters(span[0].heading), justify="right")
    has_space = heading and heading.cell_len + 4 <= _measure_width(span)
    return Rule(heading, style="dim") if has_space else heading


def _render_span(span: list[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, width=_measure_width(span))
    for column in span:
        title = Text(replace_control_characters(column.title))
        table.add_column(title, justify="right" if column.is_numeric else "left")
    cells = (column.format_cells(replace_control_characters, "* %s") for column in span)
    for row in zip(*cells, strict=True):
        table.add_row(*map(Text, row))
    return table


def _measure_width(columns: list[Column]) -> int:
    width = 0
    for span in group_by_heading(columns):
        texts = ([c.title, *c.format_cells(replace_control_characters, "* %s")] for c in span)
        cell_width = sum(max(map(cell_len, column)) + _COLUMN_GAP for column in texts)
        width += max(cell_width, cell_len(span[0].heading) + _COLUMN_GAP)
    return width - _COLUMN_GAP


def _escape_markdown(text: str) -> str:
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", replace_control_characters(text))
    return escaped.translate(_HTML_ENTITIES)
