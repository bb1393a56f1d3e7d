"""Label files that would give wrong labels or a leak if they were read literally."""

import pytest
from data_trees import create_files, describe_samples, get_labels, get_skip_reasons, read_manifest

from fieldguide.errors import UserError

FLAT = "1.jpg 2.jpg 3.jpg 4.jpg"
CLASS_DIRECTORIES = "a/1.jpg a/2.jpg b/3.jpg b/4.jpg"
LABELS = "file,label 1,a 2,a 3,b 4,b"


@pytest.fixture
def write_data(tmp_path):
    def write_files(images, **label_files):
        for name, rows in label_files.items():
            (tmp_path / f"{name}.csv").write_text(rows.replace(" ", "\n"))
        return create_files(tmp_path, images)

    return write_files


def test_row_numbers_are_not_read_as_file_names(write_data):
    directory = write_data(FLAT, labels="ID,Foto,Species 1,4.jpg,b 2,3.jpg,b 3,2.jpg,a 4,1.jpg,a")
    assert describe_samples(read_manifest(directory)) == ["1:a", "2:a", "3:b", "4:b"]
    with pytest.raises(UserError, match="could both name"):
        read_manifest(write_data(FLAT, labels="ID,Foto,Species 1,4,b 2,3,b 3,2,a 4,1,a"))


@pytest.mark.parametrize(
    ("images", "label_files"), [(CLASS_DIRECTORIES, {}), (FLAT, {"labels": LABELS})]
)
def test_second_label_file_adds_groups_and_excludes_ungrouped_images(
    write_data, images, label_files
):
    directory = write_data(images, **label_files, patients="file,Patient_code 1,07 2,7 3,8")
    assert describe_samples(read_manifest(directory)) == ["1:a:7", "2:a:7", "3:b:8"]
    assert "gives its group" in next(iter(get_skip_reasons(read_manifest(directory)).values()))
    named = read_manifest(
        write_data(images, patients="file,pot 1,x 2,x 3,y 4,y"), columns={"group": "pot"}
    )
    assert describe_samples(named) == ["1:a:x", "2:a:x", "3:b:y", "4:b:y"]


def test_lists_of_files_give_the_split(write_data):
    directory = write_data(FLAT, labels=LABELS, train="file 1 3", test="file 2 4")
    assert describe_samples(read_manifest(directory)) == [
        "1:a:train",
        "2:a:test",
        "3:b:train",
        "4:b:test",
    ]


@pytest.mark.parametrize(
    ("images", "label_file", "message"),
    [
        (CLASS_DIRECTORIES, 'file,plant,notes 1,x,"big 2,x, 3,y, 4,y,', "never closed"),
        ("a/1.jpg a/2.jpg b/1.jpg b/2.jpg", "file,patient 1.jpg,x 2.jpg,y", "several files"),
        (FLAT, "file,label,plant 1,a,1 2,a, 3,b,1 4,b,", "merged cells"),
        (FLAT, "file,label,plant 1,a,1 2,a,ditto 3,b,2 4,b,ditto", "merged cells"),
        (FLAT, "Photo,State,Flash,Checked 1,a,no,yes 2,a,yes,no 3,b,no,yes 4,b,no,no", "Which"),
        (f"{FLAT} 5.jpg", "file,label,Set 1,a,train 2,a,test 3,b,train 4,b,tset 5,b,test", "tset"),
    ],
)
def test_ambiguous_label_file_is_rejected(write_data, images, label_file, message):
    with pytest.raises(UserError, match=message):
        read_manifest(write_data(images, label_file=label_file))


def test_patient_column_takes_precedence_over_group_column(write_data):
    directory = write_data(FLAT, labels="file,label,Group,Patient 1,a,x,p 2,a,y,p 3,b,x,q 4,b,y,q")
    assert describe_samples(read_manifest(directory)) == ["1:a:p", "2:a:p", "3:b:q", "4:b:q"]


def test_missing_file_does_not_match_a_file_in_another_split(write_data):
    rows = "file,label,split 1.jpg,a,train 2.jpg,b,train 3.jpg,b,train 1.jpg,a,test"
    manifest = read_manifest(
        write_data("train/1.jpg train/2.jpg test/1.jpg test/3.jpg", labels=rows)
    )
    assert set(get_labels(manifest)) == {"train/1.jpg", "train/2.jpg", "test/1.jpg"}
    assert "row 4: the file is missing" in get_skip_reasons(manifest)["3.jpg"]


def test_split_from_paths_is_reported_and_can_be_disabled(write_data):
    label_file = (
        write_data("main/1.jpg main/3.jpg test/2.jpg test/4.jpg", labels=LABELS) / "labels.csv"
    )
    assert any("Directories give the split" in note for note in read_manifest(label_file).notes)
    assert describe_samples(read_manifest(label_file, columns={"split": "none"})) == [
        "1:a",
        "2:a",
        "3:b",
        "4:b",
    ]
