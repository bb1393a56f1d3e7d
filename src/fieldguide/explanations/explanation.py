"""The `explain` command."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from fieldguide.csv_files import Cell, write_csv
from fieldguide.data.images.decode import (
    Box,
    ImageSource,
    compute_placement,
    load_pixels,
    open_upright,
)
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.sources.names import format_names, normalize_name
from fieldguide.errors import UserError, suggest_name
from fieldguide.explanations.attribution import Attribution, LinearFit
from fieldguide.explanations.drawing import draw_explanation
from fieldguide.explanations.gradcam import compute_grad_cam
from fieldguide.explanations.lime import LimeConfig, MaskFill, fit_lime
from fieldguide.inference.predictor import load
from fieldguide.inference.records import escape_unprintable
from fieldguide.inference.sources import Images, StrPath, iterate_named_sources
from fieldguide.instantiate import call_with_user_arguments
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.outputs import check_named_directory, report_write_errors
from fieldguide.terminal import show_progress

Method = Literal["lime", "gradcam"]
METHODS: tuple[Method, ...] = ("lime", "gradcam")

_DISPLAY_SIZE = 480
_WEIGHT_COLUMNS = ("label", "superpixel", "weight", "drawn", "x", "y", "intercept", "r2")


@dataclass(frozen=True, eq=False)
class Explanation:
    """The attributions for one image, and the `files` that they were written to."""

    path: str
    method: Method
    image: Image.Image
    """The upright original, at the size that is drawn."""
    box: Box
    """The bounds of `image` in the model's input."""
    evidence: tuple[Attribution, ...]
    """For each label that was explained, by descending probability."""
    files: tuple[Path, ...] = ()

    def figure(self) -> Figure:
        """Return the figure, with a row for each label."""
        return draw_explanation(self.path, self.image, self.box, self.evidence)

    def png(self) -> bytes:
        """Return the figure as the bytes of a PNG file."""
        with io.BytesIO() as stream, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure().savefig(stream, format="png", dpi=120)
            return stream.getvalue()

    _repr_png_ = png

    def __rich__(self) -> str:
        predictions = (
            f"{attribution.label} {attribution.probability:.1%}"
            + (f" (R² {attribution.fit.r2:.2f})" if attribution.fit else "")
            for attribution in self.evidence
        )
        files = "".join(f"\n  {file}" for file in self.files)
        return escape_unprintable(f"{self.path}  {', '.join(predictions)}{files}")


class Explanations(list[Explanation]):
    """An explanation for each image, in input order."""

    def __rich__(self) -> str:
        return "\n".join(explanation.__rich__() for explanation in self)


