"""An explanation as a figure, drawn on the upright original."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from skimage.segmentation import find_boundaries

from fieldguide.data.images.decode import Box
from fieldguide.explanations.attribution import Attribution, LinearFit

_POSITIVE, _NEGATIVE = "#0072b2", "#e66100"
_PANEL_INCHES = 3.4


def draw_explanation(
    title: str, image: Image.Image, box: Box, attributions: Sequence[Attribution]
) -> Figure:
    """Return a figure with a row for each of `attributions`.

    Args:
        title: The figure's title.
        image: The upright original.
        box: The bounds of `image` in the model's input.
        attributions: The results of one method.
    """
    column_count = 3 if attributions[0].fit else 2
    height = _PANEL_INCHES * np.clip(image.height / image.width, 0.7, 1.3) + 0.6
    inches = column_count * _PANEL_INCHES, len(attributions) * height + 0.3
    figure = Figure(figsize=inches, layout="constrained")
    figure.suptitle(_shorten_text(title, 24 * column_count), parse_math=False, size=10)
    # On a light gray background, the image's own colors cannot be mistaken for attributions.
    background = np.asarray(image.convert("L").convert("RGB")) // 4 * 3 + 64
    size = len(attributions[0].heatmap)
    is_visible = project_onto_image(np.ones((size, size)), box, image.size, 0) > 0
    fade = np.where(is_visible[..., None], 0, to_rgba("white", 0.75))
    rows = figure.subplots(len(attributions), column_count, squeeze=False)
    for row, attribution in zip(rows, attributions, strict=True):
        row[0].imshow(np.asarray(image.convert("RGB")))
        row[1].imshow(background)
        label = _shorten_text(attribution.label, 26)
        row[1].set_title(f"{label}: {attribution.probability:.1%}", parse_math=False)
        if fit := attribution.fit:
            segments = project_onto_image(fit.segments, box, image.size, -1).astype(np.int64)
            _draw_superpixels(row[0], row[1], segments, fit)
            _draw_weights(row[2], fit)
        else:
            heatmap = project_onto_image(attribution.heatmap, box, image.size, 0)
            row[1].imshow(heatmap, cmap="inferno", vmin=0, vmax=1, alpha=0.65 * is_visible)
            row[1].set_xlabel("Brighter supports it" if heatmap.any() else "No region supports it")
        if not is_visible.all():
            row[0].set_xlabel("The model does not see the faded parts")
        for axes in row[:2]:
            axes.imshow(fade)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
    return figure


def project_onto_image(
    values: NDArray[np.int64 | np.float64], box: Box, size: tuple[int, int], fill: float
) -> NDArray[np.float32]:
    """Resample a map of the model's input to the coordinates of the original image.

    Args:
        values: Of shape (input size, input size).
        box: The bounds of the image in the model's input.
        size: The width and height of the image.
        fill: The value for the parts of the image that are outside the model's input.

    Returns:
        An array (height, width).
    """
    cropped = Image.fromarray((values - fill).astype(np.float32)).crop(box)
    return np.asarray(cropped.resize(size, Image.Resampling.NEAREST), np.float32) + fill


def _draw_superpixels(
    outline_axes: Axes, overlay_axes: Axes, segments: NDArray[np.int64], fit: LinearFit
) -> None:
    edges = find_boundaries(segments)[..., None]
    outline_axes.imshow(np.where(edges, to_rgba("yellow"), 0))
    outline_axes.set_title(f"{len(fit.weights)} superpixels")
    colors = np.zeros((len(fit.weights) + 1, 4))  # The last is for -1, outside the superpixels.
    max_weight = abs(fit.weights).max()
    for index in fit.top_superpixels:
        if weight := fit.weights[index]:
            color = _POSITIVE if weight > 0 else _NEGATIVE
            colors[index] = to_rgba(color, 0.15 + 0.6 * abs(weight) / max_weight)
    overlay = colors[segments]
    overlay[..., 3:][edges & (overlay[..., 3:] > 0)] = 1
    overlay_axes.imshow(overlay)
    keys = [Patch(color=_POSITIVE, label="for"), Patch(color=_NEGATIVE, label="against")]
    overlay_axes.legend(
        handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False
    )


def _draw_weights(axes: Axes, fit: LinearFit) -> None:
    weights = fit.weights
    edges = np.linspace(-1.001, 1.001, 25) * (abs(weights).max() or 1)
    by_sign = [weights[weights >= 0], weights[weights < 0]]
    axes.hist(by_sign, edges.tolist(), color=[_POSITIVE, _NEGATIVE], stacked=True, rwidth=0.9)
    axes.set(title=f"R² of the fit: {fit.r2:.2f}", xlabel="Weight", ylabel="Superpixels")
    axes.xaxis.set_major_locator(MaxNLocator(5, symmetric=True))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _shorten_text(text: str, max_length: int) -> str:
    text = text.encode(errors="replace").decode()
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}"
