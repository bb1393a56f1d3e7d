import csv
import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, log_loss
from tiny import replace_classifier

from fieldguide import UserError, evaluate, predict
from fieldguide.models.serialization import load_classifier
from fieldguide.terminal import console


def read_rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_on_its_own_data_only_the_test_images_count(cnn_run, shapes):
    result, metrics = evaluate(cnn_run, shapes), cnn_run.metrics()
    assert result.left_out.seen == metrics.train.n + metrics.val.n
    assert result.predictions.paths == [record.path for record in cnn_run.read_predictions()]
    assert result.accuracy == metrics.test.accuracy
    assert result.loss == pytest.approx(metrics.test.loss, abs=1e-3)
    assert dict(result.calibration) == pytest.approx(dict(metrics.calibration), abs=1e-3)


def test_metrics_match_scikit_learn_and_scipy(cnn_run, new_shapes, tmp_path):
    data = shutil.copytree(new_shapes, tmp_path / "data")
    for number in range(3):
        (data / "disc" / f"{number}.png").rename(data / "square" / f"wrong{number}.png")
    result = evaluate(cnn_run, data, out=tmp_path / "out", flip=True)
    rows = read_rows(tmp_path / "out" / "predictions.csv")
    predictions = predict(cnn_run, [data / row["path"] for row in rows], flip=True)
    labels, predicted = [row["label"] for row in rows], [a.predicted for a in predictions]
    assert [row["predicted"] for row in rows] == predicted
    correct_count = int(np.equal(labels, predicted).sum())
    metrics = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert metrics["accuracy"] == result.accuracy == correct_count / 12 < 1
    interval = binomtest(correct_count, 12).proportion_ci(method="wilson")
    assert metrics["accuracy_interval"] == pytest.approx(list(interval))
    assert metrics["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert metrics["loss"] == pytest.approx(log_loss(labels, predictions.probabilities), abs=1e-2)
    assert [row["support"] for row in read_rows(tmp_path / "out" / "per_class.csv")] == list("174")


def test_duplicates_unknown_classes_and_unreadable_files_are_excluded_and_counted(
    cnn_run, shapes, new_shapes, tmp_path
):
    data = shutil.copytree(new_shapes, tmp_path / "data")
    (data / "disc").rename(data / "moon")
    (data / "square" / "broken.png").write_bytes(b"no image")
    seen = {row.split: shapes / row.path for row in cnn_run.read_split()}
    shutil.copy(seen["val"], data / "square" / "same.png")
    Image.open(seen["train"]).resize((96, 80)).save(data / "stripe" / "again.jpg", quality=95)
    result = evaluate(cnn_run, data, out=tmp_path / "out")
    assert result.n == 8
    assert result.left_out.model_dump() == {
        "seen": 2,
        "known_groups": 0,
        "unknown_classes": {"moon": 4},
        "unreadable": 1,
        "skipped": 0,
    }
    assert len(read_rows(tmp_path / "out" / "left_out.csv")) == 7
    with console.capture() as printed:
        console.print(result)
    assert f"counted as wrong, accuracy is {result.accuracy * 8 / 12:.1%}" in printed.get()


def test_classes_match_by_name(run_copy, new_shapes, tmp_path):
    expected = evaluate(run_copy, new_shapes).predictions.labels
    classifier = load_classifier(run_copy.model_file)
    classifier.card = classifier.card.model_copy(update={"classes": ("Zéro", "one", "two")})
    replace_classifier(run_copy, classifier)
    config = run_copy.read_config()
    config["data"] |= {"display_names": {"1": "one"}, "columns": {"label": "kind"}}
    run_copy.write_config(config)
    data = shutil.copytree(new_shapes, tmp_path / "data")
    names = {"disc": unicodedata.normalize("NFD", "zéro"), "square": "1", "stripe": "TWO"}
    lines = [f"{f.relative_to(data)},{names[f.parent.name]}" for f in data.glob("*/*.png")]
    for header in ("file,kind", "file,label"):
        (data / "labels.csv").write_text("\n".join([header, *lines]), "utf-8")
        actual = evaluate(run_copy, data / "labels.csv").predictions.labels
        np.testing.assert_array_equal(actual, expected)


def test_evaluate_raises_if_every_image_is_excluded(cnn_run, shapes, tmp_path):
    row = next(row for row in cnn_run.read_split() if row.split == "train")
    (tmp_path / row.label).mkdir()
    shutil.copy(shapes / row.path, tmp_path / row.path)
    with pytest.raises(UserError, match="trained or validated"):
        evaluate(cnn_run, tmp_path)
    (tmp_path / row.label).rename(tmp_path / "moon")
    with pytest.raises(UserError, match=r"'moon'.*knows only"):
        evaluate(cnn_run, tmp_path)


def test_out_is_neither_a_run_nor_in_the_data(run_copy, shapes, new_shapes):
    with pytest.raises(UserError, match="is a run"):
        evaluate(run_copy, new_shapes, out=run_copy)
    for data in (shapes, new_shapes):
        with pytest.raises(UserError, match="data directory"):
            evaluate(run_copy, new_shapes, out=data / "scores")
    assert evaluate(run_copy, new_shapes, out=run_copy.path / "evaluation").out.is_dir()
