"""Measure the recall, the false pairs and the CPU time of the search for duplicates.

    python experiments/benchmarks/duplicates.py DATA_ROOT [recall] [pairs] [time] [--sheets DIR]

DATA_ROOT contains flowers/, leaves/, eurosat/, cats_dogs/ and medmnist/. The thresholds were set on
the images with even indices (`--tuning`). Recall is measured on the others, with another seed.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits

from fieldguide.cache_store import CacheStore
from fieldguide.data.images.decode import open_upright
from fieldguide.data.images.pixel_cache import DecodedImages
from fieldguide.data.images.signatures import GRAY_SIZE, compute_signature, find_exact_duplicates
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec
from fieldguide.data.splitting.duplicates import find_duplicates

SPEC = ImageSpec(size=8, decoder_version=DECODER_VERSION)
RECALL_SETS = ("flowers", "leaves", "eurosat", "pneumoniamnist")
PAIR_SETS = (*RECALL_SETS, "cats_dogs", "digits")
MAX_PLANTED_COUNT = 500
Transform = Callable[[Image.Image, np.random.Generator], Image.Image]


@dataclass
class ImageSet:
    sources: list[Path | NDArray[np.uint8]]
    labels: NDArray[np.int64]

    def open_image(self, index: int) -> Image.Image:
        return open_upright(self.sources[index], SPEC)

    def compute_signatures(self) -> NDArray[np.uint8]:
        return compute_signatures(map(self.open_image, range(len(self.sources))))


def load_set(root: Path, name: str) -> ImageSet:
    if name == "digits":
        digits = load_digits()
        return ImageSet(list((digits.images * 255 / 16).round().astype(np.uint8)), digits.target)
    if name.endswith("mnist"):
        with np.load(root / "medmnist" / f"{name}.npz") as arrays:
            images, labels = (
                np.concatenate([arrays[f"{split}_{kind}"] for split in ("train", "val", "test")])
                for kind in ("images", "labels")
            )
        return ImageSet(list(images), labels.ravel().astype(np.int64))
    files = sorted((root / name).rglob("*.jpg"))
    return ImageSet(list(files), np.unique([f.parent.name for f in files], return_inverse=True)[1])


def compute_signatures(images: Iterator[Image.Image]) -> NDArray[np.uint8]:
    return np.stack([compute_signature(image, image.size) for image in images])


def flip_or_turn(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def change_color(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Brightness, contrast and saturation by up to 30% each, and hue by up to 18 degrees."""
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
    if image.mode == "L":
        return image
    hue, *others = image.convert("HSV").split()
    shift = int(rng.integers(-13, 14))
    return Image.merge("HSV", [hue.point(lambda h: (h + shift) % 256), *others]).convert("RGB")


def rotate(image: Image.Image, rng: np.random.Generator, min_angle: float = 0) -> Image.Image:
    """Up to 30 degrees, with black, white or reflected corners, and half the time expanded."""
    size, angle = np.array(image.size), rng.uniform(min_angle, 30) * rng.choice([-1, 1])
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2).tolist(), angle, 1)
    output_size = np.ceil(np.abs(matrix[:, :2]) @ size).astype(int) if rng.integers(2) else size
    matrix[:, 2] += (output_size - size) / 2
    fill = (0, 255, None)[rng.integers(3)]
    border = cv2.BORDER_REFLECT if fill is None else cv2.BORDER_CONSTANT
    pixels = cv2.warpAffine(
        np.asarray(image),
        matrix,
        output_size.tolist(),
        None,
        cv2.INTER_LINEAR,
        border,
        [fill or 0] * 3,
    )
    return Image.fromarray(pixels)


