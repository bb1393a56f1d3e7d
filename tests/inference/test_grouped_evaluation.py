from functools import cache

import numpy as np
import pytest
import torch
from patients import write_patients
from tiny import TINY_BACKBONE

import fieldguide
from fieldguide.tasks.linear_probe import _assign_folds

TEMPLATE = "{label}/secret{patient}/{index}.png"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patients")
    write_patients(directory, TEMPLATE, range(30))
    return directory


@pytest.fixture(scope="module")
def grouped_run(data_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "grouped"
    return fieldguide.train(data_directory, *TINY_BACKBONE, "trainer.max_epochs=1", out=out)


def test_evaluate_excludes_new_images_of_known_patients(grouped_run, tmp_path):
    write_patients(tmp_path, "visit2/" + TEMPLATE, range(36), [7, 8])
    tested = grouped_run.metrics().test.group_count
    evaluation = fieldguide.evaluate(grouped_run, tmp_path)
    assert (evaluation.n, evaluation.group_count) == (2 * (tested + 6), tested + 6)
    assert evaluation.left_out.known_groups == 2 * (30 - tested)
    assert fieldguide.evaluate(grouped_run, tmp_path, group_by="none").n == 72


def test_evaluate_matches_ids_from_a_group_column(grouped_run, tmp_path):
    patient_by_path = write_patients(tmp_path, "{label}/{unique}.png", range(36), [7])
    rows = (f"{path},SECRET{patient}" for path, patient in patient_by_path.items())
    (tmp_path / "patients.csv").write_text("\n".join(["file,patient", *rows]))
    assert (
        fieldguide.evaluate(grouped_run, tmp_path).n == grouped_run.metrics().test.group_count + 6
    )


def test_evaluate_on_the_training_data_repeats_the_test_result(grouped_run, data_directory):
    evaluation, expected = (
        fieldguide.evaluate(grouped_run, data_directory),
        grouped_run.metrics().test,
    )
    assert (evaluation.n, evaluation.group_count) == (expected.n, expected.group_count)
    assert evaluation.accuracy_interval == pytest.approx(expected.accuracy_interval)


def test_group_ids_are_stored_hashed(grouped_run):
    assert len(grouped_run.read_group_hashes()) == 30 - grouped_run.metrics().test.group_count
    assert b"secret" not in (grouped_run.path / "fingerprints.npz").read_bytes()


def test_the_heads_inner_folds_do_not_reward_recognizing_a_patient(grouped_run):
    held_out = grouped_run.read_predictions("held_out")
    assert np.mean([row.label == row.predicted for row in held_out]) < 0.8


def test_inner_folds_keep_groups_whole():
    groups = torch.randint(100, 120, (200,), generator=torch.Generator().manual_seed(0))
    folds = _assign_folds(groups % 3, groups)
    assert len(torch.stack([groups, folds]).unique(dim=1).T) == 20
    assert len(folds.unique()) == 4


@pytest.fixture(scope="module")
def train_on(tmp_path_factory):
    """Return a run on 30 patients at `template`, with their ids in `column` if one is given."""

    @cache
    def train(template, column=None):
        root = tmp_path_factory.mktemp("layout")
        write_data(root / "data", template, column, range(30), range(4))
        arguments = "model=mlp", "data.size=8", "trainer.max_epochs=1"
        return fieldguide.train(root / "data", *arguments, out=root / "run")

    return train


def write_data(root, template, column, patients, indices):
    patient_by_path = write_patients(root, template, patients, indices)
    if column:
        rows = (f"{path},{patient}" for path, patient in patient_by_path.items())
        (root / "ids.csv").write_text("\n".join([f"file,{column}", *rows]))


NUMBERED = "{label}/{patient}_{index}.png"
NESTED = "{label}/p{patient}/study{index}/{unique}.png"
ANONYMOUS = "{label}/{unique}.png"


@pytest.mark.parametrize(
    ("template", "patients", "indices", "expected_group_count"),
    [
        ("{label}/IMG_{patient:04}.png", range(100, 140), [0], 40),
        ("{label}/{label}_{patient:04}.png", range(100, 140), [0], 40),
        ("{label}/hospital_q{patient}_{index}.png", range(100, 120), range(4), 20),
        (NUMBERED, range(100, 104), range(3), 4),
        (NUMBERED, range(100, 102), range(5), 2),
    ],
)
def test_the_runs_rule_forms_groups_only_where_it_holds(
    train_on, tmp_path, template, patients, indices, expected_group_count
):
    write_patients(tmp_path, template, patients, indices)
    assert fieldguide.evaluate(train_on(NUMBERED), tmp_path).group_count == expected_group_count


@pytest.mark.parametrize(
    ("run_layout", "template", "column"),
    [
        ((NESTED,), "{label}/p{patient}/{unique}.png", None),
        ((NESTED,), "{label}/p{patient}/study9/left/{unique}.png", None),
        ((NESTED,), "{label}/p{patient}_{index}.png", None),
        ((NUMBERED,), "{label}/{patient:03}_{index}_followup.png", None),
        ((ANONYMOUS, "case_id"), ANONYMOUS, "Case ID"),
    ],
)
def test_known_patients_are_found_in_another_layout(
    train_on, tmp_path, run_layout, template, column
):
    run = train_on(*run_layout)
    write_data(tmp_path, template, column, range(30), [7])
    assert fieldguide.evaluate(run, tmp_path).n == run.metrics().test.group_count


@pytest.mark.parametrize("run_template", [NUMBERED, NESTED])
def test_image_numbers_are_not_ids_and_a_rule_without_ids_is_reported(
    train_on, tmp_path, run_template
):
    for number in range(30):
        write_patients(tmp_path, f"{{label}}/{number:04}.png", [100 + number], [0])
    evaluation = fieldguide.evaluate(train_on(run_template), tmp_path)
    assert evaluation.n == 30
    assert any("gives no ids" in note for note in evaluation.notes)
