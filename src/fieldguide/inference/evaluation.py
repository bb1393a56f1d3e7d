"""The `evaluate` command: a run's metrics on labeled images that it was not trained on."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field
from rich.console import Group
from rich.table import Table

from fieldguide.csv_files import write_csv
from fieldguide.data.config import ColumnsConfig, DataConfig
from fieldguide.data.prepare import decode_manifest
from fieldguide.data.sources.discovery import find_images
from fieldguide.data.sources.manifest import DatasetManifest, SkippedFile
from fieldguide.data.sources.names import format_names, normalize_name
from fieldguide.errors import UserError
from fieldguide.files import write_atomically
from fieldguide.formatting import format_sample_size
from fieldguide.inference.overlap import find_overlap
from fieldguide.inference.predictor import load
from fieldguide.inference.records import escape_unprintable
from fieldguide.inference.sources import StrPath
from fieldguide.metrics.calibration import compute_calibration_error
from fieldguide.metrics.classification_report import compute_classification_report
from fieldguide.metrics.records import ClassMetrics, SplitMetrics
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.outputs import OutputDirectory, check_named_directory, report_write_errors
from fieldguide.runs.records import Calibration, Predictions
from fieldguide.terminal import show_progress

_DUPLICATE_REASON = "the run trained or validated on it, or on a duplicate"
_KNOWN_GROUP_REASON = "the run trained or validated on its group"
_UNKNOWN_CLASS_REASON = "the run does not know its class"
_OUTPUT_NAMES = ("predictions.csv", "per_class.csv", "left_out.csv", "scores.json")


class ExclusionCounts(BaseModel):
    """The number of images excluded for each reason."""

    seen: int
    known_groups: int
    unknown_classes: dict[str, int]
    unreadable: int
    skipped: int


class Evaluation(SplitMetrics):
    """The fields of `scores.json`, with `per_class` metrics and each image's `predictions`."""

    accuracy_interval: tuple[float, float]
    group_count: int
    calibration: Calibration
    flip: bool
    left_out: ExclusionCounts
    notes: list[str]
    per_class: list[ClassMetrics] = Field(exclude=True, repr=False)
    predictions: Any = Field(exclude=True, repr=False)
    out: Path | None = Field(exclude=True)

    def __rich__(self) -> Group:
        table = Table("Class", "Images", "Accuracy", "Precision", "F1", box=None, pad_edge=False)
        for column in table.columns[1:]:
            column.justify = "right"
        for name, support, *metrics in self.per_class:
            if support:
                cells = ("" if value is None else f"{value:.1%}" for value in metrics)
                table.add_row(escape_unprintable(name), f"{support:,}", *cells)
        low, high = self.accuracy_interval
        lines = [
            f"\nAccuracy {self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}) "
            f"on {format_sample_size(self.n, self.group_count)}",
            f"Balanced accuracy {self.balanced_accuracy:.1%}, macro F1 {self.macro_f1:.1%}",
            f"Calibration error {self.calibration.error_before:.1%} before the temperature, "
            f"{self.calibration.error_after:.1%} after",
            *self.notes,
            *([f"Wrote {self.out}"] if self.out else []),
        ]
        return Group(table, escape_unprintable("\n".join(lines)))


