"""Result tables from run directories."""

import io
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult

from fieldguide.analysis import labels as labeling
from fieldguide.analysis import layout, notes, summaries
from fieldguide.analysis.grid import Grid, render_markdown, render_terminal
from fieldguide.analysis.groups import RunGroup, group_runs
from fieldguide.analysis.labels import Label
from fieldguide.analysis.latex import render_latex
from fieldguide.analysis.pairing import compare_with_baselines
from fieldguide.analysis.results import REPEAT_KEYS, read_results
from fieldguide.analysis.summaries import ACCURACY, RANKING_METRICS, Metric, Record
from fieldguide.csv_files import write_rows
from fieldguide.errors import UserError, suggest_name
from fieldguide.files import write_atomically
from fieldguide.runs.outputs import OutputDirectory, check_named_file, report_write_errors

_FORMATS = {".md": "md", ".tex": "latex", ".csv": "csv"}

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Table:
    """The result of `table`. It displays itself in a terminal and in a notebook."""

    rows: list[Record]
    """Unrounded scalars, with accuracies from 0 to 1. `pandas.DataFrame` accepts them."""
    grid: Grid
    labels: dict[RunGroup, Label] = field(compare=False)

    def render(self, format: str = "md") -> str:
        """Return the table as text in `format`: `md`, `latex` or `csv`."""
        if format in (renderers := {"md": render_markdown, "latex": render_latex}):
            return renderers[format](self.grid)
        if format != "csv":
            raise UserError(f"There is no table format '{format}'. Choose md, latex or csv.")
        stream = io.StringIO(newline="")
        write_rows(stream, [self.rows[0], *(row.values() for row in self.rows)])
        return stream.getvalue()

    def save(self, path: StrPath, format: str | None = None) -> Path:
        """Write the table to `path` and return it. `format` defaults to that of the suffix."""
        if not (format := format or _FORMATS.get(Path(path).suffix.lower())):
            raise UserError(f"{path} names no table format. End it in .md, .tex or .csv.")
        return self._write(check_named_file(path), format)

    def _write(self, path: Path, format: str) -> Path:
        with report_write_errors(path), write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self.render(format).encode(errors="surrogateescape"))
        return path

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # A pipe has no width, and its reader expects one line for each row.
        max_width = options.max_width if console.is_terminal else math.inf
        return render_terminal(self.grid, max_width, options.max_width)

    def __repr__(self) -> str:
        stream = io.StringIO()
        console = Console(file=stream, width=100, force_terminal=False, force_jupyter=False)
        console.print(self, crop=False)
        return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())

    def _repr_markdown_(self) -> str:
        return self.render("md")


def table(
    *directories: StrPath | Iterable[StrPath],
    metrics: str | Sequence[str] = ("accuracy",),
    columns: str | None = None,
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
    per_class: bool = False,
    per_run: bool = False,
) -> Table:
    """Aggregate runs over seeds and folds, into a row for each config.

    A selector is config values (`model=cnn,optimizer.lr=0.01`, or `cnn,0.01`) or a run directory.

    Args:
        directories: Runs, or directories that contain runs.
        metrics: Test metrics by name. The prefix `val.` or `train.` selects another split.
        columns: A config key whose values go across, such as `data`.
        names: Display names by selector. These rows come first.
        baseline: The selector or name of the row that the others are tested against.
        per_class: Give each class a row.
        per_run: Give each run a row.

    Returns:
        The table, with its values in `rows`.
    """
    if not directories or not metrics:
        raise UserError("A table needs at least one directory of runs and one metric.")
    nested = ([each] if isinstance(each, str | os.PathLike) else each for each in directories)
    groups = group_runs(read_results(Path(path).expanduser() for each in nested for path in each))
    metric_names = [metrics] if isinstance(metrics, str) else metrics
    selected = list(dict.fromkeys(summaries.parse_metric(name, groups) for name in metric_names))
    if per_class and (per_run or baseline or selected != [ACCURACY]):
        raise UserError("The per-class table takes no --metrics, --baseline or --per-run.")
    if per_run and baseline:
        raise UserError("--baseline compares aggregated rows, so it cannot go with --per-run.")
    if columns == "data" and all(group.config.get("data.path") for group in groups):
        columns = "data.path"
    if columns and columns not in (known := labeling.list_config_keys(groups)):
        hint = suggest_name(columns, known) or " Give one such as data or model."
        raise UserError(f"'{columns}' is not a config key that can go on the columns.{hint}")
    config_labels = labeling.label_rows(groups, columns)
    labels = labeling.rename_rows(config_labels, names, columns) if names else config_labels
    if per_class:
        return _build_class_table(labels)

    # The validation metric is always computed, because it selects the best row.
    ranking = Metric("val", selected[0].name if selected[0].name in RANKING_METRICS else "accuracy")
    records = (_summarize_runs if per_run else _summarize_rows)(labels, [ranking, *selected])
    keys = [key for key in (*labels[groups[0]], *REPEAT_KEYS) if key in records[0]]
    if baseline is not None:
        selector = next((key for key, name in (names or {}).items() if name == baseline), baseline)
        baselines = labeling.select_rows(config_labels, selector)
        comparisons = compare_with_baselines(labels, baselines)
        for record, group in zip(records, labels, strict=True):
            record.update(is_baseline=group in baselines, **comparisons[group])

    fields = layout.select_fields(records, selected, ranking, compact=bool(columns))
    footer = [notes.describe_methods(records, groups, per_run)]
    if columns:
        keys.remove(columns)
        first_records, pivot = layout.pivot_records(records, keys, [columns], sort=True)
        values = layout.build_pivot_columns(pivot, fields)
        value_keys = [key for key in records[0] if key not in (*keys, columns)]
        rows = [
            {key: first[key] for key in keys}
            | {f"{h} {key}": pivot[h][index].get(key) for h in pivot for key in value_keys}
            for index, first in enumerate(first_records)
        ]
    else:
        rows, values = records, layout.build_value_columns(records, fields)
        footer += notes.describe_hardware(groups)
    footer += notes.describe_runs(labels)
    has_best = any(record.get("best") for record in records)
    best_note = f"best validation {ranking.name.replace('_', ' ')} on its data." if has_best else ""
    grid = Grid(layout.build_label_columns(rows, keys), values, footer, best_note)
    return Table(_convert_to_scalars(rows), grid, labels)


