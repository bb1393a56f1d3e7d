"""The statistics of one table row, from its seeds and folds."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fieldguide.analysis.groups import RunGroup, group_by_key
from fieldguide.analysis.results import RunResult
from fieldguide.data.config import SPLITS
from fieldguide.errors import UserError, suggest_name
from fieldguide.metrics import confusion
from fieldguide.metrics.cluster_variance import GroupTotals
from fieldguide.metrics.intervals import FoldMetrics, compute_pooled_interval, compute_pooled_mean
from fieldguide.metrics.records import ClassMetrics, SplitMetrics

RANKING_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "loss")
"""The metrics by which the best row can be selected."""
_NON_METRIC_FIELDS = ("n", "group_count", "accuracy_interval")

Record = dict[str, Any]


class Metric(NamedTuple):
    """A field of `SplitMetrics` on one split. Its string form is its key in a `Record`."""

    split: str
    name: str

    def __str__(self) -> str:
        return f"{self.split}_{self.name}"


ACCURACY = Metric("test", "accuracy")


def parse_metric(text: str, groups: Iterable[RunGroup]) -> Metric:
    """Parse `accuracy` (test split) or `val.accuracy`. The configs of `groups` add user metrics."""
    names = [name for name in SplitMetrics.model_fields if name not in _NON_METRIC_FIELDS]
    names += {key.split(".")[1] for g in groups for key in g.config if key.startswith("metrics.")}
    known = {f"{split}_{name}": Metric(split, name) for split in SPLITS for name in names}
    known |= {name: Metric("test", name) for name in names}
    if metric := known.get(text.replace(".", "_").replace("/", "_")):
        return metric
    hint = suggest_name(text, known) or f" Choose from {', '.join(names)}."
    raise UserError(f"There is no metric '{text}'.{hint}")


def summarize_row(group: RunGroup, metrics: Sequence[Metric]) -> Record:
    """Return the mean and standard deviation of `metrics`, the test sample size, and the cost."""
    runs = [run.metrics for run in group.finished]
    image_count = sum(fold[0].metrics.test.n for fold in group.folds)
    if len(runs) == 1 and runs[0].test.accuracy_interval:  # no predictions need to be read
        interval, group_count = (
            _name_limits(runs[0].test.accuracy_interval),
            runs[0].test.group_count,
        )
    else:
        ids = group.find_sample_groups()
        totals = None if ids is None else GroupTotals.from_images(group.image_accuracies, ids)
        interval, group_count = _estimate_interval(_get_fold_metrics(group, ACCURACY), totals)
    record: Record = {}
    for metric in metrics:
        record[str(metric)] = compute_mean(group, metric)
        record[f"{metric}_std"] = _compute_std(_get_fold_metrics(group, metric))
        record |= interval if metric == ACCURACY else {}
    return record | {
        "test_images": image_count if runs else None,
        "test_groups": group_count if runs else None,
        "parameters": max((run.parameters.trainable for run in runs), default=None),
        "seconds": _average(run.seconds.total for run in runs),
    }


def summarize_classes(group: RunGroup) -> list[Record]:
    """Return the test metrics of each class of `group`, which must have a finished run."""
    by_fold = [[_compute_class_metrics([run]) for run in runs] for runs in group.folds]
    by_seed, ids = _pool_folds(group), group.find_sample_groups()
    labels = np.array([] if ids is None else [label for label, _ in group.test_images])
    records = []
    for index, name in enumerate(group.finished[0].metrics.classes):
        folds = [
            FoldMetrics(seeds[0][index].support, [seed[index].accuracy or 0.0 for seed in seeds])
            for seeds in by_fold
            if seeds[0][index].support
        ]
        totals = None
        if ids is not None and (mask := labels == name).any():
            totals = GroupTotals.from_images(group.image_accuracies[mask], ids[mask])
        interval, group_count = _estimate_interval(folds, totals)
        records.append(
            {
                "class": name,
                "test_images": sum(fold.n for fold in folds),
                "test_accuracy": compute_pooled_mean(folds) if folds else None,
                "test_accuracy_std": _compute_std(folds),
                **interval,
                "test_precision": _average(seed[index].precision for seed in by_seed),
                "test_f1": _average(seed[index].f1 for seed in by_seed),
                "test_groups": group_count,
            }
        )
    return records


def get_sample_sizes(records: Iterable[Record]) -> set[tuple[int, int]]:
    """Return the distinct (test image count, sample group count) pairs of finished rows."""
    return {(r["test_images"], r["test_groups"]) for r in records if r["test_images"] is not None}


def compute_mean(group: RunGroup, metric: Metric) -> float | None:
    """Return the mean of `metric` over the seeds and folds of `group`, or None if it has none."""
    folds = _get_fold_metrics(group, metric)
    if len(folds) > 1 and str(metric) in ("test_balanced_accuracy", "test_macro_f1"):
        # A mean over classes is not a mean over images, so it needs the pooled predictions.
        seeds = [seed for seed in _pool_folds(group) if any(row.support for row in seed)]
        values = [confusion.compute_macro_metrics(seed)[metric.name] for seed in seeds]
        return fmean(values, weights=[sum(row.support for row in seed) for seed in seeds])
    return compute_pooled_mean(folds) if folds else None


def rank_rows(groups: Iterable[RunGroup], name: str) -> list[RunGroup]:
    """Sort the `groups` that were validated by the metric `name`, best first, and then by loss."""

    def get_sort_key(group: RunGroup) -> list[float]:
        loss, value = (compute_mean(group, Metric("val", each)) for each in ("loss", name))
        values = [loss] if name == "loss" or value is None else [-value, loss]
        return [math.inf if x is None or math.isnan(x) else x for x in values]

    validated = (group for group in groups if _get_fold_metrics(group, Metric("val", name)))
    return sorted(validated, key=get_sort_key)


def find_best_rows(groups: Iterable[RunGroup], name: str) -> set[RunGroup]:
    """Return the best by the metric `name` of each set of `groups` with equal validation images."""
    by_data: dict[frozenset[str | None], list[RunGroup]] = {}
    for group in rank_rows(groups, name):
        fingerprints = frozenset(run.metadata.data_fingerprint for run in group.finished)
        by_data.setdefault(fingerprints, []).append(group)
    complete = (rows for data, rows in by_data.items() if not any(data < x for x in by_data))
    return {rows[0] for rows in complete if len(rows) > 1}


def _get_fold_metrics(group: RunGroup, metric: Metric) -> list[FoldMetrics]:
    folds = []
    for runs in group.folds:
        splits = [dict(getattr(run.metrics, metric.split)) for run in runs]
        values: list[Any] = [split.get(metric.name) for split in splits]
        if splits[0]["n"] and None not in values:
            folds.append(FoldMetrics(splits[0]["n"], values))
    return folds


def _compute_class_metrics(runs: Sequence[RunResult]) -> list[ClassMetrics]:
    classes, predictions = runs[0].metrics.classes, (p for run in runs for p in run.predictions)
    counts = confusion.compute_confusion_matrix(predictions, classes)
    return confusion.compute_class_metrics(counts, classes)


def _pool_folds(group: RunGroup) -> list[list[ClassMetrics]]:
    """Return each seed's per-class metrics, from its predictions on all folds."""
    return [*map(_compute_class_metrics, group_by_key(group.finished, lambda run: run.seed))]


def _estimate_interval(
    folds: Sequence[FoldMetrics], totals: GroupTotals | None
) -> tuple[Record, int]:
    """Return the limits of the accuracy's interval, and the number of sample groups."""
    interval = compute_pooled_interval(folds, totals) if folds else (None, None)
    return _name_limits(interval), len(totals.sizes) if totals else sum(fold.n for fold in folds)


def _name_limits(interval: Sequence[float | None]) -> Record:
    return {"test_accuracy_low": interval[0], "test_accuracy_high": interval[1]}


def _average(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _compute_std(folds: Sequence[FoldMetrics]) -> float | None:
    """Over all runs. statistics.stdev would raise on an infinite loss."""
    values = [value for fold in folds for value in fold.values]
    if len(values) < 2:
        return None
    return round(math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1), 14)
