import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from statsmodels.stats.multitest import multipletests

from fieldguide.analysis.tables import table
from fieldguide.errors import UserError


def get_column(result, key):
    return [row[key] for row in result.rows]


def get_label_keys(result):
    return [get_column.title for get_column in result.grid.labels]


def select_fold(number, folds=3, **overrides):
    return {"data.folds": folds, "data.fold": number} | overrides


def read_correctness(runs):
    return {p.path: p.label == p.predicted for run in runs for p in run.read_predictions()}


def compute_mcnemar_p_value(first, second):
    wins = [first[path] for path in first if first[path] != second[path]]
    return stats.binomtest(sum(wins), len(wins)).pvalue


def test_seeds_are_aggregated(add_run, tmp_path):
    expected_values = [add_run(seed=seed).metrics().test.accuracy for seed in range(3)]
    (row,) = table(tmp_path).rows
    assert row["test_accuracy"] == pytest.approx(np.mean(expected_values))
    assert row["test_accuracy_std"] == pytest.approx(np.std(expected_values, ddof=1))
    assert (row["runs"], row["test_images"], row["seconds"]) == (3, 45, 31)


@pytest.mark.parametrize("has_arguments", [True, False])
def test_rows_are_labeled_by_the_fewest_keys(add_run, tmp_path, has_arguments):
    for model in ("pretrained", "cnn"):
        for lr in (0.01, 2e-05):
            add_run(model=model, overrides={"optimizer.lr": lr}, has_arguments=has_arguments)
    result = table(tmp_path)
    assert get_label_keys(result) == ["model", "optimizer.lr"]
    assert get_column(result, "model") == ["cnn", "cnn", "pretrained", "pretrained"]
    assert get_column(result, "optimizer.lr") == [2e-05, 0.01] * 2


def test_labels_have_every_searched_key_but_not_the_trial(add_run, tmp_path):
    for trial, (lr, size) in enumerate([(0.0012345678, 32), (0.0456789123, 64)]):
        add_run(overrides={"optimizer.lr": lr, "data.size": size, "trial": trial})
    result = table(tmp_path)
    assert get_label_keys(result) == ["optimizer.lr", "data.size"]
    assert result.grid.labels[0].cells == ["0.00123", "0.0457"]


def test_a_difference_deep_in_a_list_is_never_averaged(add_run, tmp_path):
    for seed, filters in enumerate((8, 9)):
        add_run(seed=seed, overrides={"model.layers": [{"filters": filters}]}, has_arguments=False)
    assert get_column(table(tmp_path), "model.layers.0.filters") == [8, 9]


@pytest.mark.parametrize(
    "second",
    [{"seed": 1}, {"model": "mlp"}, {"overrides": select_fold(1)}],
    ids=["seed", "model", "fold"],
)
def test_changed_data_is_kept_apart_and_shown(add_run, tmp_path, second):
    add_run(overrides=select_fold(0) if "overrides" in second else None)
    add_run(image_suffix="retouched", **second)
    result = table(tmp_path)
    assert get_column(result, "runs") == [1, 1]
    assert len(set(get_column(result, "data version"))) == 2
    assert not any(get_column(result, "best"))


def test_note_names_the_most_recent_code_version(add_run, tmp_path):
    for digest, timestamp in ("aaaaaaaa", 1000), ("bbbbbbbb", 3000), ("cccccccc", 2000):
        os.utime(add_run(code_digest=digest).config_file, (timestamp, timestamp))
    add_run(model="mlp", code_digest="dddddddd")  # other code, of which there is one version
    assert "Most recent code version: bbbbbbbb." in table(tmp_path).grid.notes


