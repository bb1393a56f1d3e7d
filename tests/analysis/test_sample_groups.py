import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from fieldguide.analysis.run_summary import describe_run
from fieldguide.analysis.tables import table
from fieldguide.metrics.intervals import (
    compute_accuracy_interval,
    compute_paired_p_value,
)
from fieldguide.runs.directory import RunDirectory

INDICES = np.arange(240)
GROUPS = INDICES // 12


def read_correctness(*runs, label=None):
    """Return the image indices of the test predictions, and whether each is correct."""
    rows = sorted(
        (int(p.path.removesuffix(".png")), p.label == p.predicted)
        for run in runs
        for p in run.read_predictions()
        if label in (None, p.label)
    )
    return map(np.array, zip(*rows, strict=True))


def add_fold(add_run, fold, fold_indices, **options):
    overrides = {"data.folds": 3, "data.fold": fold}
    return add_run(
        images=240, overrides=overrides, test_indices=INDICES[fold_indices == fold], **options
    )


def get_interval(row):
    return row["test_accuracy_low"], row["test_accuracy_high"]


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("per_run", [False, True])
def test_table_and_summary_use_groups(add_run, tmp_path, format, per_run):
    run = add_run(images=240, groups=GROUPS, format=format)
    indices, correct = read_correctness(run)
    expected = compute_accuracy_interval(correct, GROUPS[indices])
    result = table(tmp_path, per_run=per_run)
    assert get_interval(result.rows[0]) == pytest.approx(expected)
    assert "120 test images from 20 groups" in result.render()
    assert "test_images,test_groups" in result.render("csv")
    assert f"120 images from 20 groups (95% interval {expected[0]:.1%}" in describe_run(run)


def test_per_class_intervals_use_groups(add_run, tmp_path):
    run = add_run(images=240, groups=GROUPS)
    result = table(tmp_path, per_class=True)
    assert "groups" in [column.title for column in result.grid.values]
    for row in result.rows:
        indices, correct = read_correctness(run, label=row["class"])
        assert row["test_groups"] == len(set(GROUPS[indices]))
        expected = compute_accuracy_interval(correct, GROUPS[indices])
        assert get_interval(row) == pytest.approx(expected)


def test_pooled_folds_match_groups_by_image_and_not_by_id(add_run, tmp_path):
    runs = [add_fold(add_run, k, GROUPS % 3, groups=(GROUPS + 7 * k) % 20) for k in range(3)]
    (row,) = table(tmp_path).rows
    _, correct = read_correctness(*runs)
    assert (row["test_images"], row["test_groups"]) == (240, 20)
    assert get_interval(row) == pytest.approx(compute_accuracy_interval(correct, GROUPS))


def test_folds_with_overlapping_test_sets_get_separate_rows(add_run, tmp_path):
    for fold in 0, 1:
        add_fold(add_run, fold, INDICES % 3, format=1)
    add_fold(add_run, 2, INDICES // 80)
    result = table(tmp_path)
    assert sorted(row["test_images"] for row in result.rows) == [80, 160]
    assert len({row["data version"] for row in result.rows}) == 2
    assert "split changed between runs" in result.render()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("divides_groups", "expected"), [(True, [1, 1]), (False, [2])])
def test_fold_that_divides_the_groups_of_another_gets_its_own_row(
    add_run, tmp_path, step, divides_groups, expected
):
    # Both test sets are disjoint from that of fold 0.
    folds = np.where(INDICES < 120, INDICES % 2 if divides_groups else 1, 2)
    runs = [(1, folds, {"format": 1}), (0, np.where(INDICES < 120, 1, 0), {"groups": GROUPS})]
    for fold, fold_indices, options in runs[::step]:
        add_fold(add_run, fold, fold_indices, **options)
    assert [row["runs"] for row in table(tmp_path).rows] == expected


def test_seeds_of_mixed_formats_use_the_coarsest_common_partition(add_run, tmp_path):
    add_run(images=240, groups=np.where(INDICES == 12, 0, INDICES), format=1, accuracy=1)
    add_run(images=240, groups=GROUPS, seed=1, accuracy=1)
    (row,) = table(tmp_path).rows
    assert (row["runs"], row["test_groups"]) == (2, 19)
    assert row["test_accuracy_low"] < proportion_confint(20, 20, method="wilson")[0]


def test_paired_test_uses_the_groups_of_both_rows(add_run, tmp_path):
    grouped = add_run(images=240, groups=GROUPS, accuracy=0.5)
    baseline = add_run(images=240, model="mlp", accuracy=0.9)
    (indices, first), (_, second) = read_correctness(grouped), read_correctness(baseline)
    expected = compute_paired_p_value([first[None]], [second[None]], groups=GROUPS[indices])
    assert expected > 10 * compute_paired_p_value([first[None]], [second[None]])
    for name, row_index in ("mlp", 0), ("cnn", 1):
        rows = table(tmp_path, baseline=name).rows
        assert [row["test_groups"] for row in rows] == [20, 120]
        assert rows[row_index]["p"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"format": 1}, ["read_split"]),
        ({"groups": GROUPS}, ["read_split"] * 2 + ["read_predictions"] * 4),
    ],
)
def test_table_reads_only_the_files_it_needs(add_run, tmp_path, monkeypatch, options, expected):
    for seed in range(4):
        add_run(images=240, seed=seed, **options)
    calls = []
    for name in "read_split", "read_predictions":

        def record_call(*arguments, method=getattr(RunDirectory, name)):  # noqa: B008
            calls.append(method.__name__)
            return method(*arguments)

        monkeypatch.setattr(RunDirectory, name, record_call)
    table(tmp_path)
    assert sorted(calls) == sorted(expected)
