import os
import random
import subprocess
import sys
import unicodedata

import pytest
from data_trees import create_files, describe_samples, get_labels, get_skip_reasons, read_manifest
from PIL import Image

from fieldguide.data.config import DataConfig
from fieldguide.data.findings import FindingCode
from fieldguide.data.sources.discovery import find_images, iter_image_files
from fieldguide.errors import UserError

PLAIN = "cat/1.jpg dog/2.jpg"
SPLIT = ["1:cat:train", "2:dog:train", "3:cat:test"]


@pytest.mark.parametrize(
    "tree",
    [
        PLAIN,
        "cat/1.JPG dog/2.HEIC",
        "a/b/cat/1.jpg a/b/dog/2.jpg a/readme.txt preview.png",
        "train/cat/1.jpg train/dog/2.jpg",
        "test/cat/1.jpg test/dog/2.jpg",
        "cat/2020/may/1.jpg dog/2.jpg",
        f"{PLAIN} cat/._1.jpg __MACOSX/cat/1.jpg .ipynb_checkpoints/1.jpg cat/Thumbs.db n/a.txt",
        f"{PLAIN} notes.csv cat/1.xml",
        f"{PLAIN} test/9.jpg",
        "cat/1.jpg dog/test/2.jpg",
        f"{PLAIN} Unlabelled/9.jpg",
        f"{PLAIN} again/cat/1.jpg again/dog/2.jpg",
        f"{PLAIN} runs/a/0/run.json runs/a/0/figures/x.png runs/a/table.png",
        f"{PLAIN} mine/run.json mine/figures/x.png",
        "train/cat/1.jpg train/dog/2.jpg test/9.jpg",
        "train/cat/1.jpg train/dog/2.jpg test/unknown/9.jpg",
        "train/cat/1.jpg train/dog/2.jpg test1/test1/9.jpg",
    ],
)
def test_layout_equals_plain_class_directories(tmp_path, tree):
    assert describe_samples(read_manifest(create_files(tmp_path, tree))) == ["1:cat", "2:dog"]


@pytest.mark.parametrize(
    "tree",
    [
        "train/cat/1.jpg train/dog/2.jpg test/cat/3.jpg",
        "x/Training_Set/cat/1.jpg x/Training_Set/dog/2.jpg x/TestData/cat/3.jpg",
        "seg_train/seg_train/cat/1.jpg seg_train/seg_train/dog/2.jpg seg_test/seg_test/cat/3.jpg "
        "seg_pred/seg_pred/4.jpg",
        "pets_train/cat/1.jpg pets_train/dog/2.jpg pets_test/cat/3.jpg",
        "cat/train/1.jpg dog/train/2.jpg cat/test/3.jpg",
        "cat/1.jpg dog/2.jpg test/cat/3.jpg",
        "train/cat/1.jpg train/dog/2.jpg test/cat/inside/3.jpg all/cat/1.jpg",
        "data/train/cat/1.jpg data/train/dog/2.jpg data/test/cat/3.jpg figures/a.png",
        "train/cat/1.jpg train/cat/../dog/2.jpg evaluation/cat/3.jpg",
    ],
)
def test_given_split_is_preserved(tmp_path, tree):
    assert describe_samples(read_manifest(create_files(tmp_path, tree))) == SPLIT


def test_eval_is_validation_when_there_is_a_test_directory(tmp_path):
    create_files(tmp_path, "train/a/1.jpg train/b/2.jpg eval/a/3.jpg test/b/4.jpg")
    assert describe_samples(read_manifest(tmp_path))[2:] == ["3:a:val", "4:b:test"]


def test_classes_may_be_named_like_splits_or_outputs(tmp_path):
    create_files(tmp_path, ["bus/1.jpg", "train/2.jpg", "test tube/3.jpg", "runs/4.jpg"])
    create_files(tmp_path, "runs/a/run.json runs/a/x.png")
    assert describe_samples(read_manifest(tmp_path)) == [
        "1:bus",
        "2:train",
        "3:test tube",
        "4:runs",
    ]


