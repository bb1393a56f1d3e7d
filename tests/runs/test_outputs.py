"""No command destroys a file that is not its own."""

import json
import shutil

import pandas as pd
import pytest
from tiny import TINY_CNN

import fieldguide
from fieldguide import UserError
from fieldguide.cache_usage import clear_cache, measure_cache_usage
from fieldguide.cli.main import main


@pytest.fixture
def workspace(cnn_run, shapes, tmp_path, monkeypatch):
    shutil.copytree(cnn_run, tmp_path / "run")
    shutil.copytree(shapes, tmp_path / "photos")
    for name in ("photo.png", "photo.html", "photo.csv"):
        shutil.copy(shapes / "disc/0.png", tmp_path / name)
    (tmp_path / "labels.csv").write_text("path,label\n0.png,disc\n")
    (tmp_path / "ids.csv").write_text("test_images/1,disc\n")
    (tmp_path / "train.txt").write_text("1 0\n2 1\n")
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/predictions.csv").write_text("path,label\n0.png,disc\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"table run --format csv --out {name}"
            for name in ("labels.csv", "ids.csv", "train.txt", "photo.png", "photos/disc/0.png")
        ),
        *(
            f"table run --format md --out run/{name}"
            for name in ("model.safetensors", "metrics.json", "config.yaml", "split.csv")
        ),
        "predict run photo.png --out labels.csv",
        "predict run photo.csv --out photo.csv",
        "predict run photo.png --out run/predictions.csv",
        "evaluate run photos --out meta",
        "inspect photos out=run/report.html",
        "inspect photos out=photo.html",
        "inspect photos out=labels.csv",
    ],
)
def test_out_never_replaces_an_input_a_label_file_an_image_or_a_run(command, workspace):
    before = read_tree(workspace)
    assert main(command.split()) == 1
    assert read_tree(workspace) == before


@pytest.mark.parametrize(
    "command",
    [
        *(f"table run --out t.{suffix}" for suffix in ("csv", "md", "tex")),
        *(f"table run --format {name} --out t.txt" for name in ("csv", "md", "latex")),
        "table run --per-class --out t.csv",
        "predict run photo.png --out t.csv",
        "evaluate run photos --out scores",
        "inspect photos out=pages",
        "inspect photos out=page.html",
        "report run",
    ],
)
def test_repeating_a_command_replaces_its_own_output(command, workspace):
    assert main(command.split()) == 0
    paths = set(read_tree(workspace))
    assert main(command.split()) == 0
    assert set(read_tree(workspace)) == paths


@pytest.mark.parametrize(
    ("command", "name"),
    [("inspect photos out=meta", "meta/inspect.html"), ("report run", "run/figures/confusion.pdf")],
)
def test_a_file_that_the_user_did_not_name_is_kept(command, name, workspace):
    path = workspace / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert main(command.split()) == 0
    assert path.read_text() == "mine"
    assert path.with_stem(f"{path.stem}_2").stat().st_size > 1000


@pytest.mark.parametrize(
    "edit",
    [
        lambda frame: frame.assign(label="disc"),
        lambda frame: frame.assign(predicted=[*frame["predicted"][:-1], "disc"]),
        lambda frame: frame.assign(predicted="a new class"),
    ],
)
def test_predict_keeps_predictions_that_the_user_edited(edit, workspace):
    fieldguide.predict("run", "photos", out="lab.csv")
    edit(pd.read_csv("lab.csv")).to_csv("lab.csv", index=False)
    before = read_tree(workspace)
    assert main(["predict", "run", "photos", "--out", "lab.csv"]) == 1
    assert read_tree(workspace) == before


def test_predict_keeps_the_label_file_of_its_run(workspace):
    fieldguide.predict("run", "photos", out="lab.csv")
    arguments = *TINY_CNN, "trainer.max_epochs=1", "data.columns.label=predicted"
    run = fieldguide.train("lab.csv", *arguments, "data.group_by=none", out="second")
    with pytest.raises(UserError, match="an input"):
        fieldguide.predict(run, "photos", out="lab.csv")


def test_a_sweep_keeps_a_table_that_the_user_wrote_or_edited(shapes, tmp_path):
    (tmp_path / "table.tex").write_text("my table")
    arguments = shapes, *TINY_CNN, "trainer.max_epochs=1"
    fieldguide.train(*arguments, multirun=True, out=tmp_path)
    (tmp_path / "table.md").write_text(edited := (tmp_path / "table.md").read_text() + "A remark.")
    fieldguide.train(*arguments, multirun=True, out=tmp_path)
    assert (tmp_path / "table.tex").read_text() == "my table"
    assert (tmp_path / "table.md").read_text() == edited
    names = {"table.csv", "table.md", "table_2.md", "table.tex", "table_2.tex"}
    assert {path.name for path in tmp_path.glob("table*")} == names


@pytest.mark.parametrize("content", [json.dumps({"arguments": 3}), "[]", "{"])
def test_another_tools_run_json_is_not_taken_for_a_run(content, shapes, tmp_path):
    (tmp_path / "run.json").write_text(content)
    (tmp_path / "config.yaml").write_text("mine: true")
    before = read_tree(tmp_path)
    with pytest.raises(UserError, match="is not empty"):
        fieldguide.train(shapes, *TINY_CNN, out=tmp_path)
    assert read_tree(tmp_path) == before


def test_clearing_the_cache_removes_only_its_own_entries(shapes, tmp_path, monkeypatch):
    root = tmp_path / "u"
    hashed = "0123456789abcdef0123"
    for name in ("images/cat/1.png", f"features/{hashed}/{hashed}.npz", f"archives/{hashed}/a.zip"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("mine")
    (root / "images" / hashed).symlink_to(shapes)
    before = read_tree(root)
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(root))
    archive = shutil.make_archive(tmp_path / "shapes", "zip", shapes)
    backbone = "model.backbone=test_resnet", "model.pretrained=false", "data.size=32"
    fieldguide.train(archive, *backbone, "trainer.max_epochs=1", out=tmp_path / "run")
    assert all(clear_cache().values())
    assert read_tree(root) == before
    assert not any(measure_cache_usage().values())


def test_the_digits_do_not_replace_a_directory_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "data/digits").mkdir(parents=True)
    (tmp_path / "data/digits/mine.png").write_text("mine")
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="will not replace"):
        fieldguide.inspect("data=digits", out=tmp_path / "page.html")
    assert (tmp_path / "data/digits/mine.png").read_text() == "mine"
