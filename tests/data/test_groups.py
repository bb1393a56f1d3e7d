from string import ascii_lowercase

import numpy as np
import pytest
from patients import make_patient_image, write_patients
from PIL import Image
from synthetic_images import make_photo, save_image

from fieldguide import UserError
from fieldguide.data.config import DataConfig
from fieldguide.data.prepare import prepare_dataset
from fieldguide.data.splitting.group_evidence import compute_match_chances


def prepare(path, **config):
    return prepare_dataset(DataConfig(path=str(path), size=8, **config))


def get_partition(keys):
    return np.unique(keys, return_index=True)[1][np.unique(keys, return_inverse=True)[1]].tolist()


def assert_grouped_by_patient(dataset, patient_by_path):
    patients = np.array([patient_by_path[path] for path in dataset.paths])
    assert get_partition(dataset.groups) == get_partition(patients)
    by_split = [set(patients[indices]) for indices in dataset.split_indices.values()]
    assert all(by_split)
    assert sum(map(len, by_split)) == len(set(patients))


def write_label_file(root, header, rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    (root / "labels.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "template",
    [
        "{label}/p{patient}/{index}.png",
        "export/{label}/{patient}/series{index}/scan.png",
        "{label}/patient{patient:02}_tile{index}.png",
        "{label}/SOB_{label}_A-14-{patient}AB-40-{index:03}.png",
        "{label}/P{patient}S{index}.png",
    ],
)
def test_auto_finds_patients_in_paths(tmp_path, template):
    patient_by_path = write_patients(tmp_path, template)
    dataset = prepare(tmp_path)
    assert_grouped_by_patient(dataset, patient_by_path)
    assert any("20 ids" in note and "data.group_by" in note for note in dataset.audit.notes)
    assert len(set(prepare(tmp_path, group_by="none").groups)) == 80


def test_auto_prefers_patients_to_coarser_and_finer_prefixes(tmp_path):
    patient_by_path = {}
    for patient in range(36):
        for index in range(8):
            path = f"{'ab'[patient % 2]}/type{patient % 6}_{patient}_{index % 2}0X_{index}.png"
            save_image(make_patient_image(patient, index), tmp_path / path)
            patient_by_path[path] = patient
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


@pytest.mark.parametrize("has_labels", [True, False])
def test_auto_finds_the_one_column_whose_images_are_alike(tmp_path, has_labels):
    template = "images/{unique}.png" if has_labels else "{label}/{unique}.png"
    patient_by_path = write_patients(tmp_path, template)
    batches = np.random.default_rng(0).integers(0, 10, 80)
    rows = [
        (path, batch, f"k{patient}", patient + 0.5, *["ab"[patient % 2]] * has_labels)
        for (path, patient), batch in zip(patient_by_path.items(), batches, strict=True)
    ]
    write_label_file(tmp_path, "file,batch,zq,weight" + ",label" * has_labels, rows)
    dataset = prepare(tmp_path)
    assert_grouped_by_patient(dataset, patient_by_path)
    assert [rule.key for rule in dataset.audit.group_rules] == ["zq"]
    assert not prepare(tmp_path, columns={"group": "none"}).audit.group_rules


def test_auto_uses_a_column_whose_ids_each_lie_within_one_class(tmp_path):
    rows = [(f"{number}.png", "abc"[number // 20], f"g{number // 4}") for number in range(60)]
    for number, row in enumerate(rows):
        save_image(make_photo(number), tmp_path / row[0])
    write_label_file(tmp_path, "file,label,visit", rows)
    assert len(set(prepare(tmp_path).groups)) == 15


@pytest.mark.parametrize("seed", range(5))
def test_auto_ignores_names_that_say_nothing_about_the_images(tmp_path, seed):
    for number in range(96):
        path = f"{'ab'[number % 2]}/batch{number // 12}/cam{number % 7}_{number}.png"
        save_image(make_photo(1000 * seed + number), tmp_path / path)
    dataset = prepare(tmp_path)
    assert (dataset.audit.group_rules, len(set(dataset.groups))) == ((), 96)


def test_auto_reports_groups_that_are_too_few_to_split(tmp_path):
    write_patients(tmp_path, "{label}/site{patient}/{index}.png", range(4), range(15))
    dataset = prepare(tmp_path)
    assert len(set(dataset.groups)) == 60
    assert any("too few" in note for note in dataset.audit.notes)


def test_explicit_rules_need_no_evidence(tmp_path):
    patient_by_path = {f"{'ab'[n % 2]}/d{n % 12}/{n}_of_{n % 12}.png": n % 12 for n in range(48)}
    for number, path in enumerate(patient_by_path):
        save_image(make_photo(number), tmp_path / path)
    for group_by in ("directory", r"_of_(\d+)"):
        assert_grouped_by_patient(prepare(tmp_path, group_by=group_by), patient_by_path)
    for group_by, message in {"(": "no regular", "dir": "parentheses", "(z)": "no id"}.items():
        with pytest.raises(UserError, match=message):
            prepare(tmp_path, group_by=group_by)


def test_none_ignores_a_recognized_column_but_not_a_named_one(tmp_path):
    patient_by_path = write_patients(tmp_path, "{label}/{unique}.png")
    write_label_file(tmp_path, "file,patient", patient_by_path.items())
    assert len(set(prepare(tmp_path, group_by="none").groups)) == 80
    named = prepare(tmp_path, group_by="none", columns={"group": "patient"})
    assert_grouped_by_patient(named, patient_by_path)


def test_a_given_split_that_separates_most_groups_stops_with_the_choices(tmp_path):
    patient_by_path = write_patients(tmp_path, "train/{label}/p{patient}_{index}.png")
    patient_by_path |= write_patients(
        tmp_path, "test/{label}/p{patient}_{index}.png", range(8), [4]
    )
    with pytest.raises(UserError, match=r"(?s)40%.*data\.folds.*data\.group_by=none"):
        prepare(tmp_path)
    assert_grouped_by_patient(prepare(tmp_path, folds=5, fold=0), patient_by_path)
    assert sum(map(len, prepare(tmp_path, group_by="none").split_indices.values())) == 88


def test_a_given_split_that_separates_few_groups_loses_their_training_images(tmp_path):
    write_patients(tmp_path, "train/{label}/p{patient}_{index}.png")
    write_patients(tmp_path, "test/{label}/p{patient}_{index}.png", [0, 1, 30, 31], [4])
    excluded = {file.path.rpartition("/")[2][:3] for file in prepare(tmp_path).audit.skipped}
    assert excluded == {"p0_", "p1_"}


def test_ids_that_restart_in_each_split_exclude_nothing(tmp_path):
    write_patients(tmp_path, "train/{label}/p{patient}_{index}.png")
    for patient in range(10):
        write_patients(tmp_path, f"test/{{label}}/p{patient}_{{index}}.png", [100 + patient])
    dataset = prepare(tmp_path)
    assert (dataset.audit.skipped, len(set(dataset.groups))) == ((), 30)


def test_group_directories_above_class_directories_raise_until_classes_are_named(tmp_path):
    patient_by_path = {}
    for label in "ab":
        template = f"90{{patient}}/{label}/{{index}}.png"
        patient_by_path |= write_patients(tmp_path, template, range(8), [ord(label)])
    with pytest.raises(UserError, match=r"'900'.*data\.classes=\[a,b\]"):
        prepare(tmp_path)
    dataset = prepare(tmp_path, classes=("a", "b"))
    assert dataset.classes == ("a", "b")
    assert_grouped_by_patient(dataset, patient_by_path)


@pytest.mark.parametrize("seed", range(5))
def test_match_chances_equal_a_direct_count(seed):
    ids, labels, groups = np.random.default_rng(seed).integers(0, [[5], [3], [12]], (3, 60))
    queries, targets = np.arange(0, 60, 2), np.arange(10, 60)
    pools = [
        targets[(labels[targets] == labels[q]) & (groups[targets] != groups[q])] for q in queries
    ]
    expected = [np.mean(ids[pool] == ids[q]) for q, pool in zip(queries, pools, strict=True)]
    np.testing.assert_allclose(
        compute_match_chances(ids, labels, groups, queries, targets), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leaves", "cats_dogs", "flowers", "flower_color", "eurosat"])
def test_auto_finds_no_groups_in_the_studies(shared_data, name):
    assert prepare(shared_data / name).audit.group_rules == ()


def test_auto_finds_an_id_that_is_not_a_prefix(tmp_path):
    patient_by_path = write_patients(tmp_path, "{label}/img{unique}_patient{patient}.png")
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


def test_auto_finds_patients_under_mixed_naming_schemes(tmp_path):
    templates = {
        "a/person{patient}_virus_{unique}.png": (range(12), [0, 1]),
        "a/person{patient}_bacteria_{unique}.png": (range(12), [2]),
        "b/IM-{patient:04}-{index:04}.png": (range(12, 20), range(3)),
        "b/NORMAL2-IM-{patient:04}-{index:04}.png": (range(20, 28), range(3)),
    }
    patient_by_path = {}
    for template, (patients, indices) in templates.items():
        patient_by_path |= write_patients(tmp_path, template, patients, indices)
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


def test_auto_completes_a_sparse_group_column(tmp_path):
    patient_by_path = write_patients(tmp_path, "{label}/{unique}.png")
    rows = [(path, f"P{n}" if n < 2 else "", f"L{n}") for path, n in patient_by_path.items()]
    write_label_file(tmp_path, "file,patient_id,lesion_id", rows)
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


def test_auto_finds_ids_that_look_like_fractions(tmp_path):
    patient_by_path = write_patients(tmp_path, "{label}/{unique}.png")
    rows = [(path, f"2019.{patient + 1:03}") for path, patient in patient_by_path.items()]
    write_label_file(tmp_path, "file,accession", rows)
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


@pytest.mark.parametrize("template", ["{label}/{name}_{index}.png", "{label}/{name}/{index}.png"])
def test_auto_uses_many_names_without_digits(tmp_path, template):
    patient_by_path = {}
    for patient, letter in enumerate(ascii_lowercase):
        named = template.replace("{name}", f"al{letter}ce")
        patient_by_path |= write_patients(tmp_path, named, [patient])
    assert_grouped_by_patient(prepare(tmp_path), patient_by_path)


def save_noise(color, path, rng):
    texture = rng.integers(-25, 26, (12, 12, 1))
    save_image(Image.fromarray((color + texture).clip(0, 255).astype(np.uint8)), path)


def test_auto_reports_subclasses_and_does_not_group_by_them(tmp_path):
    rng = np.random.default_rng(0)
    for number, letter in enumerate(ascii_lowercase[:10]):
        name, color = letter + "_terrier" * (number % 3 == 0), rng.integers(80, 176, 3)
        for index in range(20):
            path = tmp_path / "ab"[number % 2] / f"{name}_{index}.png"
            save_noise(color + rng.normal(0, 14, 3), path, rng)
    dataset = prepare(tmp_path)
    assert dataset.audit.group_rules == ()
    assert sum("subclasses" in note for note in dataset.audit.notes) == 1


@pytest.mark.parametrize("unit", [1, 0.25])
def test_auto_does_not_group_by_a_measurement(tmp_path, unit):
    rng = np.random.default_rng(0)
    rows = []
    for number, brightness in enumerate(rng.integers(30, 220, 400)):
        path = f"{'ab'[number % 2]}/{number}.png"
        save_noise(np.full(3, brightness), tmp_path / path, rng)
        rows.append((path, brightness // 2 * unit))
    write_label_file(tmp_path, "file,brightness", rows)
    assert prepare(tmp_path).audit.group_rules == ()
