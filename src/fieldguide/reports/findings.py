"""What a run's predictions show. The report and the selection of its thumbnails both use this."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fieldguide.data.audit import Audit, DuplicateRecord
from fieldguide.metrics.intervals import compute_accuracy_interval
from fieldguide.metrics.records import ClassMetrics
from fieldguide.runs.records import PredictionRecord, PredictionSplit

Records = Sequence[PredictionRecord]
RecordsBySplit = Mapping[PredictionSplit, Records]

LABEL_ERROR_MIN_CONFIDENCE = 0.7


class ClassResult(NamedTuple):
    """A class's test metrics, with the 95% interval of its accuracy."""

    metrics: ClassMetrics
    correct_count: int
    interval: tuple[float, float]
    group_count: int


def find_errors(predictions: Iterable[PredictionRecord]) -> list[PredictionRecord]:
    """Return the incorrect `predictions`, most confident first."""
    return sorted((p for p in predictions if p.predicted != p.label), key=lambda p: -p.confidence)


def find_confused_pairs(predictions: Records) -> list[tuple[str, str, int, float]]:
    """Return (label, predicted, count, fraction of the label's images), most frequent first."""
    support = Counter(p.label for p in predictions)
    pairs = Counter((p.label, p.predicted) for p in find_errors(predictions))
    return [(*pair, count, count / support[pair[0]]) for pair, count in pairs.most_common()]


def compute_interval(predictions: Records, groups: Mapping[str, int]) -> tuple[float, float]:
    """Return the 95% interval of the accuracy of `predictions`. `groups` has each path's group."""
    correct = [p.predicted == p.label for p in predictions]
    return compute_accuracy_interval(correct, [groups[p.path] for p in predictions])


def compute_class_results(
    per_class: Iterable[ClassMetrics], predictions: Records, groups: Mapping[str, int]
) -> list[ClassResult]:
    """Return each class's result, weakest first, and those without test images last.

    Args:
        per_class: The stored test metrics.
        predictions: The test predictions.
        groups: The sample group id of each path.
    """
    by_label = defaultdict(list)
    for prediction in predictions:
        by_label[prediction.label].append(prediction)
    results = []
    for row in sorted(per_class, key=lambda row: (row.accuracy is None, row.accuracy)):
        members, correct = by_label[row.label], round((row.accuracy or 0) * row.support)
        group_count = len({groups[p.path] for p in members})
        results.append(ClassResult(row, correct, compute_interval(members, groups), group_count))
    return results


def find_suspected_label_errors(predictions: RecordsBySplit) -> list[PredictionRecord]:
    """Return the training and validation `predictions` that confidently contradict their label.

    Test images are excluded: correcting only the labels that a model disputes would bias the test.
    """
    training = predictions.get("held_out") or predictions.get("train", ())
    errors = find_errors([*training, *predictions.get("val", ())])
    return [error for error in errors if error.confidence >= LABEL_ERROR_MIN_CONFIDENCE]


def find_consistent_duplicates(audit: Audit) -> list[tuple[DuplicateRecord, ...]]:
    """Return the sets of duplicates in `audit` that have a single label."""
    conflicts = set(audit.conflicts)
    return [duplicates for duplicates in audit.copies if duplicates not in conflicts]


def find_exemplar_paths(predictions: RecordsBySplit) -> dict[str, str]:
    """Return the path of the training image that represents each class."""
    return {name: p.path for name, p in _find_best_by_class(predictions.get("train", ())).items()}


def select_samples_to_explain(predictions: RecordsBySplit, classes: Iterable[str]) -> Records:
    """Return one test prediction of each of `classes`, then the errors. Other splits stand in."""
    candidates = predictions.get("test") or predictions.get("val") or predictions.get("train", ())
    best = _find_best_by_class(candidates)
    examples = sorted((best[c] for c in classes if c in best), key=lambda p: p.predicted != p.label)
    return list(dict.fromkeys([*examples, *find_errors(candidates)]))


def _find_best_by_class(predictions: Records) -> dict[str, PredictionRecord]:
    """Return each class's most confident correct prediction, or its least confident error."""
    ranked = sorted(predictions, key=lambda p: p.confidence * (1 if p.predicted == p.label else -1))
    return {prediction.label: prediction for prediction in ranked}
