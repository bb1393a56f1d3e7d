"""Run directories that release 0.3.3 wrote. Never regenerate them: every release must open them.

`format_1/data/flowers` holds their images, so that `data=flowers` finds them at any location.
`NAME_expected.csv` is the `predictions.csv` of the same job when 0.3.3 ran it without interruption.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fieldguide
from fieldguide.data import prepare
from fieldguide.data.splitting.groups import Grouping
from fieldguide.runs.directory import RunDirectory

FINISHED_RUNS = ("cnn", "frozen", "finetuned")


@pytest.fixture
def released(tmp_path, monkeypatch):
    directory = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "format_1")
    monkeypatch.setenv("FIELDGUIDE_DATA", str(directory / "data"))
    return directory


def get_arguments(run_directory, excluded_key=None):
    arguments = RunDirectory(run_directory).read_metadata().arguments
    return [argument for argument in arguments if argument.partition("=")[0] != excluded_key]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_format_1_predicts_what_it_recorded(released, name):
    run = RunDirectory.open(released / name)
    paths = [released / "data/flowers" / row.path for row in run.read_predictions()]
    actual = fieldguide.predict(run, paths).probabilities
    np.testing.assert_allclose(actual, run.read_probabilities(), atol=1e-4)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_format_1_excludes_its_training_images_from_evaluation(released, name):
    run = RunDirectory.open(released / name)
    evaluation, metrics = fieldguide.evaluate(run, released / "data/flowers"), run.metrics()
    assert (evaluation.n, evaluation.accuracy) == (metrics.test.n, metrics.test.accuracy)
    assert evaluation.left_out.seen == metrics.train.n + metrics.val.n


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_format_1_gives_a_table_and_an_explained_report(released, name):
    run = RunDirectory.open(released / name)
    (row,) = fieldguide.table(run).rows
    assert row["test_accuracy"] == run.metrics().test.accuracy
    assert len(fieldguide.table(run, per_class=True).rows) == 3
    assert len(fieldguide.report(run, explain=1, method="gradcam").explained) == 1


@pytest.mark.parametrize("name", ["frozen", "finetuned"])
def test_format_1_is_not_retrained_and_shares_a_row_with_a_new_seed(released, name):
    arguments, before = get_arguments(released / name), read_files(released / name)
    fieldguide.train(*arguments, out=released / name)
    assert read_files(released / name) == before
    new_run = fieldguide.train(*arguments, seed=1, out=released / "new")
    (row,) = fieldguide.table(released / name, new_run).rows
    assert row["runs"] == 2


@pytest.mark.parametrize("name", ["interrupted_cnn", "interrupted_frozen"])
def test_format_1_resumes_to_the_predictions_of_an_uninterrupted_run(released, name):
    checkpoint = torch.load(released / name / "resume.ckpt")
    (state,) = checkpoint["callbacks"].values()
    stored_seconds = [epoch[-1] for epoch in state["history"]]
    run = fieldguide.train(*get_arguments(released / name), out=released / name)
    assert run.metrics().seconds.epochs[: len(stored_seconds)] == stored_seconds
    expected = pd.read_csv(released / f"{name}_expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv(run.path / "predictions.csv"), expected, atol=1e-3)


def test_format_1_sweep_trains_only_the_new_seed(released):
    directory = released / "sweep"
    old_jobs = sorted(directory.glob("seed=*"))
    before = [read_files(job) for job in old_jobs]
    arguments = get_arguments(old_jobs[0], excluded_key="seed")
    sweep = fieldguide.train(*arguments, seed=[0, 1, 2], multirun=True, out=directory)
    assert [run.path for run in sweep.runs[:2]] == old_jobs
    assert [read_files(job) for job in old_jobs] == before
    assert [row["runs"] for row in sweep.table.rows] == [3]
    assert pd.read_csv(directory / "table.csv")["runs"].tolist() == [3]


def test_format_1_keeps_its_split_where_this_release_would_find_a_leak(
    released, monkeypatch, capsys
):
    def find_one_leak(manifest, labels, *_):
        paths, groups = [sample.path for sample in manifest.samples], np.arange(len(labels))
        groups[paths.index("disc/4.png")] = paths.index("disc/0.png")  # test and not test
        return Grouping(groups)

    monkeypatch.setattr(prepare, "find_groups", find_one_leak)
    monkeypatch.setattr(prepare, "MAX_EXCLUDED_FRACTION", 0.25)  # 1 of the 4 test images
    before = read_files(released / "frozen")
    fieldguide.train(*get_arguments(released / "frozen"), out=released / "frozen")
    assert read_files(released / "frozen") == before
    assert "1 of its test images" in capsys.readouterr().err

    directory = released / "interrupted_cnn"
    run = fieldguide.train(*get_arguments(directory), out=directory)
    expected = pd.read_csv(released / "interrupted_cnn_expected.csv").query("path != 'disc/4.png'")
    assert [row.path for row in run.read_predictions()] == expected["path"].tolist()
    np.testing.assert_allclose(run.read_probabilities(), expected.filter(like="p_"), atol=1e-3)
    assert any("1 of the test images" in note for note in run.read_audit().notes)
    assert not any("as given" in note for note in run.read_audit().notes)


def test_format_1_stops_if_most_test_images_leak_and_resumes_without_groups(released, monkeypatch):
    def group_by_class(manifest, labels, signatures, usable, group_by):
        return Grouping(labels.searchsorted(labels) if group_by == "auto" else usable)

    monkeypatch.setattr(prepare, "find_groups", group_by_class)
    directory = released / "interrupted_cnn"
    arguments, before = get_arguments(directory), read_files(directory)
    with pytest.raises(fieldguide.UserError, match=r"(?s)new directory.*data\.group_by=none"):
        fieldguide.train(*arguments, out=directory)
    assert read_files(directory) == before
    run = fieldguide.train(*arguments, "data.group_by=none", out=directory)
    assert run.metrics().test.n == len(pd.read_csv(released / "interrupted_cnn_expected.csv"))


def test_format_1_matches_group_by_none_but_no_other_rule(released):
    arguments, before = get_arguments(released / "frozen"), read_files(released / "frozen")
    fieldguide.train(*arguments, "data.group_by=none", out=released / "frozen")
    assert read_files(released / "frozen") == before
    with pytest.raises(fieldguide.UserError, match=r"\(data\.group_by\)"):
        fieldguide.train(*arguments, "data.group_by=directory", out=released / "frozen")


@pytest.mark.parametrize("name", ["model.safetensors", "predictions.csv"])
def test_format_1_with_a_truncated_file_is_not_reported_as_finished(released, name):
    path = released / "frozen" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(fieldguide.UserError, match="damaged"):
        fieldguide.train(*get_arguments(path.parent), out=path.parent)


def test_format_1_is_refused_after_a_label_changes(released):
    (released / "data/flowers/disc/0.png").rename(released / "data/flowers/square/9.png")
    with pytest.raises(fieldguide.UserError, match="images or labels have changed"):
        fieldguide.train(*get_arguments(released / "frozen"), out=released / "frozen")
