"""From trained weights to the files of a finished run."""

from typing import Any

import numpy as np
import torch
from lightning import Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch import Tensor, nn

from fieldguide.acceleration.hardware import autocast
from fieldguide.data.config import SPLITS, Split
from fieldguide.data.datamodule import ImageDataModule
from fieldguide.data.dataset import PreparedDataset
from fieldguide.metrics.calibration import compute_calibration_error, fit_temperature
from fieldguide.metrics.classification_report import compute_classification_report
from fieldguide.metrics.collection import update_user_metric
from fieldguide.metrics.confusion import compute_confusion_matrix
from fieldguide.models.classifier import get_logits
from fieldguide.models.serialization import save_classifier
from fieldguide.reports.data_report import compute_majority_baseline
from fieldguide.reports.figures import draw_confusion_matrix
from fieldguide.reports.thumbnails import select_thumbnails
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import Calibration, Parameters, Predictions, RunMetrics, SplitRow
from fieldguide.tasks.classification import ClassificationTask
from fieldguide.terminal import show_progress
from fieldguide.training.callbacks import get_summary_writers


def count_parameters(module: nn.Module) -> Parameters:
    trainable = sum(p.numel() for p in module.parameters() if p.requires_grad)
    return Parameters(trainable=trainable, total=sum(p.numel() for p in module.parameters()))


def write_data_files(run: RunDirectory, dataset: PreparedDataset) -> None:
    """Write the split, the fingerprints and the audit."""
    used = sorted((int(i), split) for split in SPLITS for i in dataset.split_indices[split])
    run.write_split(
        SplitRow(
            dataset.paths[i], dataset.classes[dataset.labels[i]], split, int(dataset.groups[i])
        )
        for i, split in used
    )
    indices = [index for index, _ in used]
    digests, signatures = dataset.digests[indices], dataset.signatures[indices]
    run.write_fingerprints(digests, signatures, dataset.group_hashes)
    run.write_audit(dataset.audit)


def write_held_out_predictions(
    run: RunDirectory, dataset: PreparedDataset, logits: Tensor | None
) -> None:
    """Write the cross-validated `logits` (training images, classes) of a solved head, if any."""
    records = [] if logits is None else _create_predictions(dataset, "train", logits).to_records()
    run.write_prediction_records("held_out", records)


def save_and_score(
    run: RunDirectory, task: ClassificationTask, datamodule: ImageDataModule
) -> dict[str, Any]:
    """Calibrate and save the model, write its predictions, and return fields of `RunMetrics`."""
    classifier, dataset = task.eval().classifier, datamodule.dataset
    logits = {split: _compute_logits(task, datamodule, split) for split in SPLITS}
    labels = {s: torch.from_numpy(dataset.labels[i]) for s, i in dataset.split_indices.items()}
    temperature = fit_temperature(logits["val"], labels["val"])
    classifier.card = classifier.card.model_copy(update={"temperature": temperature})
    save_classifier(classifier, run.model_file)

    results: dict[str, Any] = {"baseline": compute_majority_baseline(dataset)}
    records: dict[Any, Any] = {"held_out": run.read_predictions("held_out")}
    for split in SPLITS:
        calibrated, groups = (
            logits[split] / temperature,
            dataset.groups[dataset.split_indices[split]],
        )
        report = compute_classification_report(calibrated, labels[split], dataset.classes, groups)
        user_metrics = _compute_user_metrics(task, calibrated, labels[split])
        results[split] = report.overall.model_dump() | user_metrics
        predictions = _create_predictions(dataset, split, calibrated)
        records[split] = predictions.to_records()
        if split == "test":
            run.write_predictions(predictions)
            run.write_per_class(report.per_class)
        else:
            run.write_prediction_records(split, records[split])
    run.write_thumbnails(select_thumbnails(dataset, records))
    results["calibration"] = Calibration(
        temperature=temperature,
        error_before=compute_calibration_error(logits["test"], labels["test"]),
        error_after=compute_calibration_error(logits["test"] / temperature, labels["test"]),
    )
    return results


def log_confusion_matrix(
    trainer: Trainer, run: RunDirectory, metrics: RunMetrics, step: int
) -> None:
    """Add the test set's confusion matrix to TensorBoard."""
    for writer in get_summary_writers(trainer) if metrics.test.n else ():
        confusion = compute_confusion_matrix(run.read_predictions("test"), metrics.classes)
        canvas = FigureCanvasAgg(draw_confusion_matrix(confusion, tuple(metrics.classes)))
        canvas.draw()
        pixels = np.asarray(canvas.buffer_rgba())[..., :3]
        writer.add_image("test_confusion_matrix", pixels, step, dataformats="HWC")


@torch.no_grad()
def _compute_logits(task: ClassificationTask, datamodule: ImageDataModule, split: Split) -> Tensor:
    """Each batch is stored at its samples' indices, so no prediction can get another's label."""
    indices = datamodule.dataset.split_indices[split]
    logits = torch.empty(len(indices), task.num_classes)
    loader = datamodule.create_evaluation_loader(split)
    with show_progress(f"Scoring {split}", len(loader)) as advance:
        for batch in loader:
            with autocast(task.device, task.classifier.card.precision):
                outputs = task(batch.inputs.to(task.device))
            logits[indices.searchsorted(batch.indices.numpy())] = get_logits(outputs).cpu()
            advance(1)
    return logits


def _create_predictions(dataset: PreparedDataset, split: Split, logits: Tensor) -> Predictions:
    indices = dataset.split_indices[split]
    paths = [dataset.paths[index] for index in indices]
    return Predictions(dataset.classes, paths, dataset.labels[indices], logits.softmax(1).numpy())


def _compute_user_metrics(
    task: ClassificationTask, logits: Tensor, labels: Tensor
) -> dict[str, Any]:
    values = dict.fromkeys(task.test_metrics.user_metrics)
    for name, metric in task.test_metrics.user_metrics.items() if len(labels) else ():
        update_user_metric(metric := metric.clone().cpu(), logits, labels)
        values[name] = value if (value := float(metric.compute())) == value else None  # not NaN
    return values