def evaluate(
    run: StrPath,
    data: StrPath,
    *,
    out: StrPath | None = None,
    flip: bool = False,
    file_column: str | None = None,
    label_column: str | None = None,
    group_by: str = "auto",
    trust: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Compute a run's metrics on labeled images, without those that it trained or validated on.

    Args:
        run: The run directory.
        data: A directory, label file or archive, as for `train`.
        out: A directory to write the metrics, the predictions and the excluded files to.
        flip: Average the logits of each image and its horizontal flip.
        file_column: The label file's column of paths.
        label_column: Its column of labels.
        group_by: As `data.group_by`. The groups that the run trained on are excluded.
        trust: Allow a model whose code is outside fieldguide.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        The metrics, the predictions and the counts of excluded images.
    """
    run = RunDirectory.open(run)
    output_directory = None if out is None else _open_output_directory(out, run, data)
    predictor = load(run, trust=trust, device=device)
    classes = predictor.classes
    columns = ColumnsConfig(file=file_column, label=label_column)
    manifest = _find_manifest(data, run.read_config().get("data", {}), classes, columns, group_by)
    class_indices = {normalize_name(name): index for index, name in enumerate(classes)}
    class_indices |= {name: index for index, name in enumerate(classes)}
    names = [sample.label for sample in manifest.samples]
    labels = np.array(
        [class_indices.get(name, class_indices.get(normalize_name(name), -1)) for name in names]
    )
    if (labels < 0).all():
        raise UserError(
            f"{data} has the classes {format_names(manifest.classes)}, and the run knows only "
            f"{format_names(classes)}. Rename the classes to match."
        )

    images = decode_manifest(manifest, predictor.spec)
    reasons = dict.fromkeys(np.flatnonzero(labels < 0).tolist(), _UNKNOWN_CLASS_REASON)
    overlap = find_overlap(run, manifest, images, labels, group_by)
    reasons |= dict.fromkeys(np.flatnonzero(overlap.has_known_group).tolist(), _KNOWN_GROUP_REASON)
    reasons |= dict.fromkeys(np.flatnonzero(overlap.is_duplicate).tolist(), _DUPLICATE_REASON)
    reasons |= images.unreadable
    indices = np.delete(np.arange(len(labels)), list(reasons))
    left_out = ExclusionCounts(
        seen=list(reasons.values()).count(_DUPLICATE_REASON),
        known_groups=list(reasons.values()).count(_KNOWN_GROUP_REASON),
        unknown_classes=Counter(
            names[index] for index, reason in reasons.items() if reason == _UNKNOWN_CLASS_REASON
        ),
        unreadable=len(images.unreadable),
        skipped=len(manifest.skipped),
    )
    if not len(indices):
        causes = " ".join(_describe_exclusions(left_out))
        raise UserError(f"No image of {data} is left to evaluate. {causes}\nUse new images.")

    batches, size = [], predictor.batch_size
    pixels = (
        images.pixels[indices[start : start + size]] for start in range(0, len(indices), size)
    )
    compute_logits = partial(predictor.compute_logits, flip=flip)
    with show_progress("Evaluating", len(indices)) as advance:
        for batch_logits in map(compute_logits, pixels):
            batches.append(batch_logits)
            advance(len(batch_logits))
    logits, targets = torch.cat(batches), torch.from_numpy(labels[indices])
    calibrated = logits / predictor.temperature
    report = compute_classification_report(calibrated, targets, classes, overlap.groups[indices])

    grouping_notes = (note.replace("data.group_by", "--group-by") for note in overlap.notes)
    notes = [*manifest.notes, *grouping_notes, *_describe_exclusions(left_out)]
    if unknown := sum(left_out.unknown_classes.values()):
        strict_accuracy = int((logits.argmax(1) == targets).sum()) / (len(indices) + unknown)
        notes.append(f"With unknown classes counted as wrong, accuracy is {strict_accuracy:.1%}.")
    paths = [sample.path for sample in manifest.samples]
    evaluation = Evaluation(
        **report.overall.model_dump(),
        calibration=Calibration(
            temperature=predictor.temperature,
            error_before=compute_calibration_error(logits, targets),
            error_after=compute_calibration_error(calibrated, targets),
        ),
        flip=flip,
        left_out=left_out,
        notes=notes,
        per_class=report.per_class,
        predictions=Predictions(
            classes,
            [paths[index] for index in indices],
            labels[indices],
            predictor.calibrate(logits),
        ),
        out=output_directory and output_directory.path,
    )
    if output_directory:
        excluded = [SkippedFile(paths[index], reason) for index, reason in sorted(reasons.items())]
        _write_results(output_directory, evaluation, [*excluded, *manifest.skipped])
    return evaluation


def _open_output_directory(out: StrPath, run: RunDirectory, data: StrPath) -> OutputDirectory:
    path = check_named_directory(out, run, data)
    if RunDirectory(path).exists():
        raise UserError(
            f"{out} is a run, and its own predictions would be lost. "
            f"Try --out {path / 'evaluation'}"
        )
    if Path(data).expanduser().resolve() in path.resolve().glob("*.csv"):
        raise UserError(f"{out} contains the label file {data}. Set --out elsewhere.")
    scores_file = path / "scores.json"
    is_legacy = scores_file.is_file() and b'"left_out": {' in scores_file.read_bytes()
    directory = OutputDirectory(path, _OUTPUT_NAMES if is_legacy else ())
    # The four files belong together, so none is written under another name.
    if conflicts := [name for name in _OUTPUT_NAMES if not directory.can_write(name)]:
        raise UserError(
            f"{path / conflicts[0]} is not as fieldguide wrote it. Set --out elsewhere."
        )
    return directory


def _find_manifest(
    data: StrPath,
    data_config: Mapping[str, Any],
    classes: tuple[str, ...],
    requested: ColumnsConfig,
    group_by: str,
) -> DatasetManifest:
    """Read `data` as the run read its own: with its display names and, if there, its columns."""
    names = {name: name for name in classes} | (data_config.get("display_names") or {})

    def read_manifest(roles: Iterable[str]) -> DatasetManifest:
        inherited = {role: run_columns.get(role) for role in roles}
        columns = ColumnsConfig(**inherited | requested.model_dump(exclude_none=True))
        config = DataConfig(
            path=str(Path(data)), columns=columns, display_names=names, group_by=group_by
        )
        return find_images(config, min_classes=1)

    run_columns = dict(data_config.get("columns") or {})
    if group_by != "auto":
        run_columns["group"] = None
    for roles in (("file", "label", "group"), ("file", "label"), ("group",)):
        if any(map(run_columns.get, roles)):
            with suppress(UserError):
                return read_manifest(roles)
    try:
        return read_manifest(())
    except UserError as error:
        advice = re.sub(r"data\.columns\.(file|label)=?", r"--\1-column ", str(error))
        raise UserError(advice.replace("  ", " ")) from error


def _describe_exclusions(left_out: ExclusionCounts) -> list[str]:
    unknown = left_out.unknown_classes
    counts = {
        "that the run trained or validated on, duplicates included": left_out.seen,
        "whose group id the run trained or validated on (if the ids only coincide, "
        "add --group-by none)": left_out.known_groups,
        f"of classes that the run does not know ({format_names(unknown)})": sum(unknown.values()),
        "that cannot be read": left_out.unreadable,
    }
    return [
        f"Excluded {n:,} image{'s' * (n > 1)} {description}."
        for description, n in counts.items()
        if n
    ]


def _write_results(
    directory: OutputDirectory, evaluation: Evaluation, left_out: list[SkippedFile]
) -> None:
    with report_write_errors(directory.path):
        writer = RunDirectory(directory.path)
        with directory.reserve("predictions.csv"):
            writer.write_predictions(evaluation.predictions)
        with directory.reserve("per_class.csv"):
            writer.write_per_class(evaluation.per_class)
        with directory.reserve("left_out.csv") as path:
            write_csv(path, ("path", "reason"), ((file.path, file.reason) for file in left_out))
        with directory.reserve("scores.json") as path, write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(evaluation.model_dump(), indent=2) + "\n")