def explain(
    run: StrPath,
    *images: Images,
    method: Method = "lime",
    out: StrPath | None = None,
    top: int = 1,
    label: str | None = None,
    samples: int = 1000,
    superpixels: int = 50,
    compactness: float = 10,
    features: int = 10,
    hide: MaskFill = "grey",
    seed: int = 0,
    trust: bool = False,
    device: str = "auto",
) -> Explanations:
    """Explain a run's predictions. The options from `samples` to `seed` are LIME's.

    Args:
        run: The run directory.
        images: Files, directories, PIL images or arrays, as for `predict`.
        method: `lime` or `gradcam`.
        out: A directory for each image's figure and LIME's weights. No file is overwritten.
        top: The number of most probable classes to explain.
        label: A class to explain instead.
        samples: The number of masked variants of each image.
        superpixels: The target number of superpixels.
        compactness: SLIC's compactness. Higher values give squarer superpixels.
        features: The number of superpixels to color, by absolute weight.
        hide: The color of a masked superpixel: `grey`, `black`, `white` or its `mean`.
        seed: Determines the masks.
        trust: Allow a model whose code is outside fieldguide.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        An explanation for each image.
    """
    if method not in METHODS:
        raise UserError(f"The method is {' or '.join(METHODS)}, not '{method}'.")
    if top < 1:
        raise UserError(f"top, the number of labels to explain, is at least 1, not {top}.")
    config = call_with_user_arguments(
        "LIME option",
        LimeConfig,
        samples=samples,
        superpixels=superpixels,
        compactness=compactness,
        features=features,
        hide=hide,
        seed=seed,
    )
    paths = (image for image in images if isinstance(image, str | Path))
    directory = None if out is None else check_named_directory(out, RunDirectory.open(run), *paths)
    predictor = load(run, trust=trust, device=device)
    requested = None if label is None else [_find_class_index(str(label), predictor.classes)]
    # All are read first, so that a bad file is reported before the slow part.
    inputs = [
        (name, *_read_image(source, predictor.spec))
        for name, source in iterate_named_sources(images)
    ]
    explanations = Explanations()
    with show_progress("Explaining", len(inputs)) as advance:
        for name, pixels, image, box in inputs:
            probabilities = predictor.compute_probabilities(pixels[None])[0]
            labels = requested or np.argsort(-probabilities, stable=True)[:top].tolist()
            predictions = [(predictor.classes[n], float(probabilities[n])) for n in labels]
            results: list[tuple[NDArray[np.float64], LinearFit | None]]
            if method == "lime":
                fits = fit_lime(predictor, pixels, box, labels, config)
                results = [(np.append(fit.weights, 0)[fit.segments], fit) for fit in fits]
            else:
                results = [(each, None) for each in compute_grad_cam(predictor, pixels, labels)]
            evidence = tuple(Attribution(*a, *b) for a, b in zip(predictions, results, strict=True))
            explanation = Explanation(name, method, image, box, evidence)
            explanations.append(
                _save_explanation(explanation, directory) if directory else explanation
            )
            advance(1)
    return explanations


def _find_class_index(label: str, classes: tuple[str, ...]) -> int:
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    if normalize_name(label) not in indices:
        hint = suggest_name(label, classes) or f" It has {format_names(classes)}."
        raise UserError(f"The run has no class '{label}'.{hint}")
    return classes.index(label) if label in classes else indices[normalize_name(label)]


def _read_image(
    source: ImageSource | UserError, spec: ImageSpec
) -> tuple[NDArray[np.uint8], Image.Image, Box]:
    if isinstance(source, UserError):
        raise source
    upright = open_upright(source, spec)
    width, height = (max(1, round(n * _DISPLAY_SIZE / max(upright.size))) for n in upright.size)
    image = upright.resize((width, height), reducing_gap=3)
    return load_pixels(source, spec), image, compute_placement(*upright.size, spec)


def _save_explanation(explanation: Explanation, directory: Path) -> Explanation:
    stem = f"{Path(explanation.path).stem[:50]}_{explanation.method}"
    png = explanation.png()
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            name = stem if number == 1 else f"{stem}_{number}"
            figure_path, csv_path = (directory / f"{name}.{kind}" for kind in ("png", "csv"))
            if not (figure_path.exists() or csv_path.exists()):
                break
        with figure_path.open("xb") as stream:
            stream.write(png)
        if explanation.method != "lime":
            return replace(explanation, files=(figure_path,))
        write_csv(csv_path, _WEIGHT_COLUMNS, _iterate_weight_rows(explanation))
    return replace(explanation, files=(figure_path, csv_path))


def _iterate_weight_rows(explanation: Explanation) -> Iterator[list[Cell]]:
    """`x` and `y` are a superpixel's centroid in the upright original, from 0 to 1."""
    left, top, right, bottom = explanation.box
    for attribution in explanation.evidence:
        if fit := attribution.fit:
            for index in np.argsort(-abs(fit.weights)).tolist():
                y, x = np.argwhere(fit.segments == index).mean(0) + 0.5
                center = (x - left) / (right - left), (y - top) / (bottom - top)
                drawn = int(index in fit.top_superpixels)
                row: list[Cell] = [attribution.label, index, float(fit.weights[index]), drawn]
                yield [*row, *(round(float(c), 4) for c in center), fit.intercept, fit.r2]
