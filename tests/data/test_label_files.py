import csv
import random
import zipfile

import openpyxl
import pytest
from data_trees import create_files, describe_samples, get_labels, get_skip_reasons, read_manifest

from fieldguide.data.sources import label_file_cells
from fieldguide.errors import UserError

CLEAN = "file,label\n001.jpg,rosé\n002.jpg,NA\n003.jpg,rosé\n"
EXPECTED = ["001:rosé", "002:NA", "003:rosé"]


def write_label_file(directory, content, name="labels.csv"):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def write_workbook(file, **worksheets):
    workbook = openpyxl.Workbook()
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    workbook.save(file)
    return file


@pytest.fixture
def photos(tmp_path):
    return create_files(tmp_path, "images/001.jpg images/002.jpg images/003.jpg")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,\n", ",\n")),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Flowers, spring 2024\nName,Ann\nImages,3\n\n" + CLEAN,
        "Photo,Class\n" + CLEAN,
        CLEAN + CLEAN,
        CLEAN.replace("file,label", "Image ID,SPECIES"),
        CLEAN.replace("file,label", "Datei,Blume"),
        "Meine Blumen\n" + CLEAN.replace("file,label", "Datei,Blume").replace(".jpg", ""),
        CLEAN.replace("file,label", "file,plant"),
        CLEAN.replace("file,label\n", ""),
        "Flowers\n" + CLEAN.replace("file,label\n", ""),
        CLEAN.replace(".jpg", ""),
        CLEAN.replace(".jpg", "").replace("00", ""),
        CLEAN.replace(".jpg", ".JPG").replace("é", "e\u0301"),
        *(
            CLEAN.replace("\n0", f"\n{directory}0")
            for directory in ("./images/", "images\\", "C:\\me\\")
        ),
        'id,notes,label,filename\n3,,rosé,001.jpg\n1,"a,\nb",NA,002.jpg\n2,,rosé,003.jpg\n',
        ",Datei,Blume\n1,001.jpg,rosé\n2,002.jpg,NA\n3,003.jpg,rosé\n",
        "filename, NA, rosé\n001.jpg, 0, 1\n002.jpg, 1, 0\n003.jpg, 0.0, 1.0\n",
    ],
)
def test_label_file_dialects_are_equivalent(photos, content):
    label_file = write_label_file(photos, content)
    for data in (label_file, photos):
        manifest = read_manifest(data)
        assert (describe_samples(manifest), manifest.skipped) == (EXPECTED, ())


@pytest.mark.parametrize("label", ["None", "nan", "null", "007", "郸乘沥颠", "Заво", "a;b"])
def test_labels_are_not_converted(photos, label):
    assert (
        get_labels(read_manifest(write_label_file(photos, CLEAN.replace("NA", label))))[
            "images/002.jpg"
        ]
        == label
    )


def test_workbook_with_numeric_cells_and_extra_worksheet_is_read(photos):
    rows = [["Survey"], [], ["Photo", "Class"], [1, 0], [2.0, 1.0], ["003", 0, "blurred"]]
    file = write_workbook(photos / "a.xlsx", about=[["by", "Ann"]], data=rows)
    assert describe_samples(read_manifest(file)) == ["001:0", "002:1", "003:0"]


def test_worksheet_names_give_splits(photos):
    header = ["file", "label"]
    file = write_workbook(
        photos / "a.xlsx", train=[header, [1, "a"], [2, "b"]], test=[header, [3, "a"]]
    )
    assert describe_samples(read_manifest(file)) == ["001:a:train", "002:b:train", "003:a:test"]


def test_split_and_group_columns_are_read(photos):
    text = "file,label,Set,Patient ID\n1,a,Training,P1\n2,b,valid,p1 \n3,a,TEST,\n"
    label_file = write_label_file(photos, text)
    assert describe_samples(read_manifest(label_file)) == [
        "001:a:train:p1",
        "002:b:val:p1",
        "003:a:test",
    ]
    ignored = read_manifest(label_file, columns={"split": "none", "group": "none"})
    assert describe_samples(ignored) == ["001:a", "002:b", "003:a"]


def test_pandas_floats_and_nan_are_normalized(photos):
    label_file = write_label_file(photos, "file,label,site\n1.0,0.0,7.0\n2.0,1,7\n3.0,1.0,NaN\n")
    assert describe_samples(read_manifest(label_file)) == ["001:0:7", "002:1:7", "003:1"]


