"""A user's own task, loss, metric, callback and logger, through `fieldguide train`."""

import json
from pathlib import Path

import pytest
import timm
import torch
from extensions import Recorder
from safetensors.torch import load_file, save_file
from scipy.special import rel_entr
from sklearn.metrics import cohen_kappa_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY_BACKBONE, TINY_CNN, read_predictions_csv

import fieldguide
from fieldguide import UserError
from fieldguide.training import lr_finder
from fieldguide.training.distillation import DistillationLoss

RECORDER = "+callbacks.recorder._target_=extensions.Recorder"
LIGHTNING_CALLBACK = "+callbacks.{0}._target_=lightning.pytorch.callbacks.{0}".format


def test_a_users_task_logs_beside_the_built_in_curves(shapes, tmp_path):
    own = "task._target_=extensions.PenalizedTask", "model._target_=extensions.EmbeddingModel"
    extra = "+task.strength=0.01", LIGHTNING_CALLBACK("LearningRateMonitor"), "data.size=16"
    run = fieldguide.train(shapes, *own, *extra, "trainer.max_epochs=3", out=tmp_path)
    events = EventAccumulator(str(run.path)).Reload()
    for tag in ("train/penalty", "train/loss", "val/accuracy", "learning_rate", "lr-AdamW/pg1"):
        assert [event.step for event in events.Scalars(tag)] == [1, 3, 5], tag
    paths = [shapes / record.path for record in run.read_predictions()]
    actual = fieldguide.predict(run, paths, trust=True).probabilities
    assert actual == pytest.approx(run.read_probabilities(), abs=0.02)


def test_a_task_whose_forward_differs_from_the_saved_model_is_refused(shapes, tmp_path):
    with pytest.raises(UserError, match="forward changes the logits"):
        fieldguide.train(shapes, *TINY_CNN, "task._target_=extensions.RescalingTask", out=tmp_path)


def test_a_users_metric_is_logged_saved_and_monitored(shapes, tmp_path):
    metric = "+metrics.kappa._target_=torchmetrics.CohenKappa", "fit.monitor=kappa"
    soft_targets = "loss=focal", "augment.steps=[mixup]", "optimizer.lr=0.002"
    run = fieldguide.train(
        shapes, *TINY_CNN, *metric, *soft_targets, "trainer.max_epochs=2", out=tmp_path
    )
    records = run.read_predictions("train")
    expected = cohen_kappa_score([r.label for r in records], [r.predicted for r in records])
    saved = json.loads((run.path / "metrics.json").read_text())
    assert saved["train"]["kappa"] == pytest.approx(expected, abs=1e-6)
    logged = [
        event.value for event in EventAccumulator(str(run.path)).Reload().Scalars("val/kappa")
    ]
    assert saved["val"]["kappa"] == pytest.approx(max(logged))


@pytest.mark.parametrize(
    "averaging",
    [
        ["callbacks=ema"],
        [LIGHTNING_CALLBACK("EMAWeightAveraging"), "+callbacks.EMAWeightAveraging.decay=0.8"],
        [
            LIGHTNING_CALLBACK("StochasticWeightAveraging"),
            "+callbacks.StochasticWeightAveraging.swa_lrs=0.01",
        ],
    ],
    ids=["ema", "lightning_ema", "swa"],
)
def test_the_saved_weights_are_the_validated_average(shapes, tmp_path, averaging):
    arguments = (shapes, *TINY_CNN, RECORDER, "fit.keep=last", "trainer.max_epochs=6")
    run = fieldguide.train(*arguments, *averaging, out=tmp_path)
    torch.testing.assert_close(load_file(run.model_file), Recorder.latest.validated)


def test_ema_keeps_its_best_average_and_resumes_exactly(shapes, tmp_path, monkeypatch, cnn_run):
    stop = "+callbacks.stop._target_=hooks.StopAt"
    arguments = (shapes, *TINY_CNN, "callbacks=ema", stop, "trainer.max_epochs=6")
    expected = fieldguide.train(*arguments, out=tmp_path / "uninterrupted")
    assert read_predictions_csv(expected) != read_predictions_csv(cnn_run)
    kept = expected.read_history()[expected.metrics().kept_epoch - 1]
    logged = EventAccumulator(str(expected.path)).Reload().Scalars("val/loss")
    assert kept.val_loss == pytest.approx(min(event.value for event in logged))
    monkeypatch.setenv("STOP_AT_EPOCH", "3")
    with pytest.raises(KeyboardInterrupt):
        fieldguide.train(*arguments, out=tmp_path / "resumed")
    monkeypatch.delenv("STOP_AT_EPOCH")
    resumed = fieldguide.train(*arguments, out=tmp_path / "resumed")
    assert read_predictions_csv(resumed) == read_predictions_csv(expected)
    assert len(EventAccumulator(str(resumed.path)).Reload().Scalars("val/loss")) == 6


