"""The `predict` command."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fieldguide.csv_files import write_csv
from fieldguide.inference.predictor import load
from fieldguide.inference.records import ImagePrediction, PredictionList
from fieldguide.inference.sources import Images, StrPath
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.outputs import check_named_file, report_write_errors
from fieldguide.runs.records import get_prediction_columns
from fieldguide.terminal import console, show_progress, stderr_console


@dataclass
class PredictionSummary:
    """The counts of classified and of unreadable images, and the CSV file if one was written."""

    classified: int = 0
    failed: int = 0
    out: Path | None = None

    def __rich__(self) -> str:
        failures = f", could not read {self.failed:,}" if self.failed else ""
        output = f" Wrote {self.out}" if self.out else ""
        total = self.classified + self.failed
        return f"Classified {self.classified:,} of {total:,}{failures}.{output}"


def predict(
    run: StrPath,
    *paths: Images,
    out: StrPath | None = None,
    flip: bool = False,
    trust: bool = False,
    device: str = "auto",
) -> PredictionList:
    """Classify images with the model of a finished run.

    Args:
        run: The run directory.
        paths: The images, in any form that `Predictor.predict` takes.
        out: A CSV file to write the predictions to.
        flip: Average the logits of each image and its horizontal flip.
        trust: Allow a model whose code is outside fieldguide.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        A prediction for each image, in input order.
    """
    output_path = _check_output(out, run, paths)
    predictions = load(run, trust=trust, device=device).predict(*paths, flip=flip)
    if output_path:
        _write_predictions(output_path, predictions.classes, predictions)
    return predictions


def stream_predictions(
    run: StrPath,
    *paths: Images,
    out: StrPath | None = None,
    flip: bool = False,
    trust: bool = False,
    device: str = "auto",
) -> PredictionSummary:
    """As `predict`, in constant memory: print each prediction or write it to `out`, and count."""
    summary = PredictionSummary(out=_check_output(out, run, paths))
    predictor = load(run, trust=trust, device=device)

    def count_predictions() -> Iterator[ImagePrediction]:
        for prediction in predictor.stream(*paths, flip=flip):
            summary.classified += prediction.error is None
            summary.failed += prediction.error is not None
            yield prediction

    if summary.out:
        _write_predictions(summary.out, predictor.classes, _report_progress(count_predictions()))
    else:
        for prediction in count_predictions():
            console.out(prediction)
    return summary


def _report_progress(predictions: Iterable[ImagePrediction]) -> Iterator[ImagePrediction]:
    with show_progress("Predicting", None) as advance:
        for prediction in predictions:
            if prediction.error:
                stderr_console.print(prediction)
            advance(1)
            yield prediction


def _check_output(out: StrPath | None, run: StrPath, images: Iterable[Images]) -> Path | None:
    if out is None:
        return None
    data_path = RunDirectory.open(run).read_config().get("data", {}).get("path")
    inputs = [path for path in (*images, data_path) if isinstance(path, str | os.PathLike)]
    return check_named_file(out, *inputs, suffix=".csv")


def _write_predictions(
    path: Path, classes: tuple[str, ...], predictions: Iterable[ImagePrediction]
) -> None:
    with report_write_errors(path):
        write_csv(path, get_prediction_columns(classes), (p.to_row(classes) for p in predictions))
