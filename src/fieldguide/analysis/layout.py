"""Select a table's columns, and format its records as text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fieldguide.analysis.grid import Column
from fieldguide.analysis.groups import group_by_key
from fieldguide.analysis.labels import abbreviate_value, format_value, get_sort_key
from fieldguide.analysis.summaries import ACCURACY, Metric, Record, get_sample_sizes
from fieldguide.formatting import format_duration

_MISSING = "–"
_TITLES = {"balanced_accuracy": "balanced acc.", "macro_f1": "macro F1", "f1": "F1"}
_PERCENT_METRICS = {
    *("accuracy", "balanced_accuracy", "macro_f1", "precision", "f1"),
    *("auroc", "average_precision", "ece", "top5_accuracy"),
}


class Field(NamedTuple):
    """The definition of a column."""

    heading: str
    title: str
    keys: Sequence[str]
    """The values of a record that `format` takes. If the first is None, the cell is a dash."""
    format: Callable[..., str] = str
    is_numeric: bool = True
    marks_best: bool = False


def select_fields(
    records: Sequence[Record], metrics: Sequence[Metric], validation: Metric, compact: bool
) -> list[Field]:
    """Return the columns for `records`. A `compact` table omits `validation` and the cost."""
    fields = [Field("", "runs", ["runs"])] if "runs" in records[0] else []
    has_validation = any(record[str(validation)] is not None for record in records)
    if has_validation and not compact and validation not in metrics:
        fields.append(_define_metric(validation)._replace(keys=[str(validation)], marks_best=True))
    for metric in metrics:
        marks_best = metric == (metrics[0] if compact else validation)
        fields.append(_define_metric(metric, compact)._replace(marks_best=marks_best))
        fields += [_INTERVAL] if metric == ACCURACY else []
    if len(get_sample_sizes(records)) > 1:
        fields += _select_size_fields(records)
    if "published" in records[0]:
        fields.append(Field("", "published", ["published"]))
    if "p_holm" in records[0]:
        heading = "vs baseline" if list(metrics) == [ACCURACY] else "test accuracy vs baseline"
        fields.append(Field(heading, "diff.", ["is_baseline", "difference"], _format_difference))
        fields.append(Field(heading, "p", ["is_baseline", "p_holm"], _format_p_value))
    if not compact:
        fields.append(Field("", "params", ["parameters"], _format_parameter_count))
        fields.append(Field("", "time", ["seconds"], format_duration))
    text_keys = [key for key in ("status", "folder") if any(record.get(key) for record in records)]
    return fields + [Field("", key, [key], is_numeric=False) for key in text_keys]


def select_class_fields(records: Sequence[Record], compact: bool) -> list[Field]:
    """Return the columns for per-class `records`. A `compact` table omits precision and F1."""
    others = [] if compact else [_define_metric(Metric("test", n)) for n in ("precision", "f1")]
    return [*_select_size_fields(records), _define_metric(ACCURACY, compact), _INTERVAL, *others]


def build_label_columns(records: Sequence[Record], keys: Sequence[str]) -> list[Column]:
    """Return a column of config values for each of `keys`, with a cell for each of `records`."""
    return [Column(key, _format_label_cells(records, key), is_numeric=False) for key in keys]


def build_value_columns(records: Sequence[Record], fields: Sequence[Field]) -> list[Column]:
    """Return a column for each of `fields`, with a cell for each of `records`."""
    best = [index for index, record in enumerate(records) if record.get("best")]
    columns = []
    for heading, title, keys, format_cell, is_numeric, marks_best in fields:
        rows = ([record.get(key) for key in keys] for record in records)
        cells = [_MISSING if row[0] is None else format_cell(*row) for row in rows]
        columns.append(Column(title, cells, heading, is_numeric, best if marks_best else ()))
    return columns


def pivot_records(
    records: Sequence[Record], row_keys: Sequence[str], column_keys: Sequence[str], sort: bool
) -> tuple[list[Record], dict[str, list[Record]]]:
    """Arrange `records` with `row_keys` down and `column_keys` across, sorted if `sort` is set.

    Returns:
        The first record of each row, and for each heading the record of each row, or an empty one.
    """
    rows = group_by_key(range(len(records)), lambda i: repr([records[i][key] for key in row_keys]))
    terms = zip(*(_format_heading_terms(records, key) for key in column_keys), strict=True)
    headings = [", ".join(term) for term in terms]
    cells = [{headings[index]: records[index] for index in row} for row in rows]
    keys = {h: get_sort_key(r[column_keys[0]]) for h, r in zip(headings, records, strict=True)}
    ordered = sorted(keys, key=keys.__getitem__) if sort else keys
    return [records[row[0]] for row in rows], {
        h: [row.get(h, {}) for row in cells] for h in ordered
    }


def build_pivot_columns(
    pivot: Mapping[str, Sequence[Record]], fields: Sequence[Field]
) -> list[Column]:
    """Return the `fields` under each heading of `pivot`, except for empty text columns."""
    return [
        column._replace(heading=heading)
        for heading, records in pivot.items()
        for column in build_value_columns(records, fields)
        if column.is_numeric or set(column.cells) - {"", _MISSING}
    ]


def _select_size_fields(records: Sequence[Record]) -> list[Field]:
    fields = [Field("test", "n", ["test_images"]), Field("test", "groups", ["test_groups"])]
    is_grouped = any(images != groups for images, groups in get_sample_sizes(records))
    return fields if is_grouped else fields[:1]


def _define_metric(metric: Metric, compact: bool = False) -> Field:
    scale, digits = (100, 1) if metric.name in _PERCENT_METRICS else (1, 3)

    def format_cell(*values: float | None) -> str:
        return " ± ".join(f"{scale * x:.{digits}f}" for x in values if x is not None)

    # A pivot replaces the heading, so the title names the split.
    title = f"{metric.split} " * compact + _TITLES.get(metric.name, metric.name)
    return Field(metric.split, title, [str(metric), f"{metric}_std"], format_cell)


def _format_heading_terms(records: Sequence[Record], key: str) -> list[str]:
    """A string is self-explanatory, and a number needs its key."""
    cells = zip(records, _format_label_cells(records, key), strict=True)
    return [cell if isinstance(record[key], str) else f"{key}={cell}" for record, cell in cells]


def _format_label_cells(records: Sequence[Record], key: str) -> list[str]:
    """Values are abbreviated only if they remain distinct."""
    values: list[Any] = [record[key] for record in records]
    short, full = [abbreviate_value(key, value) for value in values], [*map(format_value, values)]
    cells = short if len(set(short)) == len(set(full)) else full
    return [_MISSING if value is None else cell for value, cell in zip(values, cells, strict=True)]


def _format_interval(low: float, high: float) -> str:
    return f"{100 * low:.1f}–{100 * high:.1f}"


def _format_difference(is_baseline: bool, difference: float | None) -> str:
    if difference is None:
        return "baseline" if is_baseline else _MISSING
    return f"{100 * difference:+z.1f}".replace("-", "−")


def _format_p_value(is_baseline: bool, p: float | None) -> str:
    if p is None:
        return "" if is_baseline else _MISSING
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _format_parameter_count(count: float) -> str:
    count = float(f"{count:.3g}")
    units = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
    return next((f"{count / size:g}{unit}" for size, unit in units if count >= size), f"{count:g}")


_INTERVAL = Field("test", "95% CI", ["test_accuracy_low", "test_accuracy_high"], _format_interval)
