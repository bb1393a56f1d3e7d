"""Every chart, as a matplotlib figure: for the pages, for papers and for TensorBoard.

Each sweep job draws these, so margins are fixed: a layout engine would draw everything twice.
Nothing here uses pyplot.
"""

import io
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D
from numpy.typing import NDArray

from fieldguide.analysis.groups import group_by_key
from fieldguide.formatting import truncate_name
from fieldguide.reports.confusion import MAX_CLASS_COUNT, select_classes
from fieldguide.reports.findings import ClassResult, compute_interval
from fieldguide.runs.records import EpochRecord, PredictionRecord

_TEAL, _AMBER, _GRAY, _GRID_COLOR = "#1b6e68", "#d08a2c", "#8a918f", "#e4e4e0"
_CORRECT_RGB, _ERROR_RGB = np.array([27, 110, 104]) / 255, np.array([190, 75, 20]) / 255
_PERCENT_TICKS = (0, 0.25, 0.5, 0.75, 1), ("0%", "25%", "50%", "75%", "100%")
_CONFIDENCE_BIN_COUNT = 10
# Many publishers reject Type 3 fonts. SVG text stays text, and its ids are reproducible.
_SAVE_PARAMS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "fieldguide"}


def encode_figure(figure: Figure, format: str) -> bytes:
    """Return `figure` as a `pdf` or `png` file, or as an `svg` element for an HTML page."""
    stream, options = io.BytesIO(), dict[str, Any](dpi=300, bbox_inches="tight")
    if format == "svg":
        options = {"metadata": dict.fromkeys(("Creator", "Date", "Format", "Type"))}
    with rc_context(_SAVE_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format=format, **options)
    data = stream.getvalue()
    return data[data.index(b"<svg") :] if format == "svg" else data


def draw_training_curve(history: Sequence[EpochRecord], metric: str, kept_epoch: int) -> Figure:
    """Return `metric`, `accuracy` or `loss`, for each epoch of `history`, marking `kept_epoch`."""
    figure, axes = _create_chart("Epoch", metric.capitalize())
    for split, name, color in ("train", "Training", _AMBER), ("val", "Validation", _TEAL):
        points = np.array([(e.epoch, getattr(e, f"{split}_{metric}")) for e in history], float)
        if history and len(points := points[np.isfinite(points).all(1)]):
            axes.plot(*points.T, "-" if len(points) > 30 else ".-", c=color, label=name)
    axes.axvline(kept_epoch, color=_GRAY, linestyle="--", linewidth=1, label="Epoch kept")
    axes.set(xlim=(0.5, max(len(history), 1) + 0.5), ylim=(min(0, axes.dataLim.y0), None))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    if metric == "accuracy":
        axes.set_yticks(*_PERCENT_TICKS)
        axes.set_ylim(0, 1.02)
    _add_legend(figure)
    return figure


def draw_accuracy_histogram(classes: Iterable[ClassResult]) -> Figure:
    """Return the number of `classes` by accuracy, rounded down so that 100% means no error."""
    counts = Counter(
        10 * c.correct_count // c.metrics.support for c in classes if c.metrics.support
    )
    figure, axes = _create_chart("Accuracy, rounded down", "Classes")
    bars = axes.bar([tenth / 10 for tenth in counts], list(counts.values()), 0.08, color=_TEAL)
    axes.bar_label(bars, padding=2)
    axes.set_xticks(np.linspace(0, 1, 6), [f"{percent}%" for percent in range(0, 101, 20)])
    axes.set_xlim(-0.06, 1.06)
    axes.locator_params("y", integer=True)
    return figure


def draw_reliability(predictions: Iterable[PredictionRecord], groups: Mapping[str, int]) -> Figure:
    """Return the accuracy of `predictions` by confidence. `groups` has each path's group id."""
    count = _CONFIDENCE_BIN_COUNT
    bins = group_by_key(predictions, lambda p: min(int(p.confidence * count), count - 1))
    confidences = [np.mean([p.confidence for p in members]) for members in bins]
    accuracies = [np.mean([p.predicted == p.label for p in members]) for members in bins]
    lows, highs = np.transpose([compute_interval(members, groups) for members in bins])
    figure, axes = _create_chart("Confidence", "Accuracy")
    axes.plot((0, 1), (0, 1), "--", color=_GRAY, linewidth=1, label="Ideal")
    axes.vlines(confidences, lows, highs, color=_TEAL, alpha=0.4)
    axes.plot(confidences, accuracies, "o", c=_TEAL, ms=5, label="Test images, with 95% interval")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(*_PERCENT_TICKS)
    axes.set(xlim=(0, 1.02), ylim=(-0.02, 1.02))
    _add_legend(figure)
    return figure


