import shutil
import subprocess
import sys

import numpy as np
import pytest
from synthetic_images import make_photo, save_image, write_class_directories

from fieldguide.data.audit import Audit
from fieldguide.data.config import DataConfig
from fieldguide.data.findings import Finding, FindingCode
from fieldguide.data.images.decode import load_pixels
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.prepare import decode_manifest, prepare_dataset
from fieldguide.data.sources.discovery import find_images
from fieldguide.errors import UserError


def prepare_directory(root, **config):
    return prepare_dataset(DataConfig(path=str(root), **{"size": 16, **config}))


def get_splits(dataset):
    return {
        dataset.paths[index]: name
        for name, indices in dataset.split_indices.items()
        for index in indices
    }


def has_finding(dataset, code, *words):
    messages = [finding.message for finding in dataset.audit.findings if finding.code is code]
    return any(all(word in message for word in words) for message in messages)


@pytest.fixture
def root(tmp_path):
    return write_class_directories(tmp_path / "data", {"ash": 10, "oak": 10})


def test_arrays_are_aligned_and_nothing_is_printed(root, capfd):
    dataset = prepare_directory(root)
    for index, path in enumerate(dataset.paths):
        assert dataset.classes[dataset.labels[index]] == path[:3]
        assert (dataset.pixels[index] == load_pixels(root / path, dataset.spec)).all()
    assert (dataset.original_sizes == (64, 48)).all()
    assert dataset.audit.notes == ()
    assert capfd.readouterr() == ("", "")


def test_split_is_independent_of_model_input_and_data_path(root, tmp_path):
    save_image(make_photo(50, (1400, 700)), root / "oak/large.jpg")
    save_image(np.dstack([make_photo(51), make_photo(52).convert("L")]), root / "oak/clear.png")
    first = prepare_directory(root)
    moved = shutil.copytree(root, tmp_path / "moved")
    second = prepare_directory(moved, size=300, channels=1, resize="crop", background=0)
    assert (first.signatures == second.signatures).all()
    assert (get_splits(first), first.fingerprint) == (get_splits(second), second.fingerprint)


def test_fingerprint_follows_images_labels_and_split(root):
    seen = [prepare_directory(root).fingerprint, prepare_directory(root, split_seed=1).fingerprint]
    save_image(make_photo(99), root / "ash/0.png")
    seen.append(prepare_directory(root).fingerprint)
    (root / "oak").rename(root / "yew")
    assert len({*seen, prepare_directory(root).fingerprint}) == 4


def test_unreadable_image_is_named_and_changes_nothing_else(root):
    clean = prepare_directory(root)
    (root / "ash/cut.png").write_bytes((root / "ash/0.png").read_bytes()[:900])
    dataset = prepare_directory(root)
    assert (get_splits(dataset), dataset.fingerprint) == (get_splits(clean), clean.fingerprint)
    assert has_finding(dataset, FindingCode.EXCLUDED_IMAGES, "ash/cut.png", "truncated")
    assert [skipped.path for skipped in dataset.audit.skipped] == ["ash/cut.png"]


def test_many_unreadable_images_stop_the_run(root):
    for n in range(2):
        (root / f"ash/{n}.png").write_text("not found")
    with pytest.raises(UserError, match=r"2 of 20 images are unreadable: ash/0\.png"):
        prepare_directory(root)


def test_training_duplicate_of_a_test_image_is_excluded(tmp_path):
    write_class_directories(
        tmp_path, {"test/ash": 3, "test/oak": 3, "train/ash": 8, "train/oak": 8}
    )
    save_image(make_photo(0, (128, 96)), tmp_path / "train/ash/again.jpg", quality=90)
    dataset = prepare_directory(tmp_path)
    assert len(dataset.split_indices["test"]) == 6
    assert "train/ash/again.jpg" not in get_splits(dataset)
    assert [file.split for file in dataset.audit.copies[0]] == ["test", None]
    assert has_finding(dataset, FindingCode.EXCLUDED_IMAGES, "train/ash/again.jpg")
    pooled = prepare_directory(tmp_path, folds=3)
    assert get_splits(pooled)["train/ash/again.jpg"] == get_splits(pooled)["test/ash/0.png"]
    assert has_finding(pooled, FindingCode.SPLITS, "pooled")


def test_conflicting_labels_and_untested_classes_are_reported(root):
    shutil.copy(root / "ash/0.png", root / "oak/same.png")
    save_image(make_photo(77), root / "yew/only.png")
    dataset = prepare_directory(root)
    assert has_finding(dataset, FindingCode.CONFLICTING_LABELS, "ash/0.png = oak/same.png")
    assert has_finding(dataset, FindingCode.SPLITS, "no test image", "yew")
    assert get_splits(dataset)["yew/only.png"] == "train"


def test_class_with_no_readable_image_does_not_count(tmp_path):
    write_class_directories(tmp_path, {"ash": 10, "oak": 1})
    (tmp_path / "oak/0.png").write_text("not found")
    with pytest.raises(UserError, match="Only the class 'ash'"):
        prepare_directory(tmp_path)


def test_saved_value_range_is_not_refitted(root):
    save_image(np.full((8, 8), 500, np.uint16), root / "ash/16_bit.png")
    manifest = find_images(DataConfig(path=str(root)))
    images = decode_manifest(manifest, ImageSpec(size=8, value_range=(0, 2550)))
    assert (images.pixels[[s.path for s in manifest.samples].index("ash/16_bit.png")] == 50).all()


def test_warm_start_imports_no_slow_library(root):
    prepare_directory(root)
    script = f"""
import sys
from fieldguide.data.prepare import DataConfig, prepare_dataset
prepare_dataset(DataConfig(path={str(root)!r}, size=16))
print(*{{"torch", "scipy", "sklearn", "pandas"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_audit_round_trips_and_reads_notes_without_codes():
    audit = Audit(findings=[Finding(FindingCode.DUPLICATES, "a")])
    assert audit.model_dump()["notes"] == ("a",)
    assert Audit.model_validate_json(audit.model_dump_json()) == audit
    assert Audit(notes=["a"]).findings == (Finding(FindingCode.UNKNOWN, "a"),)
