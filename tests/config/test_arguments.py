import shutil

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tiny import TINY_CNN

import fieldguide
from fieldguide.cli.main import main
from fieldguide.config.arguments import convert_to_overrides, quote_value
from fieldguide.runs.directory import RunDirectory

ONE_EPOCH = (*TINY_CNN, "trainer.max_epochs=1")
SPECIAL_NAMES = [
    "données a (1), [b] Bob's",
    "epoch=1",
    "~x",
    "${oc.env:HOME}",
    "2024_01",
    "a\\'b::c%d",
]


@settings(derandomize=True, deadline=None)
@given(st.text("ab \\'\"${}[](),=:~é#*", min_size=1))
def test_quoted_text_is_parsed_unchanged(text):
    value = OverridesParser.create().parse_override(f"key={quote_value(text)}").value()
    assert OmegaConf.create({"key": value}).key == text


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_special_characters_work_in_data_and_output_paths(name, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(shapes, tmp_path / name)
    assert main(["train", name, *ONE_EPOCH, f"out={name}_"]) == 0
    run = RunDirectory.open(tmp_path / f"{name}_")
    assert (
        run.read_config()["data"]["path"] == OmegaConf.load(run.config_file).data.path == str(data)
    )
    # The recorded command spells it as data.path=, and finds the same run finished.
    assert run.read_metadata().arguments[0] == f"data.path={name}"
    assert main(["train", *run.read_metadata().arguments, f"out={run.path}"]) == 0
    assert main(["train", "-m", f"data.path={name}", *ONE_EPOCH, f"out=sweeps/{name}"]) == 0
    assert (tmp_path / "sweeps" / name / "table.md").exists()
    assert {path.name for path in tmp_path.iterdir()} == {name, f"{name}_", "sweeps"}


def test_tilde_expands_to_the_home_directory(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(shapes, tmp_path / "photos")
    assert fieldguide.train("~/photos", *ONE_EPOCH, "out=~/2024_01").path == tmp_path / "2024_01"


def test_commas_separate_data_paths_only_in_a_sweep():
    assert convert_to_overrides(["data.path=a b,c"], multirun=True) == ["data.path='a b','c'"]
    assert convert_to_overrides(["data.path=a b,c"], multirun=False) == ["data.path='a b,c'"]


def test_nothing_is_written_into_the_data(shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "photos")
    monkeypatch.chdir(data)
    before = set(data.rglob("*"))
    assert fieldguide.train(".", *ONE_EPOCH).path.parent == tmp_path / "runs"
    with pytest.raises(fieldguide.UserError, match="inside the data"):
        fieldguide.train(".", *ONE_EPOCH, out="results")
    assert set(data.rglob("*")) == before


def test_nothing_is_written_among_the_images_of_a_label_file(shapes, tmp_path, monkeypatch):
    images, label_file = shutil.copytree(shapes, tmp_path / "images"), tmp_path / "labels.csv"
    rows = (f"{file.relative_to(tmp_path)},{file.parent.name}\n" for file in images.rglob("*.png"))
    label_file.write_text("".join(rows))
    monkeypatch.chdir(images)
    assert fieldguide.train(label_file, *ONE_EPOCH, augment=None).path.parent == tmp_path / "runs"
    with pytest.raises(fieldguide.UserError, match="inside the data"):
        fieldguide.train(label_file, *ONE_EPOCH, out="disc/run")


def test_default_output_paths_are_unique_within_one_second(tmp_path, monkeypatch):
    from fieldguide.config.destination import resolve_output_path

    monkeypatch.chdir(tmp_path)
    config = OmegaConf.create({"out": None, "data": {"path": "photos"}})
    assert len({resolve_output_path(config) for _ in range(5)}) == 5
