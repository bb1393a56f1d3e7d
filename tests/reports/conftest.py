"""Data sets and runs generated in memory, so that the pages are tested without training."""

from collections import Counter

import numpy as np
import pytest

from fieldguide.data.audit import Audit, DuplicateRecord
from fieldguide.data.config import SPLITS
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.sources.manifest import SkippedFile
from fieldguide.reports.data_report import compute_majority_baseline
from fieldguide.reports.thumbnails import select_thumbnails
from fieldguide.runs import records
from fieldguide.runs.directory import RunDirectory

SPECIAL_NAMES = ("<b>a&b</b>", "$x_1$")


@pytest.fixture
def make_dataset(tmp_path):
    def make(classes=2, *, train=4, val=2, test=4, size=16, channels=3, group_size=1):
        """The last of three or more classes has training images only."""
        names = (*SPECIAL_NAMES, *(f"class {number}" for number in range(2, classes)))
        split_sizes = {"train": train, "val": val, "test": test}
        samples = [
            (label, split)
            for label in range(classes)
            for split in (SPLITS if label < max(2, classes - 1) else ["train"])
            for _ in range(split_sizes[split])
        ]
        paths = tuple(f'{names[label]}/"{row}".png' for row, (label, _) in enumerate(samples))
        last = len(samples) - 1

        def create_duplicates(*rows):
            return tuple(
                DuplicateRecord(path=paths[r], label=names[samples[r][0]], split="train")
                for r in rows
            )

        rng = np.random.default_rng(0)
        return PreparedDataset(
            root=tmp_path / "<i>data",
            classes=names,
            spec=ImageSpec(size=size, channels=channels),
            paths=paths,
            labels=np.array([label for label, _ in samples]),
            pixels=rng.integers(0, 256, (len(samples), size, size, channels), dtype=np.uint8),
            digests=np.zeros(len(samples), "S32"),
            signatures=np.zeros((len(samples), 8), np.uint8),
            original_sizes=np.array([(10 + row, 20) for row in range(len(samples))]),
            groups=np.arange(len(samples)) // group_size,
            split_indices={s: np.flatnonzero([split == s for _, split in samples]) for s in SPLITS},
            audit=Audit(
                skipped=(SkippedFile("<script>bad.jpg", "it is <u>truncated</u>"),),
                copies=(create_duplicates(1, 2), create_duplicates(0, last)),
                notes=("A note on <b>a&b</b>.",),
            ),
            fingerprint="0",
        )

    return make


@pytest.fixture
def make_run(tmp_path):
    def make(dataset, *, error_rate=0.3):
        """A finished run whose model misclassifies a random `error_rate` of the images."""
        run, rng, classes = (
            RunDirectory(tmp_path / "run"),
            np.random.default_rng(1),
            dataset.classes,
        )
        predictions, metrics = {}, {}
        for split, rows in dataset.split_indices.items():
            labels = dataset.labels[rows]
            offsets = (rng.random(len(rows)) < error_rate) * rng.integers(
                1, len(classes), len(rows)
            )
            confidence = rng.uniform(0.51, 1, (len(rows), 1))
            one_hot = np.eye(len(classes))[(labels + offsets) % len(classes)]
            probabilities = np.where(one_hot, confidence, (1 - confidence) / (len(classes) - 1))
            paths = [dataset.paths[row] for row in rows]
            result = records.Predictions(classes, paths, labels, probabilities)
            predictions[split] = result.to_records()
            accuracy = np.mean(offsets == 0) if len(rows) else None
            metrics[split] = records.SplitMetrics(
                n=len(rows), accuracy=accuracy, balanced_accuracy=accuracy, macro_f1=accuracy
            )
            if split == "test":
                run.write_predictions(result)
            else:
                run.write_prediction_records(split, predictions[split])
        run.write_prediction_records("held_out", [])
        run.write_split(
            records.SplitRow(dataset.paths[r], classes[dataset.labels[r]], split, dataset.groups[r])
            for split, rows in dataset.split_indices.items()
            for r in rows
        )
        support = Counter(p.label for p in predictions["test"])
        correct = Counter(p.label for p in predictions["test"] if p.label == p.predicted)
        run.write_per_class(
            records.ClassMetrics(c, n, correct[c] / n if n else None, None, None)
            for c, n in ((c, support[c]) for c in classes)
        )
        validated = (0.7, 0.6) if metrics["val"].n else (None, None)
        run.write_history(
            records.EpochRecord(n, 1 / n, 1 - 1 / n, *validated, 1e-3, 1) for n in (1, 2, 3)
        )
        run.write_thumbnails(select_thumbnails(dataset, predictions))
        run.write_audit(dataset.audit)
        run.write_config({"data": {"path": str(dataset.root), "size": dataset.spec.size}})
        run.write_metadata(
            records.RunMetadata(arguments=["my <data>", "seed=1"], choices={"model": "cnn"})
        )
        errors = (0.2, 0.1) if metrics["test"].n else (None, None)
        run.write_metrics(
            records.RunMetrics(
                classes=list(classes),
                parameters=records.Parameters(trainable=10, total=20),
                seconds=records.Seconds(total=4, epochs=[1, 1, 1]),
                kept_epoch=2,
                baseline=compute_majority_baseline(dataset),
                calibration=records.Calibration(
                    temperature=1.5, error_before=errors[0], error_after=errors[1]
                ),
                **metrics,
            )
        )
        return run

    return make
