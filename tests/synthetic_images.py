"""Distinct synthetic images with the smooth detail of photos."""

import numpy as np
from PIL import Image


def make_photo(seed, size=(64, 48)):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def save_image(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, **options)
    return file


def write_class_directories(root, counts, first_seed=0):
    """Write `counts[directory]` photos named 0.png, 1.png ... into each directory."""
    files = [
        root / directory / f"{n}.png" for directory, count in counts.items() for n in range(count)
    ]
    for seed, file in enumerate(files, first_seed):
        save_image(make_photo(seed), file)
    return root


def compute_mean_difference(a, b):
    """Return the mean absolute difference in gray levels."""
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()