@pytest.mark.parametrize("has_arguments", [True, False])
def test_task_is_labeled_and_selected_by_class_name(add_run, tmp_path, has_arguments):
    add_run()
    add_run(overrides={"task._target_": "my.methods.SupCon"}, has_arguments=has_arguments)
    assert table(tmp_path).grid.labels[0].cells == ["ClassificationTask", "SupCon"]
    for selector in "SupCon", "task._target_=SupCon", "task._target_=my.methods.SupCon":
        assert get_column(table(tmp_path, baseline=selector), "is_baseline") == [False, True]


def test_loss_is_labeled_and_selected_by_its_option(add_run, tmp_path):
    add_run()
    focal = {"loss._target_": "FocalLoss", "loss.gamma": 2}
    add_run(overrides=focal, choices={"loss": "focal"}, has_arguments=False)
    result = table(tmp_path, baseline="loss=cross_entropy")
    assert get_label_keys(result) == ["loss"]
    assert get_column(result, "loss") == ["cross_entropy", "focal"]
    assert get_column(result, "is_baseline") == [True, False]


def test_any_stored_metric_can_be_shown(add_run, tmp_path):
    overrides = {"metrics": {"kappa": {"_target_": "CohenKappa"}}}
    for seed, value in enumerate((0.5, 0.7)):
        add_run(seed=seed, overrides=overrides, test_extras={"kappa": value, "auroc": value})
    add_run(model="mlp")
    result = table(tmp_path, metrics=["kappa", "test.auroc"])
    cells = {column.title: column.cells for column in result.grid.values}
    assert (cells["kappa"], cells["auroc"]) == (["0.600 ± 0.141", "–"], ["60.0 ± 14.1", "–"])
    assert result.grid.best_note.startswith("best validation accuracy")


def test_a_run_found_twice_counts_once(add_run, tmp_path):
    run = add_run()
    shutil.copytree(run.path, tmp_path / "copy")
    add_run(failure="Out of memory")
    (row,) = table(tmp_path, run, tmp_path).rows
    assert (row["runs"], row["status"]) == (1, "")


