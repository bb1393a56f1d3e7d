import html
import io
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from fieldguide.analysis.tables import table
from fieldguide.csv_files import read_csv, unescape_csv_formula
from fieldguide.errors import UserError

NAMES = (
    *("Acer_Mono", "R&D 50%", "[x]", "*y*", "<b>", "=1+1", "a|b", "$x^2$", "_u_", "[a](b)"),
    *("#{~}\\", "`c`", "&amp;", 'a--b "q"', "Érable ñ ø ệ ą", "中 β ж", "007"),
)
ALPHABETS = [
    "".join(map(chr, range(start, start + 4)))
    for start in (*range(0x21, 0x180, 4), *range(0x390, 0x3D0, 4), *range(0x2010, 0x2020, 4))
]


@pytest.fixture
def classes(add_run, tmp_path):
    add_run(classes=NAMES, images=200)
    return table(tmp_path, per_class=True)


@pytest.fixture
def wide_table(add_run, tmp_path):
    for data in ("flowers", "leaves", "R&D"):
        for seed in range(2):
            add_run(data=data, seed=seed, val=0.9)
            add_run(data=data, seed=seed, model="[bold]_mlp")
    add_run(model="$", failure="No \\ such_{model}\nat all")
    return table(tmp_path, columns="data", baseline="cnn", metrics=["accuracy", "macro_f1"])


def print_to_string(result, **options):
    console = Console(file=io.StringIO(), soft_wrap=True, color_system=None, **options)
    console.print(result)
    return console.file.getvalue()


def test_names_stay_text_in_markdown(classes):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(classes.render("md"))
    cells = re.findall(r"<tr>\n<td[^>]*>([^<]*)</td>", page)
    assert tuple(map(html.unescape, cells)) == NAMES


def test_names_stay_text_in_the_terminal(classes):
    lines = repr(classes).splitlines()[3:]
    assert tuple(line.split("  ")[0] for line in lines[: len(NAMES)]) == NAMES


def test_names_stay_text_in_csv(classes, tmp_path):
    rows = list(read_csv(classes.save(tmp_path / "new" / "classes.csv")))
    assert "'=1+1" in [row[1] for row in rows]
    assert tuple(unescape_csv_formula(row[1]) for row in rows) == NAMES
    assert [float(row[3]) for row in rows] == [row["test_accuracy"] for row in classes.rows]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(add_run, tmp_path, wide_table):
    many = (*NAMES, *(f"class{number}" for number in range(100)), *ALPHABETS)
    table(add_run(classes=many, images=300), per_class=True).save(tmp_path / "classes.tex")
    wide_table.save(tmp_path / "wide.tex")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{classes}\begin{table}\input{wide}\end{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.check_output(command, cwd=tmp_path, errors="replace")
    assert r"Overfull \vbox" not in log
    if shutil.which("pdftotext"):
        page = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
        for name in ("R&D 50%", "[x]", "*y*", "<b>", "a|b", "a--b", "class99"):
            assert name in page


@pytest.mark.parametrize("width", [40, 80])
def test_terminal_table_truncates_no_cell(wide_table, width):
    text = print_to_string(wide_table, width=width, force_terminal=True)
    assert max(map(cell_len, text.splitlines())) <= width
    for column in wide_table.grid.labels + wide_table.grid.values:
        assert all(cell in text for cell in column.cells)


def test_a_pipe_gets_one_line_for_each_row(wide_table):
    (line,) = (
        line
        for line in print_to_string(wide_table, width=80).splitlines()
        if line.startswith("cnn")
    )
    assert line.count("±") == 6
    assert line.count("*") == 3


def test_save_requires_a_format_and_a_file_path(classes, tmp_path):
    with pytest.raises(UserError, match="names no table format"):
        classes.save(tmp_path / "table.docx")
    with pytest.raises(UserError, match="must name a regular file"):
        classes.save(tmp_path / "job0", "md")
    assert r"\toprule" in classes.save(tmp_path / "table.txt", "latex").read_text("utf-8")
