import shutil
import subprocess
import sys

import pytest
from tiny import TINY_CNN, read_predictions_csv, run_command

from fieldguide.cli.main import main


@pytest.mark.slow
def test_training_is_quiet_and_reproducible_in_another_process(cnn_run, shapes, tmp_path):
    process = run_command("train", shapes, *TINY_CNN, "trainer.max_epochs=6", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    (run,) = (tmp_path / "runs").iterdir()
    assert read_predictions_csv(run) == read_predictions_csv(cnn_run)
    data, _, header, *layers = process.stderr.strip().splitlines()
    assert data == "3 classes: 42 images to train, 9 to validate, 9 to test"
    assert {"Name", "Type", "Params"} <= set(header.split())
    assert layers[-1].endswith("Total Flops")
    assert process.stdout.startswith("Test accuracy")
    assert "33.3%, always answering 'disc'" in process.stdout
    assert f"fieldguide predict runs/{run.name}" in process.stdout


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.sise=3", "Did you mean 'data.size'"),
        ("epochs=3", "Did you mean 'trainer.max_epochs'"),
        ("+epochs=3", "no config key 'epochs'"),
        ("trainer.max_epoch=3", "Did you mean 'max_epochs'"),
        ("trainer.max_epochs=0", "Nothing would be trained"),
        ("trainer.max_epochs=many", "trainer"),
        ("trainer.precision=half", "precision"),
        ("model=cnnn", "Did you mean 'cnn'"),
        ("experiment=leaves/cn", "Did you mean 'leaves/cnn'"),
        ("data=photos", "data.path=DIRECTORY"),
        ("data.size=big", "data.size=big"),
        ("data.batch_size=1", "at least 2"),
        ("seed=0,1", "train -m"),
        ("hydra.job.chdir=true", "hydra.job.chdir"),
        ("+hydra.callbacks.a._target_=nowhere.Log", "nowhere.Log"),
        ("seed=(", "Cannot parse"),
        ("hydra/launcher=nothing", "Hydra has no"),
        ("fit.keep=first", "'best' or 'last'"),
        ("fit.class_weights={dics:2}", "Did you mean 'disc'"),
        ("+optimizer.momentum=0.9", "momentum"),
        ("model._target_=nowhere.Net", "Cannot import"),
        ("another/directory", "Give DATA once"),
    ],
)
def test_invalid_argument_gives_a_short_error_and_no_directory(
    argument, message, shapes, tmp_path, capsys
):
    assert main(["train", str(shapes), *TINY_CNN, argument, f"out={tmp_path / 'run'}"]) == 1
    error = capsys.readouterr().err.partition("fieldguide: ")[2]
    assert message in error
    assert error.count("\n") <= 2
    assert not list(tmp_path.iterdir())


def test_missing_empty_and_one_class_data_are_refused(shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    shutil.copytree(shapes / "disc", tmp_path / "single" / "disc")
    for data in ("missing", "empty", "single"):
        assert main(["train", data]) == 1
        assert data in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_corrupt_file_gets_a_row_and_a_nonzero_exit_status(cnn_run, shapes, tmp_path, capsys):
    corrupt_file, out = tmp_path / "corrupt_file.jpg", tmp_path / "predictions.csv"
    corrupt_file.write_text("no image")
    assert (
        main(["predict", str(cnn_run.path), str(corrupt_file), str(shapes), "--out", str(out)]) == 1
    )
    assert "Classified 60 of 61" in capsys.readouterr().err
    assert len(out.read_text().splitlines()) == 62


@pytest.mark.parametrize(
    ("command", "expected_output", "output_file"),
    [
        ("predict run {data}/disc/0.png --flip", "disc", None),
        ("evaluate run {data} --out scores", "on 9 images", "scores/scores.json"),
        ("explain run {data}/disc/0.png --samples 50", "disc", "run/explanations/0_lime.csv"),
        ("explain run {data}/disc/0.png --method gradcam --out why", "disc", "why/0_gradcam.png"),
        ("report run --explain 1 --method gradcam", "1 explained", "run/figures/confusion.pdf"),
        ("table run --per-class --format latex", r"\toprule", None),
        ("inspect {data} model=cnn out=audit.html", "stripe", "audit.html"),
    ],
)
def test_each_command_prints_and_writes_its_result(
    command, expected_output, output_file, cnn_run, shapes, tmp_path, capsys, monkeypatch
):
    shutil.copytree(cnn_run, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert main([word.format(data=shapes) for word in command.split()]) == 0
    assert expected_output in capsys.readouterr().out
    assert output_file is None or (tmp_path / output_file).stat().st_size


@pytest.mark.parametrize(
    ("command", "protected_file"),
    [
        ("table run --per-class --out", "run/per_class.csv"),
        ("predict run {data}/disc --out", "run/predictions.csv"),
        ("predict run {data}/disc --out", "labels.csv"),
    ],
)
def test_output_does_not_overwrite_a_protected_file(
    command, protected_file, cnn_run, shapes, tmp_path, monkeypatch
):
    shutil.copytree(cnn_run, tmp_path / "run")
    (tmp_path / "labels.csv").write_text("file;label\n1.jpg;disc\n")
    monkeypatch.chdir(tmp_path)
    before = (tmp_path / protected_file).read_bytes()
    assert main([*(word.format(data=shapes) for word in command.split()), protected_file]) == 1
    assert (tmp_path / protected_file).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["--help", "train --help", "train --cfg job", "table {run}", "cache", "train {job} out={run}"],
)
def test_commands_that_do_not_compute_do_not_import_torch(command, cnn_run):
    job = " ".join(cnn_run.read_metadata().arguments)
    arguments = command.format(run=cnn_run.path, job=job).split()
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fieldguide", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "torch" not in modules
    assert ("hydra" in modules) == command.startswith("train")
