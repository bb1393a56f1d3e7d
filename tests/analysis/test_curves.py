import numpy as np
import pytest
from PIL import Image

from fieldguide.analysis.curves import draw_curves
from fieldguide.analysis.tables import save_sweep_summary, table


@pytest.mark.parametrize("failure", [None, "Out of memory"])
def test_sweep_summary_writes_tables_and_curves(add_run, tmp_path, failure):
    add_run(model=r"$\nonsense{$", failure=failure, epochs=1)
    add_run(model="_mlp", failure=failure)
    summary = save_sweep_summary(tmp_path)
    assert len(summary.rows) == 2
    assert ("Out of memory" in (tmp_path / "table.md").read_text("utf-8")) == bool(failure)
    assert {path.suffix for path in tmp_path.glob("table.*")} == {".md", ".csv", ".tex"}
    with Image.open(tmp_path / "curves.png") as image:
        assert np.asarray(image).std() > 0


def test_the_mean_ends_with_the_shortest_run(add_run, tmp_path):
    runs = [add_run(seed=seed, epochs=3 + 2 * seed) for seed in range(2)]
    mean, tail = draw_curves(table(tmp_path).labels).axes[0].lines
    curves = [[100 * epoch.val_accuracy for epoch in run.read_history()] for run in runs]
    assert mean.get_ydata() == pytest.approx(np.mean([curves[0], curves[1][:3]], axis=0))
    assert tail.get_ydata() == pytest.approx(curves[1][2:])


def test_only_the_best_rows_are_named(add_run, tmp_path):
    for number in range(10):
        add_run(model=f"m{number}", val=0.5 + number / 100)
    accuracy, loss = draw_curves(table(tmp_path).labels).axes
    names = [text.get_text() for text in loss.get_legend().get_texts()]
    assert names == ["m9", "m8", "m7", "m6", "m5", "m4", "m3", "3 more"]
    assert len(accuracy.lines) == 10


def test_without_validation_the_training_curves_are_drawn(add_run, tmp_path):
    add_run(val=None)
    accuracy = draw_curves(table(tmp_path).labels).axes[0]
    assert accuracy.get_ylabel() == "training accuracy (%)"
    assert len(accuracy.lines[0].get_ydata()) == 4


def test_losses_far_apart_get_a_log_axis_with_plain_numbers(add_run, tmp_path):
    add_run(val=0.01)
    add_run(model="mlp", val=0.95, epochs=20)
    loss = draw_curves(table(tmp_path).labels).axes[1]
    assert loss.get_yscale() == "log"
    assert {"0.1", "1"} <= {label.get_text() for label in loss.get_yticklabels()}