def save_sweep_summary(directory: StrPath, metric: str = "accuracy") -> Table:
    """Write the table of `metric` in each format, and the curves, into a sweep's `directory`.

    Returns:
        The table.
    """
    from fieldguide.analysis.curves import save_curves  # matplotlib is slow to import

    directory = Path(directory).expanduser()
    summary = table(directory, metrics=[metric, "accuracy"])
    output_directory = OutputDirectory(directory, _find_legacy_summaries(directory, summary))
    for suffix, format in _FORMATS.items():
        with output_directory.reserve(f"table{suffix}") as path:
            summary._write(path, format)
    with output_directory.reserve("curves.png") as path:
        save_curves(summary.labels, path)
    return summary


def _find_legacy_summaries(directory: Path, summary: Table) -> list[str]:
    """Release 0.3.3 wrote `curves.png` last, so a table that is newer was edited by the user."""
    runs = (run for group in summary.labels for run in group.finished)
    curves = directory / "curves.png"
    if not curves.is_file() or all(run.metrics.format > 1 for run in runs):
        return []
    copy_tolerance_seconds = 2
    files = filter(Path.is_file, [curves, *(directory / f"table{suffix}" for suffix in _FORMATS)])
    latest = curves.stat().st_mtime + copy_tolerance_seconds
    return [file.name for file in files if file.stat().st_mtime <= latest]


def _summarize_rows(labels: Mapping[RunGroup, Label], metrics: Sequence[Metric]) -> list[Record]:
    best = summaries.find_best_rows(labels, metrics[0].name)
    has_published = any(group.config.get("published") for group in labels)
    records = []
    for group, label in labels.items():
        counts = Counter(str(run.status) for run in group.runs if not run.is_finished)
        counts += Counter(missing=len(group.missing))
        record = label | {"runs": len(group.finished)} | summaries.summarize_row(group, metrics)
        record.update(best=group in best, status=", ".join(f"{n} {s}" for s, n in counts.items()))
        if has_published:
            record["published"] = group.config.get("published")
        records.append(record)
    return records


def _summarize_runs(labels: Mapping[RunGroup, Label], metrics: Sequence[Metric]) -> list[Record]:
    has_folds = any(run.fold is not None for group in labels for run in group.runs)
    return [
        label
        | dict(zip(REPEAT_KEYS if has_folds else ["seed"], run.repeat, strict=False))
        | summaries.summarize_row(RunGroup([run]), metrics)
        | {"status": "" if run.is_finished else str(run.status), "folder": str(run.directory.path)}
        for group, label in labels.items()
        for run in sorted(group.runs, key=lambda run: [*map(labeling.get_sort_key, run.repeat)])
    ]


def _build_class_table(labels: dict[RunGroup, Label]) -> Table:
    """Return all per-class metrics of one row, or the accuracies of several side by side."""
    if not (groups := [group for group in labels if group.finished]):
        raise UserError("No run has finished, so there are no per-class metrics. Omit --per-class.")
    records = [labels[g] | record for g in groups for record in summaries.summarize_classes(g)]
    fields = layout.select_class_fields(records, compact=len(groups) > 1)
    if len(groups) == 1:
        rows, values = records, layout.build_value_columns(records, fields)
    else:
        rows, pivot = layout.pivot_records(records, ["class"], [*labels[groups[0]]], sort=False)
        values = layout.build_pivot_columns(pivot, fields)
    footer = [notes.describe_methods(records, groups), *notes.describe_runs(labels)]
    grid = Grid(layout.build_label_columns(rows, ["class"]), values, footer)
    return Table(_convert_to_scalars(records), grid, labels)


def _convert_to_scalars(records: Iterable[Record]) -> list[Record]:
    return [
        {key: labeling.format_value(v) if isinstance(v, tuple) else v for key, v in record.items()}
        for record in records
    ]
