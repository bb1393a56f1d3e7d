import csv
import json
import shutil

import numpy as np
import pytest
import torch
from hooks import spied, spy_on
from PIL import Image
from sklearn import metrics as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata as hparams
from tiny import TINY_CNN, read_predictions_csv

import fieldguide
from fieldguide.acceleration import hardware
from fieldguide.data.images.decode import load_pixels
from fieldguide.models.serialization import load_classifier
from fieldguide.training.lr_finder import suggest_learning_rate
from fieldguide.training.trainer import resolve_max_epochs


def read_rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_run_directory_has_the_documented_files(cnn_run):
    metrics = json.loads((cnn_run.path / "metrics.json").read_text())
    assert (metrics["format"], metrics["classes"]) == (2, ["disc", "square", "stripe"])
    assert len(metrics["seconds"]["epochs"]) == 6
    assert metrics["seconds"]["total"] > sum(metrics["seconds"]["epochs"])
    split = read_rows(cnn_run.path / "split.csv")
    assert list(split[0]) == ["path", "label", "split", "group"]
    for name, count in {"train": 42, "val": 9, "test": 9}.items():
        assert metrics[name]["n"] == count == sum(row["split"] == name for row in split)
    assert read_predictions_csv(cnn_run).startswith(
        "path,label,predicted,confidence,p_disc,p_square,"
    )
    newest = max(file.stat().st_mtime_ns for file in cnn_run.path.iterdir())
    assert (cnn_run.path / "metrics.json").stat().st_mtime_ns == newest


@pytest.mark.parametrize("keep", ["best", "last"])
def test_metrics_are_those_of_the_saved_weights_without_augmentation(keep, shapes, tmp_path):
    unstable = ("augment=strong", "optimizer.lr=0.5", "scheduler=none", "trainer.max_epochs=7")
    run = fieldguide.train(shapes, *TINY_CNN, *unstable, f"fit.keep={keep}", out=tmp_path)
    model, metrics, losses = load_classifier(run.model_file), run.metrics(), run.read_history()
    best = min(losses, key=lambda epoch: epoch.val_loss).epoch
    assert best != 7, "the test needs a run whose last epoch is not its best"
    assert metrics.kept_epoch == (best if keep == "best" else 7)
    for split in ("train", "val", "test"):
        records = run.read_predictions(split)
        assert all(record.path.startswith(f"{record.label}/") for record in records)
        pixels = np.stack([load_pixels(shapes / v.path, model.card.image) for v in records])
        logits = model(torch.from_numpy(pixels).permute(0, 3, 1, 2)).detach().double()
        labels = [metrics.classes.index(record.label) for record in records]
        calibrated = (logits / model.card.temperature).softmax(1)
        split_metrics = getattr(metrics, split)
        assert split_metrics.accuracy == pytest.approx(sk.accuracy_score(labels, logits.argmax(1)))
        assert split_metrics.loss == pytest.approx(sk.log_loss(labels, calibrated), abs=0.02)
        if split == "val":
            kept = losses[metrics.kept_epoch - 1]
            assert kept.val_loss == pytest.approx(sk.log_loss(labels, logits.softmax(1)), abs=0.02)
    np.testing.assert_allclose(run.read_probabilities(), calibrated, atol=0.02)


def test_only_training_batches_are_augmented(shapes, tmp_path):
    arguments = (*TINY_CNN, "augment=standard", "trainer.max_epochs=2", spy_on(tmp_path))
    fieldguide.train(shapes, *arguments, out=tmp_path / "run")
    for split, is_varied in {"train": True, "val": False}.items():
        notes = spied(tmp_path, split)
        sums = {pair for note in notes for pair in zip(note["rows"], note["sums"], strict=True)}
        assert len(sums) == len({index for index, _ in sums}) * (2 if is_varied else 1)


def test_a_sanity_check_changes_no_result(cnn_run, shapes, tmp_path):
    extra = ("trainer.num_sanity_val_steps=2", "trainer.max_epochs=6")
    checked = fieldguide.train(shapes, *TINY_CNN, *extra, out=tmp_path / "checked")
    assert read_predictions_csv(checked) == read_predictions_csv(cnn_run)


def test_a_last_batch_of_one_and_a_batch_larger_than_the_data_both_train(shapes, tmp_path):
    for size in (41, 500):
        arguments = ("model=mlp", "data.size=8", f"data.batch_size={size}", "trainer.max_epochs=2")
        assert (
            len(fieldguide.train(shapes, *arguments, out=tmp_path / str(size)).read_history()) == 2
        )


