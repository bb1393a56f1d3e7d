import io

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.datasets import load_digits
from synthetic_images import make_photo

from fieldguide.data.config import DataConfig
from fieldguide.data.images.signatures import (
    compute_signature,
    find_exact_duplicates,
    find_known_exact_duplicates,
    merge_sets,
)
from fieldguide.data.prepare import prepare_dataset


def describe_images(images, first_digest=0):
    images = [Image.fromarray(i) if isinstance(i, np.ndarray) else i for i in images]
    digests = np.arange(first_digest, first_digest + len(images)).astype("S32")
    return digests, np.stack([compute_signature(image, image.size) for image in images])


def find_set_ids(images):
    return find_exact_duplicates(*describe_images(images)).tolist()


def encode_jpeg(image, scale=1.0, quality=60):
    stream = io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size).save(stream, "JPEG", quality=quality)
    return Image.open(stream)


PHOTOS = [make_photo(seed, (200, 150)) for seed in range(20)]


@pytest.mark.parametrize("scale", [0.4, 1, 1.5])
def test_resized_duplicates_are_found(scale):
    assert (
        find_set_ids(PHOTOS + [encode_jpeg(image, scale) for image in PHOTOS]) == [*range(20)] * 2
    )


def test_more_duplicates_than_neighbors_form_one_set():
    assert set(find_set_ids([PHOTOS[0]] * 30 + [encode_jpeg(PHOTOS[0], 0.5)] * 30)) == {0}


def test_no_two_digits_are_duplicates():
    digits = (load_digits().images * 255 / 16).round().astype(np.uint8)
    assert find_set_ids(digits) == [*range(len(digits))]


def test_blank_images_are_duplicates_only_by_their_bytes():
    noise = np.random.default_rng(0).integers(120, 126, (5, 200, 200), np.uint8)
    digests, signatures = describe_images([*noise, *[np.zeros((9, 9), np.uint8)] * 2])
    digests[4] = digests[1]
    assert find_exact_duplicates(digests, signatures).tolist() == [0, 1, 2, 3, 1, 5, 6]


def test_local_or_color_change_is_not_an_exact_duplicate():
    scene = np.asarray(PHOTOS[0]) // 2
    marked = scene.copy()
    marked[70:77, 100:107] += 30
    tinted = scene + np.array([24, 0, 0], np.uint8) - np.minimum(scene, [0, 12, 0]).astype(np.uint8)
    assert find_set_ids([scene, marked, scene + 20, tinted]) == [0, 1, 2, 3]


def test_known_images_are_recognized():
    known_digests, known_signatures = describe_images(PHOTOS[:10], 100)
    digests, signatures = describe_images([encode_jpeg(PHOTOS[3], 0.5), PHOTOS[15], PHOTOS[16]])
    digests[2] = known_digests[0]
    assert find_known_exact_duplicates(
        digests, signatures, known_digests, known_signatures
    ).tolist() == [1, 0, 1]
    assert not find_known_exact_duplicates(
        digests, signatures, known_digests[:0], known_signatures[:0]
    ).any()
    assert known_signatures.shape[1] <= 3000


@pytest.mark.parametrize("seed", range(10))
def test_merge_sets_agrees_with_scipy(seed):
    left, right = np.random.default_rng(seed).integers(0, 200, (2, 20 * seed))
    graph = coo_array((np.ones(len(left)), (left, right)), (200, 200))
    sets = connected_components(graph, directed=False)[1]
    assert (
        merge_sets(np.arange(200), left, right) == np.unique(sets, return_index=True)[1][sets]
    ).all()


@pytest.mark.slow
def test_real_datasets_have_the_expected_duplicates(shared_data):
    leaves = prepare_dataset(DataConfig(path=str(shared_data / "leaves"), size=8))
    assert sum(len(files) - 1 for files in leaves.audit.copies) <= 1  # 1 false pair per 1,000
    flowers = prepare_dataset(DataConfig(path=str(shared_data / "flowers"), size=8))
    conflicts = [{file.label for file in files} for files in flowers.audit.conflicts]
    assert conflicts == [{"rose", "tulip"}] * 4
