import io
import math

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fieldguide.formatting import format_percent
from fieldguide.metrics.confusion import compute_confusion_matrix
from fieldguide.reports import figures, findings
from fieldguide.reports.confusion import select_classes
from fieldguide.runs.records import ClassMetrics, EpochRecord, PredictionRecord


@pytest.fixture
def predictions():
    rng = np.random.default_rng(0)
    columns = rng.choice([*"abc"], 300), rng.choice([*"ab"], 300), rng.uniform(0.3, 1, 300)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [PredictionRecord(str(index), *row) for index, row in enumerate(rows)]


def test_reliability_agrees_with_scikit_learn(predictions):
    correct = [p.label == p.predicted for p in predictions]
    expected = calibration_curve(correct, [p.confidence for p in predictions], n_bins=10)
    figure = figures.draw_reliability(predictions, {p.path: int(p.path) for p in predictions})
    points = sorted(figure.axes[0].lines[-1].get_xydata().tolist())
    np.testing.assert_allclose(np.transpose(points)[::-1], expected)


def test_reliability_intervals_use_groups(predictions):
    figure = figures.draw_reliability(predictions, {p.path: 0 for p in predictions})
    segments = np.array(figure.axes[0].collections[0].get_segments())
    assert np.ptp(segments[..., 1], axis=1).min() > 0.8


def test_confusion_agrees_with_scikit_learn(predictions):
    _, labels, predicted, _ = zip(*predictions, strict=True)
    expected = metrics.confusion_matrix(labels, predicted, labels=["c", "a", "b"])
    assert (compute_confusion_matrix(predictions, ["c", "a", "b"]) == expected).all()
    off_diagonal = expected[~np.eye(3, dtype=bool) & (expected > 0)]
    pairs = findings.find_confused_pairs(predictions)
    assert [pair[2] for pair in pairs] == sorted(off_diagonal, reverse=True)
    label, _, count, fraction = pairs[0]
    assert fraction == count / labels.count(label)


def test_excerpt_of_many_classes_has_the_most_frequent_error():
    confusion = np.eye(500, dtype=int) * 5 + np.eye(500, k=1, dtype=int)
    confusion[499, 250] = 3
    indices = select_classes(confusion)
    assert len(indices) == 60
    assert {499, 250} <= set(indices)


def test_only_classes_without_errors_count_as_100_percent():
    rows = [(2, 0.0), (2, 0.5), (2, 0.5), (10, 0.7), (100, 0.99), (2, 1.0), (0, None)]
    per_class = [ClassMetrics("c", n, accuracy, None, None) for n, accuracy in rows]
    figure = figures.draw_accuracy_histogram(findings.compute_class_results(per_class, [], {}))
    bars = {round(bar.get_center()[0], 6): bar.get_height() for bar in figure.axes[0].patches}
    assert bars == {0: 1, 0.5: 2, 0.7: 1, 0.9: 1, 1: 1}
    assert [format_percent(x) for x in (0.9999, 1, None)] == ["99.9%", "100.0%", "–"]


@pytest.mark.parametrize("loss", [0, 1e-30, 1, 1e30])
def test_loss_axis_contains_the_curve(loss):
    figure = figures.draw_training_curve([EpochRecord(1, loss, 1, None, None, 0, 1)], "loss", 1)
    low, high = figure.axes[0].get_ylim()
    assert low == 0 <= loss < high
    assert figures.encode_figure(figure, "svg").startswith(b"<svg")


def test_empty_history_gives_a_figure_without_curves():
    assert len(figures.draw_training_curve([], "loss", 0).axes[0].lines) == 1


def test_diverged_epoch_is_omitted_from_the_curve():
    history = [
        EpochRecord(1, 2.0, 0.5, 1.5, 0.4, 0, 1),
        EpochRecord(2, math.nan, 0.5, math.inf, 0.4, 0, 1),
    ]
    lines = figures.draw_training_curve(history, "loss", 1).axes[0].lines
    assert [line.get_xydata().tolist() for line in lines[:2]] == [[[1, 2.0]], [[1, 1.5]]]


def test_names_in_a_figure_stay_text():
    names = ["$x_1$<b>", "$\\broken{$", "caf\udce9"]
    figure = figures.draw_confusion_matrix(np.array([[3, 1, 0], [0, 0, 0], [0, 0, 2]]), names)
    assert figures.encode_figure(figure, "pdf").startswith(b"%PDF")
    svg = figures.encode_figure(figure, "svg").decode()
    assert [svg.count(f">{name}<") for name in ("$x_1$&lt;b&gt;", names[1], "caf?")] == [2, 2, 2]
    cells = {t.get_position(): t.get_text() for t in figure.texts if t.get_text().isdigit()}
    assert cells == {(0, 0): "3", (1, 0): "1", (2, 2): "2"}


def test_confusion_matrix_is_cropped_around_its_longest_name():
    figure = figures.draw_confusion_matrix(np.eye(2, dtype=int), ["W" * 30, "b"])
    pixels = np.asarray(Image.open(io.BytesIO(figures.encode_figure(figure, "png"))))
    assert all((edge == 255).all() for edge in (pixels[[0, -1]], pixels[:, [0, -1]]))
