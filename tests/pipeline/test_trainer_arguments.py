"""Each argument of the Trainer does what Lightning documents, or is refused by name."""

import logging

import pytest
from extensions import Recorder
from tiny import TINY_CNN

import fieldguide

RECORDER = "+callbacks.recorder._target_=extensions.Recorder"


def train(shapes, out, *overrides):
    """An epoch has 6 steps, and validation has 9 images."""
    return fieldguide.train(shapes, *TINY_CNN, RECORDER, *overrides, out=out)


@pytest.mark.parametrize(
    ("overrides", "step_count", "validated_steps"),
    [
        ("max_epochs=-1 max_steps=8", 8, [6, 8]),
        ("max_epochs=1 max_steps=8", 6, [6]),
        ("max_epochs=3 check_val_every_n_epoch=2", 18, [12, 18]),
        ("max_epochs=1 val_check_interval=4", 6, [4, 6]),
        ("max_epochs=2 limit_train_batches=2", 4, [2, 4]),
        ("max_epochs=2 accumulate_grad_batches=3", 4, [2, 4]),
        ("max_epochs=1 limit_val_batches=0", 6, []),
    ],
)
def test_steps_and_validations(shapes, tmp_path, overrides, step_count, validated_steps):
    run = train(shapes, tmp_path, *(f"trainer.{each}" for each in overrides.split()))
    assert (Recorder.latest.step_count, Recorder.latest.val_steps) == (step_count, validated_steps)
    assert (run.read_history()[-1].val_loss is None) == (not validated_steps)


def test_max_steps_is_not_cut_short_by_the_recipes_epochs(shapes, tmp_path):
    backbone = "model.backbone=test_resnet", "model.pretrained=false", "data.size=32"
    fieldguide.train(shapes, *backbone, RECORDER, "trainer.max_steps=9", out=tmp_path)
    assert Recorder.latest.step_count == 9  # the recipe's 3 epochs have 6


def test_limit_val_batches_samples_all_classes(shapes, tmp_path):
    limits = "trainer.max_epochs=1", "trainer.limit_val_batches=2", "data.val_fraction=0.6"
    train(shapes, tmp_path, *limits, "data.batch_size=6")
    assert (len(Recorder.latest.val_labels), set(Recorder.latest.val_labels)) == (12, {0, 1, 2})


def test_plateau_steps_once_in_an_epoch(shapes, tmp_path):
    plateau = "scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=1.0"
    run = train(shapes, tmp_path, *plateau, "trainer.max_epochs=3", "trainer.val_check_interval=2")
    actual = [epoch.learning_rate for epoch in run.read_history()]
    assert actual == pytest.approx([0.02, 0.02 * 0.3, 0.02 * 0.3**2])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradient_clipping_bounds_the_norm(shapes, tmp_path, precision):
    clipping = "trainer.gradient_clip_val=0.001", f"trainer.precision={precision}"
    train(shapes, tmp_path, "optimizer=adamw", "trainer.max_epochs=1", *clipping)
    assert Recorder.latest.gradient_norms == pytest.approx([0.001] * 6, rel=1e-3)


def test_the_profiler_prints_its_report(shapes, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    level = logging.getLogger("lightning.pytorch").level
    train(shapes, tmp_path, "trainer.max_epochs=1", "trainer.profiler=simple")
    assert "FIT Profiler Report" in caplog.text
    assert logging.getLogger("lightning.pytorch").level == level


def test_fast_dev_run_writes_nothing(shapes, tmp_path):
    train(shapes, tmp_path / "run", "trainer.fast_dev_run=true")
    assert (Recorder.latest.step_count, list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(
    "override",
    [
        *("trainer.overfit_batches=1", "trainer.limit_test_batches=1", "trainer.num_nodes=2"),
        *("trainer.limit_predict_batches=0.5", "trainer.enable_checkpointing=false"),
        *("trainer.barebones=true", "trainer.strategy=fsdp", "trainer.max_epochs=0"),
        *("trainer.accumulate_grad_batches=-1", "trainer.max_epochs=-1", "trainer.max_epoch=1"),
        *("scheduler=step scheduler.step_size=0", "fit.monitor=kappa", "loss=focal loss.gamma=-1"),
    ],
)
def test_a_bad_value_is_refused_by_name_before_any_work(shapes, tmp_path, override):
    key = override.split()[-1].partition("=")[0].rpartition(".")[2]
    with pytest.raises(fieldguide.UserError, match=key):
        train(shapes, tmp_path / "run", *override.split())
    assert not (tmp_path / "run").exists()
