import os
import random
import shutil
import signal
import time

import pytest
import torch
from tiny import TINY_BACKBONE, TINY_CNN, read_predictions_csv, run_command, start_command

import fieldguide
from fieldguide import UserError
from fieldguide.runs.directory import RunDirectory, find_runs
from fieldguide.runs.locking import lock_run_directory
from fieldguide.training import checkpoint

INTERRUPT_CALLBACK = "trainer.callbacks=[{_target_:hooks.StopAt}]"


@pytest.fixture
def checkpoint_each_epoch(monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", 0)


@pytest.fixture
def checkpoint_rarely(monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", 1e9)
    monkeypatch.setattr(checkpoint, "_MAX_SAVE_INTERVAL_SECONDS", 1e9)


def read_training_results(run):
    return (
        read_predictions_csv(run),
        [epoch[:-1] for epoch in run.read_history()],
        run.metrics().kept_epoch,
    )


@pytest.mark.parametrize(
    "recipe",
    [
        (*TINY_CNN[:-1], "augment=strong"),
        (*TINY_CNN, "scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=0.9"),
        (*TINY_CNN, "scheduler=step", "scheduler.step_size=1", "fit.keep=last"),
        (*TINY_BACKBONE, "augment=flip"),
        ("model=finetune", *TINY_BACKBONE, "data.batch_size=8"),
    ],
    ids=["strong", "plateau", "step", "frozen", "finetune"],
)
@pytest.mark.usefixtures("checkpoint_each_epoch")
def test_resumed_run_equals_an_uninterrupted_run(recipe, shapes, tmp_path, monkeypatch):
    arguments = (shapes, *recipe, INTERRUPT_CALLBACK, "data.batch_size=8", "trainer.max_epochs=4")
    uninterrupted = fieldguide.train(*arguments, out=tmp_path / "uninterrupted")
    for epoch in ("0", "1", "3"):
        monkeypatch.setenv("STOP_AT_EPOCH", epoch)
        with pytest.raises(KeyboardInterrupt):
            fieldguide.train(*arguments, out=tmp_path / "interrupted")
        assert RunDirectory(tmp_path / "interrupted").get_status() == "unfinished"
    monkeypatch.setenv("STOP_AT_EPOCH", "2")  # already past, unless the run restarts
    assert read_training_results(
        fieldguide.train(*arguments, out=tmp_path / "interrupted")
    ) == read_training_results(uninterrupted)


@pytest.mark.usefixtures("checkpoint_rarely")
def test_epochs_after_the_last_checkpoint_are_repeated_exactly(shapes, tmp_path, monkeypatch):
    arguments = (shapes, *TINY_CNN, INTERRUPT_CALLBACK, "trainer.max_epochs=5")
    uninterrupted = fieldguide.train(*arguments, out=tmp_path / "uninterrupted")
    assert len(uninterrupted.read_history()) == 5
    monkeypatch.setenv("STOP_AT_EPOCH", "3")
    with pytest.raises(KeyboardInterrupt):
        fieldguide.train(*arguments, out=(run := RunDirectory(tmp_path / "interrupted")))
    assert torch.load(run.checkpoint_file)["epoch"] == 0
    monkeypatch.delenv("STOP_AT_EPOCH")
    assert read_training_results(fieldguide.train(*arguments, out=run)) == read_training_results(
        uninterrupted
    )


@pytest.mark.usefixtures("checkpoint_rarely")
@pytest.mark.parametrize("stopping", [(), ("fit.patience=1", "optimizer.lr=1.0")])
def test_run_interrupted_during_evaluation_trains_no_further(stopping, shapes, tmp_path):
    arguments = (shapes, *TINY_CNN, *stopping, "trainer.max_epochs=8")
    run = fieldguide.train(*arguments, out=tmp_path / "run")
    before = read_training_results(run)
    assert (len(run.read_history()) < 8) == bool(stopping)
    (run.path / "metrics.json").unlink()
    assert read_training_results(fieldguide.train(*arguments, out=run)) == before


@pytest.mark.usefixtures("checkpoint_each_epoch")
def test_failed_save_keeps_the_previous_checkpoint(shapes, tmp_path, monkeypatch):
    arguments = (shapes, *TINY_CNN, "trainer.max_epochs=4")
    uninterrupted = fieldguide.train(*arguments, out=tmp_path / "uninterrupted")
    save = torch.save

    def raise_disk_full(checkpoint, stream):
        if checkpoint["epoch"] == 2:
            stream.write(b"half a checkpoint")
            raise OSError(28, "No space left on device")
        save(checkpoint, stream)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            fieldguide.train(*arguments, out=tmp_path / "interrupted")
    run = RunDirectory(tmp_path / "interrupted")
    assert "No space" in run.read_failure()
    assert read_training_results(fieldguide.train(*arguments, out=run)) == read_training_results(
        uninterrupted
    )
    assert run.read_failure() is None


def _wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.0005)


@pytest.mark.slow
def test_sweep_resumes_after_sigkill_and_sigint(shapes, tmp_path):
    # The wide layer makes a save last long enough to be interrupted.
    layers = "model.layers=[{dense:2048},relu,{dropout:0.3},{dense:16},batch_norm]"
    arguments = ("train", "-m", shapes, *TINY_CNN, layers, "trainer.max_epochs=25", "seed=0,1")
    assert run_command(*arguments, f"out={tmp_path / 'uninterrupted'}").returncode == 0
    out, rng = tmp_path / "interrupted", random.Random(0)

    def get_checkpoint_times():
        return [file.stat().st_mtime_ns for file in out.glob("*/resume.ckpt")]

    for moment in ("during a save", "any", "any", "ctrl-c"):
        before = get_checkpoint_times()
        process = start_command(*arguments, f"out={out}")
        _wait_until(lambda before=before: get_checkpoint_times() != before, process)
        if moment == "during a save":
            while True:
                _wait_until(lambda: any(out.glob("*/.*.partial")), process)
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                if any(out.glob("*/.*.partial")):
                    break
                process.send_signal(signal.SIGCONT)
        else:
            time.sleep(rng.uniform(0, 0.4))
        process.send_signal(signal.SIGINT if moment == "ctrl-c" else signal.SIGKILL)
        _, errors = process.communicate()
        assert process.returncode == (130 if moment == "ctrl-c" else -signal.SIGKILL)
        assert "Traceback" not in errors
    assert "repeat the command" in errors

    assert run_command(*arguments, f"out={out}").returncode == 0
    assert list(map(read_training_results, find_runs(out))) == list(
        map(read_training_results, find_runs(tmp_path / "uninterrupted"))
    )
    assert not list(out.glob("*/.*.partial"))


@pytest.fixture
def run_on_copied_data(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    arguments = (data, *TINY_CNN, "trainer.max_epochs=1")
    return arguments, fieldguide.train(*arguments, out=tmp_path / "run")


def get_modification_times(directory):
    return {file.name: file.stat().st_mtime_ns for file in directory.iterdir()}


def test_finished_run_is_never_modified(run_on_copied_data):
    arguments, run = run_on_copied_data
    before = get_modification_times(run.path)
    assert fieldguide.train(*arguments, out=run) == run
    with pytest.raises(UserError, match=r"other settings \(seed\)"):
        fieldguide.train(*arguments, seed=1, out=run)
    with pytest.raises(UserError, match="not a sweep"):
        fieldguide.train(*arguments, "seed=0,1", multirun=True, out=run)
    moved = shutil.copytree(arguments[0], arguments[0].with_name("moved"))
    assert fieldguide.train(moved, *arguments[1:], out=run) == run
    (arguments[0] / "disc" / "3.png").unlink()
    with pytest.raises(UserError, match="have changed"):
        fieldguide.train(*arguments, out=run)
    assert get_modification_times(run.path) == before


def test_locked_or_nonempty_directory_is_refused(shapes, tmp_path):
    run = RunDirectory(tmp_path / "busy")
    with lock_run_directory(run), pytest.raises(UserError, match="Another process"):
        fieldguide.train(shapes, *TINY_CNN, out=run)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        fieldguide.train(shapes, *TINY_CNN, out=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"