def test_distillation_matches_scipys_divergence(cnn_run):
    torch.manual_seed(0)
    images, logits, teacher = torch.rand(5, 3, 16, 16), torch.randn(5, 3), fieldguide.load(cnn_run)
    expected = (teacher.classifier(images) / teacher.temperature / 2).softmax(1)
    divergence = rel_entr(expected.numpy(), (logits / 2).softmax(1).numpy()).sum(1).mean()
    loss = DistillationLoss(cnn_run, temperature=2, alpha=1)
    assert loss(logits, torch.zeros(5).long(), images) == pytest.approx(4 * divergence, rel=1e-3)


def test_a_student_learns_from_its_teacher_alone_and_never_from_a_leak(cnn_run, shapes, tmp_path):
    teacher = "loss=distillation", f"loss.teacher={cnn_run.path}", "loss.alpha=1"
    student = (shapes, *TINY_CNN, *teacher, "data.size=20", "trainer.max_epochs=6")
    run = fieldguide.train(*student, out=tmp_path / "student")
    assert run.metrics().train.accuracy > 0.9
    assert run.metrics().parameters == cnn_run.metrics().parameters
    with pytest.raises(UserError, match="test images"):
        fieldguide.train(*student, "data.split_seed=1", out=tmp_path / "leaked")


@pytest.mark.parametrize("model", ["scratch", "finetune"])
def test_random_weights_train_with_live_batch_norm(shapes, tmp_path, model):
    arguments = (f"model={model}", *TINY_BACKBONE, "+model.kwargs.channels=[8,8,8,8]")
    run = fieldguide.train(shapes, *arguments, "trainer.max_epochs=2", out=tmp_path)
    weights = load_file(run.model_file)
    assert weights["network.encoder.bn1.running_mean"].abs().min() > 0
    assert weights["network.head.linear.weight"].shape == (3, 8)
    paths = [shapes / record.path for record in run.read_predictions()]
    actual = fieldguide.predict(run, paths).probabilities
    assert actual == pytest.approx(run.read_probabilities(), abs=0.02)


def test_a_random_head_is_not_solved(shapes, tmp_path):
    run = fieldguide.train(shapes, *TINY_BACKBONE, "model.head_init=random", out=tmp_path)
    assert (load_file(run.model_file)["network.head.scale"] == 1).all()


@pytest.mark.filterwarnings("ignore:Attempting to set identical")
def test_lr_finder_keeps_the_ratio_between_parameter_groups(shapes, tmp_path, monkeypatch):
    ratios = []

    def record_ratio(self, trainer, *_):
        groups = trainer.optimizers[0].param_groups
        ratios.append(groups[-1]["lr"] / groups[0]["lr"])

    monkeypatch.setattr(lr_finder._LossRecorder, "on_train_batch_start", record_ratio)
    monkeypatch.setattr(lr_finder, "_STEP_COUNT", 6)
    monkeypatch.setattr(lr_finder, "suggest_learning_rate", lambda *_: 0.01)
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    backbone = "model.backbone=test_resnet", f"model.weights_file={weights}", "data.size=32"
    arguments = "model=finetune", *backbone, "fit.find_lr=true", "trainer.max_epochs=1"
    run = fieldguide.train(shapes, *arguments, out=tmp_path / "run")
    groups = torch.load(run.checkpoint_file)["optimizer_states"][0]["param_groups"]
    assert groups[0]["initial_lr"] == 0.01 > 4 * groups[-1]["initial_lr"]
    assert ratios == pytest.approx([groups[-1]["initial_lr"] / 0.01] * max(2, len(ratios)))


def test_the_csv_logger_gets_hyperparameters_and_results(shapes, tmp_path):
    fieldguide.train(shapes, *TINY_CNN, "logger=csv", "trainer.max_epochs=1", out=tmp_path)
    assert "optimizer.lr: 0.02" in (tmp_path / "csv/version_0/hparams.yaml").read_text()
    assert "result/test_accuracy" in (tmp_path / "csv/version_0/metrics.csv").read_text()


@pytest.mark.slow
def test_mlflow_gets_a_run_for_each_job(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    arguments = (*TINY_CNN, "logger=mlflow", "trainer.max_epochs=1", "seed=0,1")
    sweep = fieldguide.train(shapes, *arguments, multirun=True, out=tmp_path)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("fieldguide").experiment_id])
    actual = {run.data.params["seed"]: run.data.metrics["result/test_loss"] for run in runs}
    assert actual == {str(seed): run.metrics().test.loss for seed, run in enumerate(sweep.runs)}
    assert {run.info.status for run in runs} == {"FINISHED"}


@pytest.mark.slow
def test_wandb_gets_an_offline_run_for_each_job(shapes, tmp_path, monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    pytest.importorskip("wandb")
    arguments = (
        *TINY_CNN,
        "logger=wandb",
        "logger.offline=true",
        "trainer.max_epochs=1",
        "seed=0,1",
    )
    sweep = fieldguide.train(shapes, *arguments, multirun=True, out=tmp_path / "sweep")
    assert len(sweep.runs) == 2
    for run in sweep.runs:
        (log,) = map(Path.read_bytes, run.path.glob("wandb/offline-run-*/*.wandb"))
        assert all(key in log for key in (b"result/test_accuracy", b"optimizer.lr", b"val/loss"))
