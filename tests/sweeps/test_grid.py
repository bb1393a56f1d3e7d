import gc
import os
import shutil

import pytest
import torch
from lightning import Trainer
from tiny import TINY_CNN, read_predictions_csv

import fieldguide
from fieldguide.cli.main import main
from fieldguide.runs.directory import find_runs

TWO_EPOCHS = (*TINY_CNN, "trainer.max_epochs=2")


def test_sweep_job_equals_a_single_run(shapes, tmp_path):
    sweep = fieldguide.train(shapes, *TWO_EPOCHS, "seed=1,0", multirun=True, out=tmp_path / "sweep")
    single_run = fieldguide.train(shapes, *TWO_EPOCHS, "seed=0", out=tmp_path / "single_run")
    assert (
        read_predictions_csv(sweep.runs[1])
        == read_predictions_csv(single_run)
        != read_predictions_csv(sweep.runs[0])
    )
    assert sweep.runs[0].read_split() == single_run.read_split()
    for name in ("table.md", "table.csv", "table.tex", "curves.png"):
        assert (sweep.path / name).is_file()


def test_a_sweep_that_gains_values_keeps_its_finished_jobs(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = fieldguide.train(shapes, *TWO_EPOCHS, "seed=0,1", multirun=True, out="sweep")
    modification_times = [run.model_file.stat().st_mtime_ns for run in first.runs]
    more_values = ("seed=1,0", "fit.keep=last,best")
    second = fieldguide.train(shapes, *TWO_EPOCHS, *more_values, multirun=True, out="sweep")
    assert set(first.runs) < set(second.runs) == set(find_runs(second.path))
    assert len(second.runs) == 4
    assert modification_times == [run.model_file.stat().st_mtime_ns for run in first.runs]
    assert list(tmp_path.iterdir()) == [second.path]


def test_folds_run_without_multirun_and_test_each_image_once(shapes, tmp_path):
    sweep = fieldguide.train(shapes, *TWO_EPOCHS, "data.folds=3", out=tmp_path / "folds")
    tested = [prediction.path for run in sweep.runs for prediction in run.read_predictions()]
    assert sorted(tested) == sorted(f"{f.parent.name}/{f.name}" for f in shapes.rglob("*.png"))
    assert len(sweep.table.rows) == 1


def test_failed_jobs_are_recorded_and_the_others_continue(shapes, tmp_path, capsys):
    custom = ("model._target_=hooks.Viewing", "data.size=8", "trainer.max_epochs=2")
    swept = ("optimizer.lr=-1,1e30,0.01", "+model.greedy=true,false")
    assert main(["train", str(shapes), "-m", *custom, *swept, f"out={tmp_path}"]) == 1
    causes = {
        (
            run.read_config()["optimizer"]["lr"],
            run.read_config()["model"]["greedy"],
        ): run.read_failure()
        for run in find_runs(tmp_path)
    }
    assert "optimizer.lr must be" in causes[-1, False]
    assert "NaN" in causes[1e30, False]
    assert "Out of memory" in causes[0.01, True]
    assert causes[0.01, False] is None
    errors = capsys.readouterr().err
    assert "5 of 6 jobs failed" in errors
    assert "Traceback" not in errors


def test_sweep_restores_global_state_and_frees_trainers(shapes, tmp_path):
    def count_trainers():
        return sum(type(item) is Trainer for item in gc.get_objects())

    gc.collect()
    before = dict(os.environ), torch.get_rng_state(), count_trainers()
    overrides = ("trainer.deterministic=true", "seed=0,1")
    assert fieldguide.train(shapes, *TWO_EPOCHS, *overrides, multirun=True, out=tmp_path).runs
    assert not torch.are_deterministic_algorithms_enabled()
    assert dict(os.environ) == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert count_trainers() == before[2]


def test_an_unknown_option_is_refused_before_any_job(shapes, tmp_path):
    with pytest.raises(fieldguide.UserError, match="no model=cnnn"):
        fieldguide.train(shapes, "model=mlp,cnnn", multirun=True, out=tmp_path)
    assert not list(find_runs(tmp_path))


def test_a_published_figure_can_be_added_without_training_again(shapes, tmp_path):
    first = fieldguide.train(shapes, *TWO_EPOCHS, seed=[0], multirun=True, out=tmp_path)
    again = fieldguide.train(
        shapes, *TWO_EPOCHS, "published=77", seed=[0], multirun=True, out=tmp_path
    )
    assert again.runs == first.runs
    assert [row["published"] for row in again.table.rows] == ["77"]


def test_two_data_directories_become_columns_and_are_not_modified(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        shutil.copytree(shapes, name)
    with pytest.raises(fieldguide.UserError, match="inside the data"):
        fieldguide.train("a,b", *TWO_EPOCHS, multirun=True, out="b/runs")
    sweep = fieldguide.train("a,b", *TWO_EPOCHS, multirun=True, out="sweep")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "sweep").symlink_to(sweep.path)
    (row,) = fieldguide.table("links", columns="data").rows
    assert {"a test_accuracy", "b test_accuracy"} <= set(row)
