"""The learning curves of a sweep's rows, in one figure."""

import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fieldguide.analysis.grid import replace_control_characters
from fieldguide.analysis.groups import RunGroup, group_by_key
from fieldguide.analysis.labels import Label
from fieldguide.analysis.layout import build_label_columns
from fieldguide.analysis.summaries import rank_rows
from fieldguide.files import write_atomically
from fieldguide.runs.directory import report_damage

# Okabe and Ito's palette, which is distinguishable with color blindness.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GRAY = "#CCCCCC"


def save_curves(labels: Mapping[RunGroup, Label], path: Path) -> None:
    """Write the figure of `draw_curves(labels)` to `path` as PNG."""
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with write_atomically(path) as temporary_path:
            draw_curves(labels).savefig(temporary_path, format="png", dpi=130)


def draw_curves(labels: Mapping[RunGroup, Label]) -> Figure:
    """Return accuracy and loss for each data set. The best rows of `labels` are in the legend."""
    datasets = group_by_key((group for group in labels if group.finished), _get_dataset_name)
    figure = Figure(figsize=(12, 3.8 * max(1, len(datasets))), layout="constrained")
    if not datasets:
        figure.text(0.5, 0.5, "No run has finished.", ha="center")
        return figure
    panels = figure.subplots(len(datasets), 2, squeeze=False)
    for groups, (accuracy, loss) in zip(datasets, panels, strict=True):
        ranked = rank_rows(groups, "accuracy")
        split, split_name = ("val", "validation") if ranked else ("train", "training")
        for group, color in zip(ranked or groups, [*_COLORS, *[_GRAY] * len(groups)], strict=False):
            histories = _read_histories(group, split)
            _draw_row(accuracy, [{n: 100 * x for n, x, _ in rows} for rows in histories], color)
            _draw_row(loss, [{n: x for n, _, x in rows} for rows in histories], color)
        for axes, name in (accuracy, "accuracy (%)"), (loss, "loss"):
            axes.set(xlabel="epoch", ylabel=f"{split_name} {name}")
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.spines[["top", "right"]].set_visible(False)
        if loss.dataLim.ymax > 20 * loss.dataLim.ymin > 0:  # one diverging row flattens the others
            loss.set_yscale("log")
            loss.yaxis.set_major_formatter("{x:g}")  # the default writes mathtext, which is off
            loss.yaxis.set_minor_formatter("")
        _add_legend(loss, [labels[group] for group in ranked or groups])
        if len(datasets) > 1:
            accuracy.set_title(_get_dataset_name(groups[0])[-50:], loc="left")
    return figure


def _get_dataset_name(group: RunGroup) -> str:
    name = group.config.get("data.name") or group.config.get("data.path")
    return replace_control_characters(str(name))


def _read_histories(group: RunGroup, split: str) -> list[list[tuple[int, float, float]]]:
    """Return each run's (epoch, accuracy, loss) on `split`, for the epochs that have them."""
    histories = []
    for run in group.finished:
        with report_damage(run.directory):
            epochs = [epoch._asdict() for epoch in run.directory.read_history()]
        rows = [(e["epoch"], e[f"{split}_accuracy"], e[f"{split}_loss"]) for e in epochs]
        histories.append([row for row in rows if None not in row])
    return [history for history in histories if history]


def _draw_row(axes: Axes, curves: list[dict[int, float]], color: str) -> None:
    if not curves or not (epochs := sorted(set.intersection(*map(set, curves)))):
        return
    values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
    is_named, marker = color != _GRAY, "o" if len(epochs) == 1 else ""
    axes.plot(
        epochs, values.mean(0), c=color, marker=marker, lw=0.8 + is_named, zorder=1 + is_named
    )
    if is_named:
        axes.fill_between(epochs, values.min(0), values.max(0), color=color, alpha=0.15, lw=0)
        # A mean over only the longer runs would be discontinuous, so each is drawn separately.
        for curve in curves:
            if len(tail := [epoch for epoch in curve if epoch >= epochs[-1]]) > 1:
                axes.plot(tail, [curve[epoch] for epoch in tail], color=color, lw=0.6)


def _add_legend(axes: Axes, labels: list[Label]) -> None:
    columns = build_label_columns(labels, list(labels[0]))
    columns = [column for column in columns if len(set(column.cells)) > 1] or columns
    names = [_wrap_text(", ".join(row)) for row in zip(*(c.cells for c in columns), strict=True)]
    if len(names) > len(_COLORS):
        names[len(_COLORS) :] = [f"{len(names) - len(_COLORS)} more"]
    handles = [Line2D([], [], color=color, lw=2) for color in (*_COLORS, _GRAY)[: len(names)]]
    title = _wrap_text(", ".join(column.title for column in columns))
    legend = axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8)
    legend.set_title(f"{title}\nmean and range over runs")
    legend.get_title().set_fontsize(8)
    legend.set(alignment="left", frame_on=False)


def _wrap_text(text: str) -> str:
    return textwrap.fill(replace_control_characters(text), 48, max_lines=2, placeholder="…")