def test_a_class_of_one_image_trains_and_has_no_metrics(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "rare").mkdir()
    Image.effect_noise((30, 30), 60).save(data / "rare" / "only.png")
    run = fieldguide.train(data, *TINY_CNN, "trainer.max_epochs=1", out=tmp_path / "run")
    assert ("rare/only.png", "rare", "train") in [row[:3] for row in run.read_split()]
    assert ("rare", 0, None, None, None) in run.read_per_class()


def test_a_run_may_have_no_validation_or_test_images(shapes, tmp_path):
    none = ("data.val_fraction=0", "data.test_fraction=0", "trainer.max_epochs=2")
    metrics = fieldguide.train(shapes, *TINY_CNN, *none, out=tmp_path).metrics()
    assert (metrics.train.n, metrics.kept_epoch, metrics.test.accuracy) == (60, 2, None)


def test_class_weights_and_label_smoothing_shape_the_loss(shapes, tmp_path):
    common = (shapes, *TINY_CNN, "trainer.max_epochs=8")
    ignoring = fieldguide.train(*common, "fit.class_weights={disc:0}", out=tmp_path / "weights")
    assert [row.accuracy for row in ignoring.read_per_class()] == [0, 1, 1]
    smoothed = fieldguide.train(*common, "fit.label_smoothing=0.6", out=tmp_path / "smooth")
    floor = -(0.6 * np.log(0.6) + 0.4 * np.log(0.2))  # the entropy of the smoothed target
    assert floor <= smoothed.read_history()[-1].train_loss < floor + 0.05


def test_a_users_module_is_found_in_the_working_directory(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_net.py").write_text("from hooks import Viewing as Net")
    arguments = ("model._target_=my_net.Net", "+model.width=2", "data.size=8")
    run = fieldguide.train(shapes, *arguments, "optimizer.lr=0.03", "trainer.max_epochs=10")
    assert run.metrics().parameters.trainable == (3 * 9 + 1) * 2 + (2 * 64 + 1) * 3
    assert run.metrics().train.accuracy > 0.9


def test_lr_finder_sets_the_learning_rate_and_writes_its_plot(shapes, tmp_path):
    common = (shapes, *TINY_CNN, "scheduler=none", "trainer.max_epochs=3")
    found = fieldguide.train(*common, "optimizer.lr=1e-9", "fit.find_lr=true", out=tmp_path / "a")
    learning_rate = found.read_history()[0].learning_rate
    assert 1e-4 < learning_rate == found.metrics().found_lr < 1
    assert Image.open(found.lr_plot_file).width > 500
    given = fieldguide.train(*common, f"optimizer.lr={learning_rate!r}", out=tmp_path / "b")
    assert read_predictions_csv(found) == read_predictions_csv(given)


def test_suggested_learning_rate_ignores_noise_at_tiny_learning_rates():
    learning_rates = np.logspace(-6, 0, 100)
    decreasing = 1 / (1 + learning_rates / 1e-3)  # steepest at 0.001 on a log axis
    losses = decreasing + learning_rates + np.random.default_rng(0).normal(0, 0.005, 100)
    assert 5e-4 < suggest_learning_rate(list(learning_rates), list(losses)) < 2e-3
    with pytest.raises(fieldguide.UserError, match="no fall"):
        suggest_learning_rate(list(learning_rates), list(learning_rates))


def test_tensorboard_has_curves_images_and_hparams(cnn_run):
    events = EventAccumulator(str(cnn_run.path)).Reload()
    for tag, column in {"val/loss": "val_loss", "learning_rate": "learning_rate"}.items():
        expected = [getattr(epoch, column) for epoch in cnn_run.read_history()]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)
    assert len(events.Scalars("val_accuracy_per_class/disc")) == 6
    assert set(events.Tags()["images"]) == {"training_batch", "test_confusion_matrix"}
    content = events.PluginTagToContent("hparams")
    experiment = hparams.parse_experiment_plugin_data(content[hparams.EXPERIMENT_TAG])
    assert {"model", "augment", "seed"} <= {info.name for info in experiment.hparam_infos}
    assert experiment.metric_infos[0].name.tag == "result/val_accuracy"
    (result,) = events.Scalars("result/test_accuracy")
    assert result.value == pytest.approx(cnn_run.metrics().test.accuracy)


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_is_chosen_only_where_it_is_native(native, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert hardware.choose_precision(torch.device("cpu")) == precision


@pytest.mark.parametrize(("images", "epochs"), [(10, 150), (500, 60), (5000, 30)])
def test_a_small_set_gets_more_epochs_unless_a_number_is_given(images, epochs):
    assert resolve_max_epochs({"max_epochs": "auto"}, images) == {"max_epochs": epochs}
    assert resolve_max_epochs({"max_epochs": 2}, images) == {"max_epochs": 2}
