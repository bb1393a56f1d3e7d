"""Runs what the manual shows: its `bash` and `python` blocks, page by page, on small data."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from tiny import write_shapes

from fieldguide import api as commands
from fieldguide.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")
SMALL_BACKBONE = """\
# @package _global_
model: {_target_: fieldguide.models.Backbone, backbone: test_resnet, pretrained: false}
data: {size: 32}
"""


@pytest.fixture
def workspace(tmp_path, cnn_run, shapes, monkeypatch):
    """The files that the pages name. A user's own `conf` swaps in a backbone with no download."""
    for name in ("photos", "sets/leaves", "sets/flowers"):
        shutil.copytree(shapes, tmp_path / name)
    shutil.copytree(cnn_run, tmp_path / "runs" / "first")
    write_shapes(tmp_path / "other_site", per_class=2, seed=1)
    shutil.copytree(tmp_path / "other_site" / "disc", tmp_path / "more_photos")
    shutil.make_archive(tmp_path / "trip", "zip", tmp_path / "more_photos")
    Image.open(shapes / "disc" / "0.png").save(tmp_path / "photo.jpg")
    (tmp_path / "conf" / "model").mkdir(parents=True)
    (tmp_path / "conf" / "model" / "pretrained.yaml").write_text(SMALL_BACKBONE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIELDGUIDE_DATA", str(tmp_path / "sets"))
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    compose = commands.compose_config
    monkeypatch.setattr(
        commands, "compose_config", lambda a, b: compose(a, [*b, "trainer.max_epochs=1"])
    )
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem
)
def test_a_pages_commands_work(page, workspace):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for language, text in BLOCK.findall(page.read_text()):
        if name := FILE_NAME.match(text):
            (workspace / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for line in text.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "make":
                    assert arguments[0] in targets, line
                elif program != "source":
                    assert (program, main(arguments)) == ("fieldguide", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert f"# {anchor}\n" in re.sub(
                r"(?<!#) ", "-", target.read_text().lower().replace("'", "")
            )