def test_any_column_can_be_named(photos):
    label_file = write_label_file(photos, "x,label,colour,pot\n1,a,red,7\n2,a,blue,8\n3,b,red,7\n")
    manifest = read_manifest(label_file, columns={"file": "1", "label": "Colour", "group": "pot"})
    assert describe_samples(manifest) == ["001:red:7", "002:blue:8", "003:red:7"]
    with pytest.raises(UserError, match="Did you mean 'colour'"):
        read_manifest(label_file, columns={"label": "color"})


def test_invalid_rows_are_reported_with_their_numbers(photos):
    create_files(photos, "images/004.jpg images/005.jpg images/006.jpg")
    manifest = read_manifest(
        write_label_file(photos, CLEAN + "\ngone.jpg,NA\n004.jpg,\n005.jpg,NA\n005.jpg,rosé\n")
    )
    assert describe_samples(manifest) == EXPECTED
    assert get_skip_reasons(manifest) == {
        "gone.jpg": "labels.csv, row 6: the file is missing",
        "images/004.jpg": "labels.csv, row 7: the label is empty",
        "images/005.jpg": "labels.csv, row 8 and labels.csv, row 9: two labels, 'NA', 'rosé'",
        "images/006.jpg": "no row of the label file names it",
    }


def test_missing_file_in_the_first_row_is_no_header(photos):
    manifest = read_manifest(write_label_file(photos, CLEAN.replace("file,label", "000.jpg,NA")))
    assert get_skip_reasons(manifest) == {"000.jpg": "labels.csv, row 1: the file is missing"}


def test_file_in_two_splits_stays_out_of_training(photos):
    label_file = write_label_file(photos, "file,label,split\n1,a,test\n2,b,train\n1,a,train\n")
    assert describe_samples(read_manifest(label_file)) == ["001:a:test", "002:b:train"]


def test_row_never_matches_a_file_in_another_directory(tmp_path):
    create_files(tmp_path, "a/1.jpg b/1.jpg b/2.jpg")
    text = "file,label\na/1.jpg,x\na/2.jpg,x\nc/2.jpg,x\n1.jpg,y\n1.jpg,b\n"
    manifest = read_manifest(write_label_file(tmp_path, text))
    assert get_labels(manifest) == {"a/1.jpg": "x", "b/1.jpg": "b"}
    assert "several files" in get_skip_reasons(manifest)["1.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "only a header"),
        ("file\n001.jpg\n", "has no labels"),
        ("file,label\n001.jpg,\n002.jpg,\n", "row 2: the label is empty"),
        ("file,patient\n001.jpg,7\n002.jpg,8\n", "has no labels"),
        ("file,label,patient\n1,a,7\n2,a,\n3,b,8\n", "row 3 has no 'patient'"),
        ("file,label\n001.jpg,#N/A\n", "row 2: the label is empty"),
        ("file,label\nx.jpg,a\n", "names an image"),
        ("file,colour,size\n001.jpg,red,big\n", "data.columns.label"),
        ("file,label,label\n001.jpg,a,b\n", "two columns"),
        ("file,a,b\n001.jpg,1,1\n002.jpg,1,1\n", "data.columns.label"),
        (CLEAN.replace("NA", "rose, red"), "row 3 has more cells"),
        (CLEAN.replace("NA", '"NA'), "row 3: a quote .* is never closed"),
        ("file,label,split\n001.jpg,a,train\n002.jpg,b,later\n", "row 3: the split 'later'"),
        ("1,3\n2,1\n3,2\n", "data.columns.file"),
        (b"PK\x03\x04\x81\x8d\xff", "Save it as"),
    ],
)
def test_invalid_label_files_are_rejected(photos, content, message):
    with pytest.raises(UserError, match=message):
        read_manifest(write_label_file(photos, content))


def test_one_hot_label_file_in_each_split_is_read(tmp_path):
    create_files(tmp_path, "train/1.jpg train/2.jpg train/3.jpg valid/1.jpg")
    text = "filename, Unlabeled, class, plant\n1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n3.jpg, 1, 0, 0\n"
    write_label_file(tmp_path, text, "train/_classes.csv")
    write_label_file(tmp_path, "filename, plant\n1.jpg, 1\n", "valid/_classes.csv")
    assert describe_samples(read_manifest(tmp_path)) == [
        "1:class:train",
        "1:plant:val",
        "2:plant:train",
    ]