def crop(image: Image.Image, rng: np.random.Generator, max_area: float = 0.95) -> Image.Image:
    """60 to 95% of the area, anywhere, stretched by up to 4:3, and half the time resized back."""
    area = rng.uniform(0.6, max_area)
    max_stretch = np.log(min(4 / 3, 1 / area))
    stretch = np.exp(rng.uniform(-max_stretch, max_stretch))
    size = np.sqrt([area * stretch, area / stretch]) * image.size
    corner = rng.uniform(0, 1, 2) * (image.size - size)
    cropped = image.crop(tuple(np.round([*corner, *(corner + size)]).astype(int).tolist()))
    return cropped.resize(image.size, Image.Resampling.BILINEAR) if rng.integers(2) else cropped


def apply_all(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for transform in (flip_or_turn, rotate, crop, change_color):
        image = transform(image, rng)
    return image


def resize(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale = rng.choice([0.33, 0.5, 0.75, 1, 2])
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling(int(rng.integers(4))))


def keep_unchanged(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image


# The transforms of the two images of a planted pair. Some pairs lack the original.
PLANTED_KINDS: dict[str, tuple[Transform, Transform]] = {
    "flip or turn": (keep_unchanged, flip_or_turn),
    "color": (keep_unchanged, change_color),
    "rotation": (keep_unchanged, rotate),
    "crop": (keep_unchanged, crop),
    "rotation by 30 degrees": (keep_unchanged, partial(rotate, min_angle=30)),
    "crop to 60%": (keep_unchanged, partial(crop, max_area=0.6)),
    "all four": (keep_unchanged, apply_all),
    "resize": (keep_unchanged, resize),
    "two colors": (change_color, change_color),
    "two rotations": (rotate, rotate),
    "two crops": (crop, crop),
    "two of all four": (apply_all, apply_all),
}


def encode_jpeg(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=int(rng.integers(75, 96)))
    return Image.open(stream)


def plant_duplicates(
    image_set: ImageSet,
    signatures: NDArray[np.uint8],
    indices: NDArray[np.int64],
    kind: str,
    seed: int,
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the signatures and labels of the set, then of one duplicate for each of `indices`."""
    rng = np.random.default_rng(seed)

    def transform_images(transform: Transform) -> NDArray[np.uint8]:
        images = (transform(image_set.open_image(index), rng) for index in indices)
        return compute_signatures(encode_jpeg(image, rng) for image in images)

    first, second = PLANTED_KINDS[kind]
    planted = np.concatenate([signatures, transform_images(second)])
    if first is not keep_unchanged:
        planted[indices] = transform_images(first)
    return planted, np.concatenate([image_set.labels, image_set.labels[indices]])


def describe_images(signatures: NDArray[np.uint8]) -> DecodedImages:
    digests = np.random.default_rng(0).permutation(len(signatures)).astype("S32")
    unused = np.zeros(0, np.int64)
    set_ids, store = find_exact_duplicates(digests, signatures), CacheStore("images")
    return DecodedImages(SPEC, unused, digests, signatures, unused, set_ids, {}, [], store, "0")


def search_uncached(images: DecodedImages, labels: NDArray[np.int64]) -> NDArray[np.int64]:
    with tempfile.TemporaryDirectory() as empty_cache:
        images.store.path = Path(empty_cache)
        return find_duplicates(images, [f"{index}.jpg" for index in range(len(labels))], labels)


def measure_recall(root: Path, is_tuning: bool) -> None:
    for name in RECALL_SETS:
        image_set = load_set(root, name)
        signatures, image_count = image_set.compute_signatures(), len(image_set.sources)
        eligible = np.arange(0 if is_tuning else 1, image_count, 2)
        for kind_index, kind in enumerate(PLANTED_KINDS):
            seed = kind_index + (0 if is_tuning else 100)
            indices = np.random.default_rng(seed).permutation(eligible)[:MAX_PLANTED_COUNT]
            planted, labels = plant_duplicates(image_set, signatures, indices, kind, seed)
            set_ids = search_uncached(describe_images(planted), labels)
            is_found = set_ids[indices] == set_ids[image_count:]
            print(f"{name}, {kind}: {is_found.sum()} of {len(indices)} ({is_found.mean():.1%})")


def list_pairs(root: Path, montage_directory: Path | None) -> None:
    for name in PAIR_SETS:
        image_set = load_set(root, name)
        images = describe_images(image_set.compute_signatures())
        set_ids = search_uncached(images, image_set.labels)
        indices = np.flatnonzero(set_ids != np.arange(len(set_ids)))
        transformed = indices[images.exact_set_ids[indices] == indices]
        print(
            f"{name}: {len(set_ids)} images, {len(indices) - len(transformed)} identical or "
            f"resized pairs, {len(transformed)} transformed pairs, "
            f"largest set {np.bincount(set_ids).max()}"
        )
        if montage_directory and len(indices):
            ordered = np.concatenate([transformed, np.setdiff1d(indices, transformed)])
            pairs = np.stack([set_ids[ordered], ordered], axis=1)
            draw_pairs(image_set, pairs, montage_directory / f"{name}.png")


def draw_pairs(image_set: ImageSet, pairs: NDArray[np.int64], file: Path) -> None:
    montage = Image.new("RGB", (5 * 320, (len(pairs) + 4) // 5 * 160), "blue")
    for pair_index, pair in enumerate(pairs):
        for column, index in enumerate(pair):
            corner = pair_index % 5 * 320 + column * 152, pair_index // 5 * 160
            montage.paste(image_set.open_image(index).resize((150, 150)), corner)
    file.parent.mkdir(parents=True, exist_ok=True)
    montage.save(file)


def time_search(signatures: NDArray[np.uint8], labels: NDArray[np.int64]) -> float:
    """Return the CPU seconds of the fastest of three uncached searches."""
    images, durations = describe_images(signatures), []
    for _ in range(3):
        start = time.process_time()
        search_uncached(images, labels)
        durations.append(time.process_time() - start)
    return min(durations)


def time_thumbnails(image_set: ImageSet) -> float:
    """Return the CPU seconds per image that a signature takes beyond its 30×30 thumbnail."""
    images = [image_set.open_image(index) for index in range(0, len(image_set.sources), 10)]
    start = time.process_time()
    for image in images:
        compute_signature(image, image.size)
    middle = time.process_time()
    for image in images:
        image.resize((GRAY_SIZE, GRAY_SIZE), Image.Resampling.BILINEAR, reducing_gap=4)
    return (2 * middle - start - time.process_time()) / len(images)


def measure_time(root: Path) -> None:
    image_sets = {name: load_set(root, name) for name in PAIR_SETS}
    for name, image_set in image_sets.items():
        seconds = time_search(image_set.compute_signatures(), image_set.labels)
        print(
            f"{name}: {seconds / len(image_set.labels) * 1e3:.2f} ms per image to search, "
            f"{time_thumbnails(image_set) * 1e3:.2f} ms for its thumbnail"
        )
    # The four quadrants of each photo do not overlap, so they are not duplicates of each other.
    quadrants = compute_signatures(
        image.crop((left, top, left + 64, top + 64))
        for photos in (image_sets["flowers"], image_sets["cats_dogs"])
        for image in (photos.open_image(i).resize((128, 128)) for i in range(len(photos.labels)))
        for left in (0, 64)
        for top in (0, 64)
    )
    quadrants = np.random.default_rng(0).permutation(quadrants)
    for count in (290, 2_900, 29_000):
        seconds = time_search(quadrants[:count], np.arange(count) % 2)
        print(f"{count:,} images in two classes: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("parts", nargs="*", help="recall, pairs or time (default: all)")
    parser.add_argument("--sheets", type=Path, help="directory for images of the pairs found")
    parser.add_argument("--tuning", action="store_true", help="plant duplicates of even indices")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    measurements = {
        "recall": lambda: measure_recall(arguments.root, arguments.tuning),
        "pairs": lambda: list_pairs(arguments.root, arguments.sheets),
        "time": lambda: measure_time(arguments.root),
    }
    for part in arguments.parts or measurements:
        measurements[part]()


if __name__ == "__main__":
    main()
