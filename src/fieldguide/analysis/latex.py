"""A grid as LaTeX that needs only booktabs."""

import re
import unicodedata
from collections.abc import Iterator

from pylatexenc.latexencode import unicode_to_latex

from fieldguide.analysis.grid import Column, Grid, group_by_heading, replace_control_characters

# A page's capacity in \footnotesize. A tabular cannot break, so a larger table becomes several.
_PAGE_WIDTH, _PAGE_ROW_COUNT = 100, 50
# For other characters, pylatexenc's macros can need a font encoding or a package.
_SUPPORTED = re.compile("[ -~\xa0ßæÆœŒøØłŁıα-ω×−°µ—‘’“”]")  # noqa: RUF001
_REPLACEMENTS = {
    # Braces keep these from being parsed as arguments of a preceding `\\`.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"\\texttt{{\\char{ord(character)}}}" for character in '"`'},
    **{"|": "$|$", "±": r"$\pm$", "–": "--"},
}
_LIGATURE = re.compile(r"(?<=[-',])(?=[-',])")
# pylatexenc lacks letters with two accents, as in Vietnamese.
_COMBINING_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327"
_ACCENT_MACROS = dict(zip(_COMBINING_MARKS, "`'^~=u.\"rHvdc", strict=True))


def render_latex(grid: Grid) -> str:
    """Return `grid` as one or more `tabular` environments, with its notes below."""
    rows, lines = range(len(grid.labels[0].cells)), [r"% Needs \usepackage{booktabs}."]
    if len(rows) > _PAGE_ROW_COUNT:
        lines.append("% Longer than a page: \\input it outside a float, which would cut it off.")
    lines.append(r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}")
    for columns in grid.split_columns(_PAGE_WIDTH):
        cells = (column.format_cells(escape_latex, r"\textbf{%s}") for column in columns)
        body = [" & ".join(row) + r" \\" for row in zip(*cells, strict=True)]
        for start in rows[::_PAGE_ROW_COUNT]:
            lines += [*_render_header(columns), *body[start : start + _PAGE_ROW_COUNT]]
            lines += [r"\bottomrule", r"\end{tabular}\par\smallskip"]
    lines += [rf"\noindent {escape_latex(note)}\par" for note in grid.list_notes("Bold:")]
    return "\n".join([*lines, r"\endgroup", ""])


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` literally, and compiles without any package."""
    parts = _LIGATURE.split(unicodedata.normalize("NFC", replace_control_characters(text)))
    return "{}".join("".join(map(_escape_character, part)) for part in parts)


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS or _SUPPORTED.match(character):
        return _REPLACEMENTS.get(character) or str(unicode_to_latex(character))
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if marks and letter.isascii() and all(mark in _ACCENT_MACROS for mark in marks):
        for mark in reversed(marks):  # TeX puts an accent above only on a bare letter
            letter = f"\\{_ACCENT_MACROS[mark]}{{{letter}}}"
        return letter
    # pdflatex fails on a character that it has no font for. LuaLaTeX and XeLaTeX accept any.
    return rf"\ifdefined\Umathchar {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"


def _render_header(columns: list[Column]) -> Iterator[str]:
    yield rf"\noindent\begin{{tabular}}{{{''.join('r' if c.is_numeric else 'l' for c in columns)}}}"
    yield r"\toprule"
    if any(column.heading for column in columns):
        headings, rules, end = [], "", 0
        for span in group_by_heading(columns):
            start, end = end + 1, end + len(span)
            headings.append(rf"\multicolumn{{{len(span)}}}{{c}}{{{escape_latex(span[0].heading)}}}")
            rules += rf"\cmidrule(lr){{{start}-{end}}}" if span[0].heading else ""
        yield from (" & ".join(headings) + r" \\", rules)
    yield " & ".join(escape_latex(column.title) for column in columns) + r" \\"
    yield r"\midrule"