def test_kaggle_layout_is_read(tmp_path):
    create_files(
        tmp_path, "train_images/1.jpg train_images/2.jpg test_images/1.jpg test_images/3.jpg"
    )
    write_label_file(tmp_path, "id,has_cactus\n1,0\n2,1\n", "train.csv")
    write_label_file(tmp_path, "id\n1\n3\n", "test.csv")
    write_label_file(tmp_path, "id,label\n1,0\n3,0\n", "sample_submission.csv")
    manifest = read_manifest(tmp_path)
    assert get_labels(manifest) == {"train_images/1.jpg": "0", "train_images/2.jpg": "1"}
    assert set(get_skip_reasons(manifest)) == {"test_images/1.jpg", "test_images/3.jpg"}


def test_unlabeled_test_file_gives_no_labels(tmp_path):
    create_files(tmp_path, "1.jpg 2.jpg 3.jpg")
    write_label_file(tmp_path, "file,width,label\n1,9,a\n2,9,b\n", "train.csv")
    write_label_file(tmp_path, "file,width\n3,9\n", "test.csv")
    assert describe_samples(read_manifest(tmp_path)) == ["1:a", "2:b"]


@pytest.mark.parametrize(
    ("name", "prefix"), [("annotations/a.csv", ""), ("mine/a.csv", "../images/"), ("b/a.csv", None)]
)
def test_label_file_in_a_sibling_directory_is_read(photos, name, prefix):
    prefix = f"{photos}/images/" if prefix is None else prefix
    assert (
        describe_samples(
            read_manifest(write_label_file(photos, CLEAN.replace("\n0", f"\n{prefix}0"), name))
        )
        == EXPECTED
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,comment\n1.jpg,blurred\n2.jpg,nice\n", ["1:cat", "2:cat", "3:dog"]),
        ("file,label\n1.jpg,0\n3.jpg,1\n", ["1:cat", "2:cat", "3:dog"]),
        ("path,label,predicted,confidence\n1.jpg,dog,dog,1\n", ["1:cat", "2:cat", "3:dog"]),
        ("file,label,site\n1,cat,x\n2,cat,y\n3,dog,x\n", ["1:cat:x", "2:cat:y", "3:dog:x"]),
        ("file,site\n1,x\n2,y\n3,x\n", ["1:cat:x", "2:cat:y", "3:dog:x"]),
        ("file,split\n1,train\n2,test\n3,train\n", ["1:cat:train", "2:cat:test", "3:dog:train"]),
    ],
)
def test_label_file_adds_to_class_directories(tmp_path, text, expected):
    write_label_file(create_files(tmp_path, "cat/1.jpg cat/2.jpg dog/3.jpg"), text)
    assert describe_samples(read_manifest(tmp_path)) == expected


def test_label_file_that_contradicts_the_directories_needs_a_choice(tmp_path):
    write_label_file(
        create_files(tmp_path, "part1/1.jpg part1/2.jpg part2/3.jpg"), "id,dx\n1,a\n2,b\n3,a\n"
    )
    with pytest.raises(UserError, match=r"data\.columns\.label=dx"):
        read_manifest(tmp_path)
    assert describe_samples(read_manifest(tmp_path, columns={"label": "dx"})) == [
        "1:a",
        "2:b",
        "3:a",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_random_label_files_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    names = ["a, b", 'the "x"', "c;d", "Größe", "NA", "1.5", "=2", "œillet"]
    expected = {f"img {n:03}.png": names[n] if n < 2 else rng.choice(names) for n in range(12)}
    create_files(tmp_path, expected)
    order = rng.sample(range(3), 3)
    rows = [("File", "Label", "Notes"), *((*pair, rng.choice(names)) for pair in expected.items())]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as stream:
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(stream, delimiter=rng.choice(",;\t"), quoting=quoting)
        writer.writerows([row[column] for column in order] for row in rows)
    assert get_labels(read_manifest(tmp_path / "a.csv")) == expected


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_CELLS"])
def test_limits_hold_for_text_and_workbooks(photos, monkeypatch, limit):
    monkeypatch.setattr(label_file_cells, limit, 2)
    rows = [line.split(",") for line in CLEAN.split()]
    for file in (write_label_file(photos, CLEAN), write_workbook(photos / "a.xlsx", data=rows)):
        with pytest.raises(UserError, match="over the limit of 2 "):
            read_manifest(file)


def test_zip_that_is_not_a_workbook_is_rejected(photos):
    with zipfile.ZipFile(photos / "a.xlsx", "w") as archive:
        archive.writestr("a.txt", "text")
    with pytest.raises(UserError, match="damaged or not xlsx"):
        read_manifest(photos / "a.xlsx")