def test_folds_pool_their_predictions(add_run, tmp_path):
    runs = [add_run(overrides=select_fold(number), images=50, accuracy=0.6) for number in range(3)]
    predictions = [prediction for run in runs for prediction in run.read_predictions()]
    true, predicted = [p.label for p in predictions], [p.predicted for p in predictions]
    (row,) = table(tmp_path, metrics=["accuracy", "balanced_accuracy", "macro_f1"]).rows
    expected = stats.binomtest(sum(read_correctness(runs).values()), 50)
    assert row["test_accuracy"] == pytest.approx(expected.statistic)
    assert (row["test_accuracy_low"], row["test_accuracy_high"]) == pytest.approx(
        tuple(expected.proportion_ci(method="wilson"))
    )
    assert row["test_balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(true, predicted)
    )
    assert row["test_macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))

    classes = table(tmp_path, per_class=True)
    keys = ("test_precision", "test_accuracy", "test_f1", "test_images")
    expected_values = metrics.precision_recall_fscore_support(true, predicted)
    for key, values in zip(keys, expected_values, strict=True):
        assert get_column(classes, key) == pytest.approx(values)


def test_an_unset_fold_is_the_first(add_run, tmp_path):
    for number in (None, 0, 1):
        add_run(overrides=select_fold(number, folds=2))
    (row,) = table(tmp_path).rows
    assert (row["runs"], row["test_images"], row["status"]) == (2, 90, "")


def test_a_fold_with_more_seeds_weighs_no_more(add_run, tmp_path):
    for seed in range(3):
        add_run(seed=seed, overrides=select_fold(0, folds=2), accuracy=1)
    add_run(overrides=select_fold(1, folds=2), accuracy=0)
    result = table(tmp_path)
    assert get_column(result, "test_accuracy") == [0.5]
    assert "Missing: model=cnn (seed 1, 2 of fold 1)" in result.grid.notes


def test_best_row_is_selected_by_validation_within_each_data_set(add_run, tmp_path):
    for data, val in (("flowers", 0.9), ("leaves", 0.5)):
        add_run(data=data, model="cnn", val=val, accuracy=0.2)
        add_run(data=data, model="mlp", val=val - 0.1, accuracy=1)
    assert get_column(table(tmp_path), "best") == [True, False, True, False]
    assert get_column(table(tmp_path, metrics="loss"), "best") == [True, False, True, False]


def test_row_that_lacks_a_fold_is_never_best(add_run, tmp_path):
    for model, val, folds in (("a", 0.5, 2), ("b", 0.6, 2), ("c", 0.9, 1), ("d", 0.8, 1)):
        for number in range(folds):
            add_run(model=model, val=val, overrides=select_fold(number, folds=2))
    assert get_column(table(tmp_path), "best") == [False, True, False, False]


def test_empty_splits(add_run, tmp_path):
    for model in ("cnn", "mlp"):
        add_run(model=model, val=None, overrides={"data.test_fraction": 0})
    result = table(tmp_path)
    assert get_column(result, "test_accuracy") == [None, None]
    assert get_column(result, "best") == [False, False]
    assert "no test images" in result.render("md")
    assert set(get_column(table(tmp_path, per_class=True), "test_accuracy")) == {None}
    with pytest.raises(UserError, match="no finished run with test images"):
        table(tmp_path, baseline="cnn")


def test_each_data_set_is_tested_against_its_own_baseline(add_run, tmp_path):
    expected = []
    for data in ("flowers", "leaves"):
        base = read_correctness([add_run(data=data, model="a", accuracy=0.5)])
        for model, accuracy in (("b", 0.6), ("c", 0.9)):
            first = read_correctness([add_run(data=data, model=model, accuracy=accuracy)])
            expected.append(compute_mcnemar_p_value(first, base))
    rows = [row for row in table(tmp_path, baseline="model=a").rows if not row["is_baseline"]]
    assert [row["p"] for row in rows] == pytest.approx(expected)
    assert [row["p_holm"] for row in rows] == pytest.approx(
        multipletests(expected, method="holm")[1]
    )


def test_pairing_follows_the_images_across_different_folds(add_run, tmp_path):
    base = read_correctness([add_run(overrides=select_fold(k, 2), accuracy=0.6) for k in range(2)])
    other = {"data.split_seed": 5}
    first = read_correctness(
        [add_run(model="mlp", overrides=select_fold(k, 3, **other)) for k in range(3)]
    )
    row = table(tmp_path, baseline="cnn").rows[1]
    assert row["p"] == pytest.approx(compute_mcnemar_p_value(first, base))
    assert row["difference"] == pytest.approx((sum(first.values()) - sum(base.values())) / 90)


@pytest.mark.parametrize(
    "change", [{"overrides": {"data.split_seed": 1}}, {"image_suffix": "retouched"}]
)
def test_other_test_images_are_never_paired(add_run, tmp_path, change):
    add_run()
    add_run(model="mlp", **change)
    result = table(tmp_path, baseline="cnn")
    assert get_column(result, "p") == [None, None]
    assert "are not compared" in result.render("md")


def test_renamed_files_are_still_the_same_images(add_run, tmp_path):
    base = read_correctness([add_run(accuracy=0.6)])
    renamed = read_correctness([add_run(model="mlp", file_name="{:03}.png")])
    first = {path: renamed[path.zfill(7)] for path in base}
    assert table(tmp_path, baseline="cnn").rows[1]["p"] == pytest.approx(
        compute_mcnemar_p_value(first, base)
    )


def test_row_selectors(add_run, tmp_path):
    runs = [add_run(model=m, overrides={"optimizer.lr": lr}) for m in "ab" for lr in (0.1, 0.001)]
    for selector in ("model=b,optimizer.lr=1e-3", "b, 0.001", str(runs[3].path)):
        assert get_column(table(tmp_path, baseline=selector), "is_baseline") == [0, 0, 1, 0]
    named = table(tmp_path, names={"b,0.1": "Ours", "a": "Old"}, baseline="Ours")
    assert get_column(named, "is_baseline") == [1, 0, 0, 0]
    assert get_column(named, "name") == [
        "Ours",
        "Old (optimizer.lr=0.001)",
        "Old (optimizer.lr=0.1)",
        "model=b,optimizer.lr=0.001",
    ]


def test_config_key_on_the_columns(add_run, tmp_path):
    add_run(model="cnn", data="leaves", accuracy=1)
    add_run(model="mlp", data="leaves", accuracy=0)
    add_run(model="mlp", data="flowers", accuracy=1)
    result = table(tmp_path, columns="data", names={"cnn": "CNN", "mlp": "MLP"})
    assert get_column(result, "name") == ["CNN", "MLP"]
    assert get_column(result, "leaves test_accuracy") == [1, 0]
    assert get_column(result, "flowers test_accuracy") == [None, 1]


def test_runs_that_did_not_finish_are_shown(add_run, tmp_path):
    add_run(seed=0)
    add_run(seed=1, failure="The loss is NaN.")
    add_run(seed=2, finished=False)
    add_run(model="mlp", seed=3, failure="Pruned at epoch 2")
    result = table(tmp_path)
    assert get_column(result, "status") == ["1 failed, 1 unfinished, 1 missing", "1 pruned"]
    assert result.grid.notes[1:] == [
        "Failed: model=cnn (seed 1): The loss is NaN.",
        "Unfinished: model=cnn (seed 2)",
        "Missing: model=cnn (seed 3)",
    ]
    by_run = table(tmp_path, per_run=True)
    assert get_column(by_run, "seed") == [0, 1, 2, 3]
    assert get_column(by_run, "status") == ["", "failed", "unfinished", "pruned"]


def test_invalid_values_in_a_failed_config(add_run, tmp_path):
    add_run()
    invalid_values = [None, "x", [1, "a"], {}, [[1], {2: None}], float("nan")]
    keys = ["seed", "data", "data.folds", "data.fold", "optimizer.lr", "model"]
    for value, key in zip(invalid_values * 2, keys + keys[::-1], strict=True):
        add_run(overrides={key: value}, failure="Invalid value")
    for options in ({}, {"columns": "optimizer.lr"}, {"baseline": str(tmp_path / "job0")}):
        assert "Invalid value" in table(tmp_path, **options).render("latex")
    assert get_column(table(tmp_path, per_run=True), "status").count("failed") == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"columns": "modle"}, "Did you mean 'model'"),
        ({"columns": "seed"}, "not a config key that can go on the columns"),
        ({"baseline": "model=cnm"}, "Did you mean 'model=cnn'"),
        ({"baseline": "data=leaves"}, "matches both"),
        ({"names": {"cnn": "A", "mlp": "A"}}, "Two rows are named"),
        ({"per_class": True, "baseline": "cnn"}, "per-class table takes no"),
    ],
)
def test_invalid_options_raise_user_error(add_run, tmp_path, options, message):
    add_run()
    add_run(model="mlp")
    with pytest.raises(UserError, match=message):
        table(tmp_path, **options)


def test_directories_without_a_valid_run_raise_user_error(add_run, tmp_path):
    with pytest.raises(UserError, match="no runs in"):
        table(tmp_path)
    with pytest.raises(UserError, match="not a directory"):
        table(tmp_path / "absent")
    (add_run().path / "metrics.json").write_text("{")
    with pytest.raises(UserError, match="job0 is damaged"):
        table(tmp_path)


def test_no_slow_library_is_imported(add_run, tmp_path):
    add_run()
    code = (
        "import sys; from fieldguide.analysis.tables import table; "
        "table(sys.argv[1], baseline='cnn').render('latex'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert "fieldguide.analysis.latex" in loaded
    assert not {"torch", "pandas", "matplotlib", "scipy.stats", "hydra"} & set(loaded)
