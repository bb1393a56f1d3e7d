import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits
from synthetic_images import make_photo, save_image

from fieldguide.data.images.pixel_cache import load_images
from fieldguide.data.images.signatures import DIMENSIONS, GRAY, compute_signature
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.splitting import duplicate_search
from fieldguide.data.splitting.duplicate_neighbors import NeighborIndex, normalize
from fieldguide.data.splitting.duplicate_search import match_transformed
from fieldguide.data.splitting.duplicates import find_duplicates, find_known_duplicates

SPEC = ImageSpec(size=8)


def make_textured_photo(seed):
    texture = np.random.default_rng([seed, 1]).integers(0, 256, (15, 20), np.uint8)
    layer = Image.fromarray(texture).resize((120, 90), Image.Resampling.BICUBIC).convert("RGB")
    return Image.blend(make_photo(seed, (120, 90)), layer, 0.5)


PHOTOS = [make_textured_photo(seed) for seed in range(24)]
TRANSFORMS = {
    "mirror": ImageOps.mirror,
    "flip": ImageOps.flip,
    "quarter_turn": lambda image: image.rotate(90, expand=True),
    "transpose": lambda image: image.transpose(Image.Transpose.TRANSPOSE),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.6),
    "gray": ImageOps.grayscale,
    "rotation": lambda image: image.rotate(20, Image.Resampling.BILINEAR),
    "expanded_rotation": lambda image: image.rotate(-25, expand=True, fillcolor="white"),
    "crop": lambda image: image.crop((22, 0, 120, 68)).resize((64, 64)),
}


def encode_jpeg(image, quality=85):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def match_images(images):
    images = [Image.fromarray(i) if isinstance(i, np.ndarray) else i for i in images]
    signatures = np.stack([compute_signature(image, image.size) for image in images])
    return match_transformed(signatures, np.ones(len(images), bool)).tolist()


def write_images(root, images_by_path, spec=SPEC):
    """Return the first three arguments of `find_duplicates`. The directory is the class."""
    for path, image in images_by_path.items():
        save_image(image, root / path)
    paths = list(images_by_path)
    labels = np.unique([path.split("/")[0] for path in paths], return_inverse=True)[1]
    return load_images(root, paths, spec, choose_ranges=True), paths, labels


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformed_image_is_matched_with_its_original(name):
    duplicates = [encode_jpeg(TRANSFORMS[name](image)) for image in PHOTOS[:8]]
    assert match_images(PHOTOS + duplicates) == [*range(24), *range(8)]


def test_two_augmentations_are_matched_without_their_original():
    first = [image.crop((0, 0, 105, 80)) for image in PHOTOS[:8]]
    second = [ImageOps.mirror(image.rotate(10).crop((10, 6, 118, 88))) for image in PHOTOS[:8]]
    assert match_images(first + second) == [*range(8)] * 2


def test_many_augmentations_of_one_image_form_one_set():
    rotations = [PHOTOS[0].rotate(angle, Image.Resampling.BILINEAR) for angle in (-20, 0, 20)]
    duplicates = [image.transpose(method) for image in rotations for method in Image.Transpose]
    assert match_images(PHOTOS + duplicates) == [*range(24), *[0] * 21]


def test_flips_of_a_texture_below_one_gray_level_are_matched():
    tiles = np.random.default_rng(0).normal(60, 0.7, (6, 64, 64)).round().astype(np.uint8)
    assert match_images([*tiles, *tiles[:, ::-1]]) == [*range(6)] * 2


def test_blank_tiny_and_single_images_are_not_matched():
    images = [np.full(shape, 9, np.uint8) for shape in [(1, 1), (40, 40), (1, 500), (40, 40)]]
    assert match_images(images) == [0, 1, 2, 3]
    assert match_images(PHOTOS[:1]) == [0]


def test_digits_of_one_class_are_not_matched():
    digits = load_digits()
    for digit in (0, 1):
        images = (digits.images[digits.target == digit] * 255 / 16).round().astype(np.uint8)
        assert match_images(images) == [*range(len(images))]


