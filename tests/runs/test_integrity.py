"""Damaged files and edited code never change a result in silence."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import TINY_CNN, read_predictions_csv

import fieldguide
from fieldguide import UserError
from fieldguide.pipeline.execution import record_failure
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.provenance import compute_input_digests, find_git_commit
from fieldguide.runs.records import PrunedError, RunStatus

MODEL_SOURCE = """\
from torch import nn
from edited_package.layers import WIDTH

def create_model(num_classes, image_size):
    layers = nn.Linear(3 * image_size**2, WIDTH), nn.Linear(WIDTH, num_classes)
    return nn.Sequential(nn.Flatten(), *layers)
"""
MODEL_CONFIG = {"model": {"_target_": "edited_model.create_model"}}


def flip_bit(path, fraction=0.75):
    content = bytearray(path.read_bytes())
    content[int(fraction * len(content))] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip_bit, truncate, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("model.safetensors", fieldguide.load),
        ("predictions.csv", fieldguide.report),
        ("predictions.csv", lambda run: fieldguide.table(run, per_class=True)),
        ("history.csv", fieldguide.report),
        ("metrics.json", fieldguide.table),
    ],
)
def test_a_damaged_file_is_reported(cnn_run, tmp_path, name, command, damage):
    run = shutil.copytree(cnn_run, tmp_path / "run")
    damage(run / name)
    with pytest.raises(UserError, match=r"damaged|has format"):
        command(run)


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "predictions.csv", "split.csv"])
def test_a_damaged_run_is_not_reported_as_finished(run_copy, name, damage):
    damage(run_copy.path / name)
    with pytest.raises(UserError, match=f"damaged.*{name}"):
        fieldguide.train(*run_copy.read_metadata().arguments, out=run_copy.path)


def test_train_reports_truncated_metrics(run_copy):
    truncate(run_copy.path / "metrics.json")
    with pytest.raises(UserError, match="damaged"):
        fieldguide.train(*run_copy.read_metadata().arguments, out=run_copy.path)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("data: [")])
def test_evaluate_reports_a_damaged_config(run_copy, new_shapes, tmp_path, damage):
    damage(run_copy.config_file)
    for out in (None, tmp_path / "scores"):
        with pytest.raises(UserError, match="damaged"):
            fieldguide.evaluate(run_copy, new_shapes, out=out)


def test_a_pruned_job_has_its_own_status_until_it_fails_otherwise(tmp_path):
    run = RunDirectory(tmp_path)
    record_failure(run, PrunedError("Stopped after epoch 2."))
    assert run.get_status() is RunStatus.PRUNED
    record_failure(run, UserError("The loss is NaN."))
    assert run.get_status() is RunStatus.FAILED
    run.clear_failure()
    assert run.get_status() is RunStatus.UNFINISHED


def test_converted_line_endings_are_no_damage(cnn_run, tmp_path):
    run = RunDirectory(shutil.copytree(cnn_run, tmp_path / "run"))
    (run.path / "predictions.csv").write_bytes(read_predictions_csv(run).encode())
    assert run.read_predictions() == cnn_run.read_predictions()


@pytest.mark.parametrize("damage", [lambda path: flip_bit(path, 0.7), truncate])
def test_a_damaged_checkpoint_restarts_the_run(cnn_run, tmp_path, capsys, damage):
    run = RunDirectory(shutil.copytree(cnn_run, tmp_path / "run"))
    (run.path / "metrics.json").unlink()
    damage(run.checkpoint_file)
    fieldguide.train(*cnn_run.read_metadata().arguments, out=run.path)
    assert "is damaged. Restarting" in capsys.readouterr().err
    assert read_predictions_csv(run) == read_predictions_csv(cnn_run)


@pytest.fixture
def set_width(tmp_path, monkeypatch):
    """Edit a module that the model imports, as seen by a new process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_model.py").write_text(MODEL_SOURCE)
    (tmp_path / "edited_package").mkdir()

    def write(width):
        (tmp_path / "edited_package/layers.py").write_text(f"WIDTH = {width}\n")
        for name in [name for name in sys.modules if name.startswith("edited_")]:
            del sys.modules[name]

    yield write
    write(0)


@pytest.mark.slow
def test_edited_code_is_trained_again_and_gets_its_own_row(set_width, shapes, tmp_path):
    arguments = shapes, "model._target_=edited_model.create_model", "trainer.max_epochs=1"
    sweeps = []
    for width in (2, 3, 2):
        set_width(width)
        sweeps.append(fieldguide.train(*arguments, "data.size=8", multirun=True, out="sweep"))
    first, second, third = (sweep.runs[0] for sweep in sweeps)
    assert first == third != second
    assert sorted(row["parameters"] for row in sweeps[2].table.rows) == [395, 591]
    assert len({row["code version"] for row in sweeps[2].table.rows}) == 2
    with pytest.raises(UserError, match="code that the config names changed"):
        fieldguide.train(*arguments, "data.size=8", out=second.path)


@pytest.mark.parametrize("test_fraction", [0.15, 0])
def test_edited_code_predicts_only_if_it_reproduces_the_run(
    set_width, shapes, new_shapes, test_fraction
):
    set_width(2)
    arguments = "model._target_=edited_model.create_model", f"data.test_fraction={test_fraction}"
    run = fieldguide.train(shapes, *arguments, "data.size=8", "trainer.max_epochs=1", out="run")
    expected = fieldguide.predict(run, new_shapes, trust=True)

    Path("edited_model.py").write_text(MODEL_SOURCE + "class Unrelated: ...")
    set_width(2)
    assert fieldguide.predict(run, new_shapes, trust=True) == expected

    Path("edited_model.py").write_text(MODEL_SOURCE.replace("*layers", "*layers, nn.Tanh()"))
    set_width(2)
    for command in (fieldguide.predict, fieldguide.evaluate):
        with pytest.raises(UserError, match="does not reproduce"):
            command(run, new_shapes, trust=True)


@pytest.mark.slow
def test_a_failed_job_is_retried_in_its_directory_with_corrected_code(set_width, shapes):
    arguments = shapes, "model._target_=edited_model.create_model", "trainer.max_epochs=1"
    set_width("undefined_name")
    assert fieldguide.train(*arguments, multirun=True, out="sweep").failures
    set_width(2)
    sweep = fieldguide.train(*arguments, multirun=True, out="sweep")
    assert [(row["runs"], row["status"]) for row in sweep.table.rows] == [(1, "")]


def test_comments_and_libraries_are_not_part_of_the_code_digest(set_width):
    set_width(2)
    before = compute_input_digests(MODEL_CONFIG)
    set_width("2  # a comment")
    assert compute_input_digests(MODEL_CONFIG) == before != {}
    assert compute_input_digests({"optimizer": {"_target_": "torch.optim.Adam"}}) == {}


def test_the_content_of_a_weights_file_is_part_of_the_identity(tmp_path):
    digests = []
    for content in (b"first", b"second"):
        (tmp_path / "weights.bin").write_bytes(content)
        digests.append(compute_input_digests({"model": {"weights_file": tmp_path / "weights.bin"}}))
    assert digests[0]["weights"] != digests[1]["weights"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_git_commit_is_recorded_with_its_state(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("first")
    for command in ("init", "add notes.txt", "-c user.name=a -c user.email=a commit -m first"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    run = fieldguide.train(shapes, *TINY_CNN, "trainer.max_epochs=1", out="run")
    assert run.read_metadata().git_commit == commit
    (tmp_path / "notes.txt").write_text("second")
    assert find_git_commit() == f"{commit}-dirty"