def test_class_named_test_must_be_declared(tmp_path):
    create_files(tmp_path, "control/1.jpg test/2.jpg")
    with pytest.raises(UserError, match=r"data\.classes"):
        read_manifest(tmp_path)
    assert describe_samples(read_manifest(tmp_path, classes=("control", "test"))) == [
        "1:control",
        "2:test",
    ]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("notes.txt", "No images"),
        ("1.jpg 2.jpg", "no labeled images"),
        ("cat/1.jpg cat/2.jpg", "only the class 'cat'"),
        ("train/1.jpg test/2.jpg", "no labeled images"),
        ("train/a/1.jpg train/b/2.jpg later/a/3.jpg", "a split or a class"),
        ("train/a/1.jpg train/b/2.jpg val/0/3.jpg val/1/4.jpg", "match none"),
    ],
)
def test_unusable_layouts_are_rejected(tmp_path, tree, message):
    with pytest.raises(UserError, match=message):
        read_manifest(create_files(tmp_path, tree))


def test_invalid_paths_are_rejected(tmp_path):
    create_files(tmp_path, "flowers/a/1.jpg")
    with pytest.raises(UserError, match="Did you mean 'flowers'"):
        read_manifest(tmp_path / "flowres")
    with pytest.raises(UserError, match="is not a directory"):
        read_manifest(tmp_path / "flowers/a/1.jpg")
    with pytest.raises(UserError, match="No data was given"):
        find_images(DataConfig())


def test_evaluation_accepts_a_subset_of_classes(tmp_path):
    manifest = read_manifest(
        create_files(tmp_path, "cat/1.jpg"), min_classes=1, classes=("Dog", "Cat")
    )
    assert manifest.classes == ("Cat",)


def test_excluded_files_are_listed(tmp_path):
    create_files(tmp_path, f"{PLAIN} test/9.jpg cat/film.mp4 loose.png cat/notes.txt")
    (tmp_path / "bird").mkdir()
    os.mkfifo(tmp_path / "cat/pipe.jpg")
    manifest = read_manifest(tmp_path)
    assert set(get_skip_reasons(manifest)) == {
        "test/9.jpg",
        "cat/film.mp4",
        "loose.png",
        "cat/pipe.jpg",
    }
    assert "No images in 'bird/'." in manifest.notes
    [ignored] = [f.message for f in manifest.findings if f.code is FindingCode.IGNORED_FILES]
    assert "cat/film.mp4" in ignored


def test_class_with_only_subdirectories_is_reported(tmp_path):
    manifest = read_manifest(
        create_files(tmp_path, "north/a/1.jpg north/b/2.jpg south/a/3.jpg south/b/4.jpg")
    )
    assert "'north' is one class, with its subdirectories 'a', 'b'" in manifest.notes[0]


def test_non_utf8_directory_name_is_escaped(tmp_path):
    create_files(tmp_path, ["oak/1.jpg", os.fsdecode(b"\xe9rable/2.jpg")])
    assert any(name.encode().endswith(b"e9rable") for name in read_manifest(tmp_path).classes)


def test_image_needs_no_extension(tmp_path):
    create_files(tmp_path, PLAIN)
    Image.new("L", (4, 4)).save(tmp_path / "cat/3.jpg_large", "JPEG")
    assert "3:cat" in describe_samples(read_manifest(tmp_path))


def test_symlinks_are_followed_except_cycles(tmp_path):
    data = create_files(tmp_path / "data", PLAIN)
    create_files(tmp_path, "store/3.jpg other/4.jpg")
    links = {
        "bird": "../store",
        "cat/4.jpg": "../../other/4.jpg",
        "cat/here": ".",
        "cat/up": "../..",
        "cat/to_dog": "../dog",
        "dog/to_cat": "../cat",
        "dog/itself.jpg": "itself.jpg",
        "dog/gone.jpg": "nowhere",
        "../store/back": "../data",
    }
    for link, target in links.items():
        (data / link).symlink_to(target)
    manifest = read_manifest(data)
    assert describe_samples(manifest) == ["1:cat", "2:dog", "3:bird", "4:cat"]
    assert "broken link" in get_skip_reasons(manifest)["dog/gone.jpg"]


def test_cache_inside_the_data_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    assert read_manifest(create_files(tmp_path, f"{PLAIN} cache/archives/x/1.jpg")).classes == (
        "cat",
        "dog",
    )