def draw_image_sizes(sizes: Mapping[tuple[int, int], int]) -> Figure:
    """Return a scatter plot of the (width, height) keys of `sizes`."""
    max_size = max(map(max, sizes))
    # One marker for each cell of a grid bounds the size of the SVG.
    points = {(80 * w // max_size, 80 * h // max_size): (w, h) for w, h in sizes}
    figure, axes = _create_chart("Width in pixels", "Height in pixels")
    axes.plot(*np.transpose(list(points.values())), ".", color=_TEAL)
    axes.set(xlim=(0, None), ylim=(0, None))
    return figure


def draw_class_accuracies(classes: Sequence[ClassResult]) -> Figure:
    """Return the accuracy and interval of each of `classes`, which has the weakest first."""
    tested = [row for row in classes if row.metrics.support]
    metrics, _, intervals, _ = zip(*tested[:MAX_CLASS_COUNT], strict=True)
    rows, (row_height, font_size) = range(len(metrics)), (0.13, 7) if tested[30:] else (0.25, 10)
    figure = Figure(figsize=(4.6, 0.8 + len(rows) * row_height))
    axes = figure.add_axes((0.12, 0, 0.78, 1), axisbelow=True)
    axes.hlines(rows, *np.transpose(intervals), color=_TEAL, alpha=0.4)
    axes.plot([row.accuracy for row in metrics], rows, "o", color=_TEAL, ms=4, clip_on=False)
    names = [truncate_name(row.label) for row in metrics]
    axes.set_yticks(rows, names, size=font_size, parse_math=False)
    axes.set_xticks(*_PERCENT_TICKS)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="Accuracy, with 95% interval")
    if len(rows) < len(tested):
        axes.set_title(f"The weakest {len(rows)} of {len(tested):,} classes")
    axes.grid(axis="x", color=_GRID_COLOR)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_confusion_matrix(confusion: NDArray[np.int64], classes: Sequence[str]) -> Figure:
    """Return `confusion` (labels, predictions), colored by each cell's fraction of its row."""
    indices = select_classes(confusion)
    counts, totals = confusion[np.ix_(indices, indices)], confusion.sum(1)[indices]
    count, names = len(indices), [truncate_name(classes[index]) for index in indices]
    has_counts = count <= 30
    cell_size = min(0.8, max(0.24 if has_counts else 0.12, 3.2 / count))
    font_size = min(10, cell_size * 56)
    margin = 0.45 + max(map(len, names)) * font_size / 110
    figure = Figure(figsize=(size := margin + count * cell_size + 0.1, size))
    # Text and collections in figure coordinates cost a fraction of what ticks do.
    to_figure = Affine2D().translate(0.5, 0.5 - count).scale(cell_size, -cell_size)
    transform = to_figure.translate(margin, margin).scale(1 / size) + figure.transFigure
    add_text = partial(figure.text, transform=transform, va="center", parse_math=False)
    cells = np.argwhere(counts)
    # The root and the offset keep a single error in a large class visible.
    strengths = 0.1 + 0.9 * np.sqrt(counts[counts > 0] / totals[cells[:, 0]])
    hues = np.where(cells[:, :1] == cells[:, 1:], _CORRECT_RGB, _ERROR_RGB)
    squares = cells[:, None, ::-1] + np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
    colors = 1 + strengths[:, None] * (hues - 1)
    figure.add_artist(PolyCollection(list(squares), facecolors=colors, transform=transform))
    edges = np.arange(0, count, 1 if has_counts else 5) - 0.5
    lines = np.array([[(x, -0.5), (x, count - 0.5)] for x in edges])
    segments = [*lines, *lines[..., ::-1]]
    figure.add_artist(LineCollection(segments, colors=_GRID_COLOR, lw=0.6, transform=transform))
    # Collections are not part of the tight bounding box, and this frame is.
    frame = Rectangle((-0.5, -0.5), count, count, fill=False, ec="#bbb", transform=transform)
    figure.add_artist(frame)
    for (row, column), strength in zip(cells, strengths, strict=True) if has_counts else ():
        text, color = str(counts[row, column]), "white" if strength > 0.78 else "black"
        add_text(column, row, text, c=color, ha="center", size=min(10, cell_size * 100 / len(text)))
    add_name, offset = partial(add_text, ha="right", size=font_size), 0.5 + 0.06 / cell_size
    for index, name in enumerate(names):
        add_name(-offset, index, name)
        add_name(index, count - 1 + offset, name, rotation=90, rotation_mode="anchor")
    excerpt = f" ({count} of {len(classes)} classes)" if count < len(classes) else ""
    center = (margin + count * cell_size / 2) / size
    figure.supxlabel("Predicted class", x=center, size=10)
    figure.supylabel(f"True class{excerpt}", x=0.01, y=center, size=10)
    return figure


def _create_chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.8, 3.2))
    axes = figure.add_axes((0.15, 0.15, 0.81, 0.74), axisbelow=True, xlabel=x_label, ylabel=y_label)
    # Automatic label and title positions would measure every tick label again.
    axes.xaxis.set_label_coords(0.5, -0.13)
    axes.yaxis.set_label_coords(-0.14, 0.5)
    axes.set_title("", y=1)
    axes.locator_params(nbins=5)
    axes.ticklabel_format(axis="y", scilimits=(-3, 4))
    axes.grid(axis="y", color=_GRID_COLOR)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _add_legend(figure: Figure) -> None:
    figure.legend(loc="upper right", ncols=3, frameon=False, fontsize=9, borderaxespad=0.1)