def test_synthetic_shapes_are_not_matched(shapes):
    paths = sorted(file.relative_to(shapes).as_posix() for file in shapes.rglob("*.png"))
    images = load_images(shapes, paths, SPEC, choose_ranges=True)
    assert find_duplicates(images, paths, np.arange(60) // 20).tolist() == [*range(60)]


def test_frames_of_a_fixed_camera_do_not_merge_their_class():
    rng, frames = np.random.default_rng(0), []
    for other in PHOTOS[1:] * 2:
        frames.append(PHOTOS[0].copy())
        frames[-1].paste(other.crop((0, 0, 20, 20)), rng.integers(15, 60, 2).tolist())
    assert len(set(match_images(frames[:10]))) == 1  # They do match, in pairs.
    assert np.bincount(match_images(frames)).max() <= 16


def test_neighbor_index_finds_near_vectors_in_cells_of_bounded_size():
    rng = np.random.default_rng(0)
    vectors = normalize(rng.normal(size=(9000, 20)).astype(np.float32))
    queries = normalize(vectors + rng.normal(0, 0.02, vectors.shape).astype(np.float32))
    index, set_ids = NeighborIndex(vectors), np.arange(9000)
    assert (index.find_nearest(queries, set_ids + 9000, set_ids)[0] == set_ids).mean() > 0.99
    assert (index.find_nearest(queries, set_ids, set_ids)[0] != set_ids).all()
    assert max(map(len, index._cells)) < 1500


@pytest.mark.parametrize("size", [(8, 8), (239, 240), (1001, 677)])
def test_signature_starts_as_in_run_format_1(size):
    image = PHOTOS[0].resize(size)
    expected = image.resize((30, 30), Image.Resampling.BILINEAR, reducing_gap=4).convert("YCbCr")
    assert (compute_signature(image, size)[GRAY] == np.asarray(expected)[..., 0].ravel()).all()
    assert DIMENSIONS.stop == 980


def test_only_resized_duplicates_are_matched_across_labels(tmp_path):
    images = {
        "a/0.png": PHOTOS[0],
        "a/1.png": ImageOps.mirror(PHOTOS[0]),
        "b/0.png": ImageOps.flip(PHOTOS[0]),
        "b/1.png": PHOTOS[1],
        "c/0.png": PHOTOS[1].resize((90, 68)),
    }
    assert find_duplicates(*write_images(tmp_path, images)).tolist() == [0, 0, 2, 3, 3]


def test_roboflow_name_joins_files_within_a_label_and_matching_images_across_labels(tmp_path):
    images = {
        "a/1_jpg.rf.0a.png": PHOTOS[0],
        "a/1_jpg.rf.0b_png.rf.0c.png": PHOTOS[1],
        "a/2_jpg.rf.0d.png": PHOTOS[2],
        "b/1_jpg.rf.0e.png": PHOTOS[3],
        "b/2_jpg.rf.0f.png": ImageOps.mirror(PHOTOS[2]),
    }
    assert find_duplicates(*write_images(tmp_path, images)).tolist() == [0, 0, 2, 3, 2]


def test_generic_roboflow_name_does_not_join_files(tmp_path):
    images = {f"a/images_jpg.rf.{index}.png": image for index, image in enumerate(PHOTOS)}
    images["a/images_jpg.rf.ff.png"] = ImageOps.mirror(PHOTOS[5])
    assert find_duplicates(*write_images(tmp_path, images)).tolist() == [*range(24), 5]


def test_unreadable_images_have_no_duplicates(tmp_path):
    paths = [f"x_jpg.rf.{index}.png" for index in range(3)]
    save_image(PHOTOS[0], tmp_path / paths[0])
    for path in paths[1:]:
        (tmp_path / path).write_bytes(b"invalid")
    images, labels = load_images(tmp_path, paths, SPEC, choose_ranges=True), np.zeros(3, int)
    assert find_duplicates(images, paths, labels).tolist() == [0, 1, 2]
    known = images.digests[:1], images.signatures[:1], paths[:1], labels[:1]
    assert find_known_duplicates(images, paths, labels, *known).tolist() == [True, False, False]


@pytest.fixture
def augmented_images():
    images = {f"{'ab'[index % 2]}/{index}.png": image for index, image in enumerate(PHOTOS[:10])}
    for index, (name, transform) in enumerate(TRANSFORMS.items()):
        images[f"{'ab'[index % 2]}/{name}.png"] = transform(PHOTOS[index])
    return images


def test_result_is_independent_of_model_input_and_order(tmp_path, augmented_images):
    assert find_duplicates(*write_images(tmp_path, augmented_images)).tolist() == [*range(10)] * 2
    spec = ImageSpec(size=300, channels=1, resize="crop", background=0)
    images, paths, labels = write_images(tmp_path, dict(reversed(augmented_images.items())), spec)
    assert find_duplicates(images, paths, 1 - labels).tolist() == [*range(10)] * 2


def test_result_is_cached_until_labels_or_images_change(tmp_path, augmented_images, monkeypatch):
    calls = []
    monkeypatch.setattr(
        duplicate_search, "match_transformed", lambda *a: calls.append(1) or match_transformed(*a)
    )
    images, paths, labels = write_images(tmp_path, augmented_images)
    expected = find_duplicates(images, paths, labels).tolist()
    assert find_duplicates(images, paths, 1 - labels).tolist() == expected
    assert len(calls) == 2

    [cached_file] = images.store.path.glob("*.*.npz")
    cached_file.write_bytes(cached_file.read_bytes()[:100])
    assert find_duplicates(images, paths, labels).tolist() == expected
    assert find_duplicates(images, paths, np.arange(20) // 10).tolist() == [*range(20)]

    changed = write_images(tmp_path, augmented_images | {"a/mirror.png": PHOTOS[20]})
    assert not list(images.store.path.glob("*.*.npz"))
    assert find_duplicates(*changed)[10] == 10


def test_cache_hit_imports_neither_opencv_nor_scipy_nor_torch(tmp_path):
    arguments = write_images(tmp_path, {"a/0.png": PHOTOS[0], "a/1.png": PHOTOS[1]})
    find_duplicates(*arguments)
    script = f"""
import pathlib, sys, numpy
from fieldguide.data.images.pixel_cache import ImageSpec, load_images
from fieldguide.data.splitting.duplicates import find_duplicates
paths = {arguments[1]}
images = load_images(pathlib.Path({str(tmp_path)!r}), paths, ImageSpec(size=8), choose_ranges=True)
find_duplicates(images, paths, numpy.zeros(2, int))
print(sorted(sys.modules.keys() & {{"cv2", "scipy", "torch"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("byte_count", [None, 980], ids=["format_2", "format_1"])
def test_known_duplicates_include_transformed_images_and_roboflow_names(tmp_path, byte_count):
    known_images = {f"a/{index}_jpg.rf.00.png": image for index, image in enumerate(PHOTOS[:8])}
    known, known_paths, known_labels = write_images(tmp_path / "known", known_images)
    new_images = {
        "a/mirror.png": ImageOps.mirror(PHOTOS[0]),
        "a/bright.png": TRANSFORMS["brightness"](PHOTOS[1]),
        "a/crop.png": TRANSFORMS["crop"](PHOTOS[2]),
        "a/3_jpg.rf.01.png": PHOTOS[20],
        "b/resized.png": PHOTOS[4].resize((90, 68)),
        "b/mirror.png": ImageOps.mirror(PHOTOS[5]),
        "a/new.png": PHOTOS[21],
        "a/new_mirror.png": ImageOps.mirror(PHOTOS[21]),
    }
    images, paths, labels = write_images(tmp_path / "new", new_images)
    arguments = known.digests, known.signatures[:, :byte_count], known_paths, known_labels
    is_known = find_known_duplicates(images, paths, -labels, *arguments)
    assert is_known.tolist() == [True] * 5 + [False] * 3
    assert not find_known_duplicates(images, paths, labels, *(a[:0] for a in arguments)).any()


def test_real_photos_are_matched_under_every_transform(shared_data):
    files = sorted((shared_data / "flowers" / "sunflower").iterdir())[::25][:30]
    originals = [Image.open(file).convert("RGB").resize((120, 90)) for file in files]
    transforms = [*TRANSFORMS.values()] * 3
    duplicates = [encode_jpeg(f(image)) for f, image in zip(transforms, originals, strict=True)]
    set_ids = np.array(match_images(originals + duplicates))
    assert (set_ids[:30] == np.arange(30)).all()
    assert (set_ids[30:] == np.arange(30)).sum() >= 28


def test_small_object_on_a_faint_background_is_matched_with_its_turn(shared_data):
    file = sorted((shared_data / "flowers" / "daisy").iterdir())[77]
    with Image.open(file) as original:
        image = ImageOps.fit(original.convert("RGB"), (96, 96))
    images = [encode_jpeg(image.rotate(angle), quality=75) for angle in (0, 90)]
    assert match_images(images) == [0, 0]
