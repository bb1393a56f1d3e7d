import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from fieldguide import UserError
from fieldguide.csv_files import escape_csv_formula, unescape_csv_formula
from fieldguide.interpolation import escape_interpolation, unescape_interpolation
from fieldguide.runs.directory import RunDirectory


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@ \t\ra1"))
def test_a_name_is_escaped_as_a_formula_and_round_trips(name):
    assert not escape_csv_formula(name).lstrip().startswith(tuple("=+-@"))
    assert unescape_csv_formula(escape_csv_formula(name)) == name


@settings(derandomize=True, deadline=None)
@given(st.text("\\${}a:"))
def test_config_text_is_not_interpolated_and_round_trips(text):
    assert (
        OmegaConf.create({"key": escape_interpolation(text)}).key
        == text
        == unescape_interpolation(escape_interpolation(text))
    )


def test_open_reports_a_parent_directory_a_newer_format_and_an_unfinished_run(cnn_run, tmp_path):
    run = RunDirectory(shutil.copytree(cnn_run, tmp_path / "run"))
    with pytest.raises(UserError, match="Name a run inside it"):
        RunDirectory.open(tmp_path)
    (run.path / "metrics.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        run.metrics()
    (run.path / "metrics.json").unlink()
    with pytest.raises(UserError, match="did not finish"):
        RunDirectory.open(run)