def test_tilde_is_expanded_unless_the_path_exists(tmp_path, monkeypatch):
    create_files(tmp_path / "home/d", PLAIN)
    create_files(tmp_path / "~root", "a/1.jpg b/2.jpg")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert read_manifest("~/d").classes == ("cat", "dog")
    assert read_manifest("~root").classes == ("a", "b")
    with pytest.raises(UserError, match="does not exist"):
        read_manifest("~nobody_of_this_name")


def test_spellings_of_a_class_are_merged_and_reported(tmp_path):
    decomposed = unicodedata.normalize("NFD", "rosé")
    train = ["train/rosé/1.jpg", "train/rosé/2.jpg", "train/iris/3.jpg"]
    manifest = read_manifest(
        create_files(tmp_path, [*train, f"val/{decomposed}/4.jpg", "test/Rosé /5.jpg"])
    )
    assert manifest.classes == ("iris", "rosé")
    assert manifest.notes == ("'Rosé ', 'rosé' are merged into class 'rosé'.",)


def test_short_labels_that_differ_in_case_need_data_classes(tmp_path):
    create_files(tmp_path, "train/A/1.jpg train/b/2.jpg test/a/3.jpg")
    with pytest.raises(UserError, match="letter case"):
        read_manifest(tmp_path)
    assert describe_samples(read_manifest(tmp_path, classes=("a", "A", "b")))[::2] == [
        "1:A:train",
        "3:a:test",
    ]
    assert read_manifest(tmp_path, classes=("a", "b")).classes == ("a", "b")


def test_class_order_and_display_names_are_applied(tmp_path):
    create_files(tmp_path, "10/1.jpg 2/2.jpg rose/3.jpg")
    assert read_manifest(tmp_path).classes == ("2", "10", "rose")
    display_names = {"2": "phlox", "10": "iris"}
    assert read_manifest(tmp_path, display_names=display_names).classes == ("phlox", "iris", "rose")
    manifest = read_manifest(tmp_path, display_names=display_names, classes=("Rose", "10", "Phlox"))
    assert manifest.classes == ("Rose", "iris", "Phlox")
    assert describe_samples(manifest) == ["1:iris", "2:Phlox", "3:Rose"]
    with pytest.raises(UserError, match="Did you mean 'roze'"):
        read_manifest(tmp_path, classes=("2", "10", "roze"))
    with pytest.raises(UserError, match="'lily' too many"):
        read_manifest(tmp_path, classes=("2", "10", "rose", "lily"))


@pytest.mark.parametrize("seed", range(10))
def test_random_trees_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    names = rng.sample(["a (1)", "Bob's", "x,y", "${z}", "[é]", "2024_01", "=1", "~t", "NA"], 4)
    wrapper = "w/" * rng.randrange(3)
    expected = {
        f"{wrapper}{split}/{name}/{'sub/' * rng.randrange(3)}{number}.png": (name, split)
        for split in rng.choice([("train", "val"), ("train", "val", "test")])
        for name in (names if split == "train" else rng.sample(names, rng.randint(1, 4)))
        for number in range(rng.randint(1, 3))
    }
    manifest = read_manifest(create_files(tmp_path, rng.sample(list(expected), len(expected))))
    assert {s.path: (s.label, s.split) for s in manifest.samples} == expected
    assert list(get_labels(manifest)) == sorted(expected)


def test_image_files_are_listed_in_natural_order(tmp_path, monkeypatch):
    create_files(
        tmp_path, "d/10.jpg d/2.jpg d/.x.jpg d/a.txt d/b/1.png d/r/run.json d/r/f.png e.dat"
    )
    monkeypatch.chdir(tmp_path)
    actual = list(iter_image_files(["d", "e.dat", "gone.zip"]))
    assert [name for name, _ in actual] == ["d/2.jpg", "d/10.jpg", "d/b/1.png", "e.dat", "gone.zip"]
    assert [file.exists() for _, file in actual] == [True] * 4 + [False]


def test_image_files_are_listed_lazily(tmp_path):
    files = iter_image_files([create_files(tmp_path, "a/1.jpg b/2.jpg")])
    next(files)
    create_files(tmp_path, "b/3.jpg")
    assert [file.name for _, file in files] == ["2.jpg", "3.jpg"]


def test_discovery_imports_no_slow_library():
    code = "import sys, fieldguide.data.sources.discovery; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas", "sklearn", "openpyxl", "requests", "pooch"} & set(loaded)
