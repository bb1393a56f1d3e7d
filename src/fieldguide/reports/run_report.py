"""The page that every run ends with, and the `report` command that rebuilds it."""

import io
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from PIL import Image

from fieldguide.errors import UserError
from fieldguide.files import write_atomically
from fieldguide.metrics.confusion import compute_confusion_matrix
from fieldguide.reports import figures, findings
from fieldguide.reports.confusion import select_classes
from fieldguide.reports.page import write_page
from fieldguide.reports.thumbnails import PNG_SIGNATURE
from fieldguide.runs.directory import RunDirectory, report_damage
from fieldguide.runs.outputs import OutputDirectory
from fieldguide.runs.records import PREDICTION_SPLITS, PredictionRecord, RunMetrics

if TYPE_CHECKING:
    from fieldguide.explanations.explanation import Method


@dataclass(frozen=True)
class Report:
    """The files that `report` wrote."""

    page: Path
    figures: tuple[Path, ...]
    explained: tuple[str, ...]
    """The paths, in the data, of the images whose explanations are on the page."""

    def __str__(self) -> str:
        explained = f" ({len(self.explained)} explained)" if self.explained else ""
        names = ", ".join(dict.fromkeys(figure.stem for figure in self.figures))
        directory = self.figures[0].parent
        return f"Report: {self.page}{explained}\nFigures, as PDF and PNG: {directory} ({names})"

    __rich__ = __str__


class _ReportBuilder:
    """Reads a run directory and draws its charts. Each attribute is a variable of `run.html`."""

    def __init__(self, run: RunDirectory, metrics: RunMetrics) -> None:
        self.run, self.metrics = run, metrics
        self.config, self.metadata = run.read_config(), run.read_metadata()
        self.audit, self.thumbnails = run.read_audit(), run.read_thumbnails()
        self.predictions = {split: run.read_predictions(split) for split in PREDICTION_SPLITS}
        self.groups = {row.path: row.group for row in run.read_split()}
        self.history, test = run.read_history(), self.predictions["test"]
        self.classes = findings.compute_class_results(run.read_per_class(), test, self.groups)
        self.confusion = compute_confusion_matrix(test, metrics.classes)
        self.explanations: list[tuple[PredictionRecord, bytes]] = []
        self.figures = {
            name: figures.draw_training_curve(self.history, name, metrics.kept_epoch)
            for name in ("accuracy", "loss")
        }
        if test:
            self.figures["class_spread"] = figures.draw_accuracy_histogram(self.classes)
            self.figures["reliability"] = figures.draw_reliability(test, self.groups)
            self.figures["confusion"] = figures.draw_confusion_matrix(
                self.confusion, metrics.classes
            )

    def write_page(self, method: str = "") -> Path:
        data: dict[str, Any] = self.config.get("data", {})
        name = PurePath(str(data["path"])).name if data.get("path") else data.get("name")
        groups = {s: {self.groups[p.path] for p in rows} for s, rows in self.predictions.items()}
        return write_page(
            self.run.report_file,
            "run.html",
            **vars(self),
            title=name or self.run.path.resolve().name,
            input_size=data.get("size", 64),
            command=shlex.join(["fieldguide", "train", *self.metadata.arguments]),
            group_counts={split: len(ids) for split, ids in groups.items()},
            matrix_size=len(select_classes(self.confusion)),
            charts={k: figures.encode_figure(v, "svg").decode() for k, v in self.figures.items()},
            method=method,
        )

    def save_figures(self) -> tuple[Path, ...]:
        if self.metrics.test.n:
            self.figures["per_class"] = figures.draw_class_accuracies(self.classes)
        files = {f"{k}.{suffix}": v for k, v in self.figures.items() for suffix in ("pdf", "png")}
        legacy_names = files if self.metrics.format == 1 else ()
        directory, paths = OutputDirectory(self.run.figures_directory, legacy_names), []
        for name, figure in files.items():
            with directory.reserve(name) as path, write_atomically(path) as temporary_path:
                temporary_path.write_bytes(figures.encode_figure(figure, path.suffix[1:]))
            paths.append(path)
        return tuple(paths)

    def add_explanations(self, count: int, method: "Method", trust: bool) -> None:
        from fieldguide.explanations.explanation import explain

        ranked = findings.select_samples_to_explain(self.predictions, self.metrics.classes)
        lossless = [p for p in ranked if self.thumbnails.get(p.path, b"").startswith(PNG_SIGNATURE)]
        images = [Image.open(io.BytesIO(self.thumbnails[p.path])) for p in lossless[:count]]
        results = explain(self.run, *images, method=method, trust=trust)
        for prediction, result in zip(lossless[:count], results, strict=True):
            self.explanations.append((prediction, replace(result, path=prediction.path).png()))


def write_report(run: RunDirectory, metrics: RunMetrics) -> Path:
    """Write the page of `run`, which need not have stored its `metrics` yet. Return its path."""
    return _ReportBuilder(run, metrics).write_page()


def report(
    run: str | os.PathLike[str], *, explain: int = 0, method: "Method" = "lime", trust: bool = False
) -> Report:
    """Rebuild a run's page, and save its figures as PDF and PNG.

    Args:
        run: The directory of a finished run.
        explain: The maximum number of explanations on the page: one image of each class, then the
            most confident errors. The model is loaded only if this is positive.
        method: `lime` or `gradcam`.
        trust: Allow the model to import code from outside fieldguide.

    Returns:
        The paths of the page, the figures and the explained images.
    """
    if explain < 0:
        raise UserError(f"--explain must be at least 0, not {explain}.")
    directory = RunDirectory.open(run)
    with report_damage(directory):
        builder = _ReportBuilder(directory, directory.metrics())
    if explain:
        builder.add_explanations(explain, method, trust)
    explained = tuple(prediction.path for prediction, _ in builder.explanations)
    return Report(builder.write_page(method), builder.save_figures(), explained)
