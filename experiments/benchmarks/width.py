"""Time each command, and take its peak memory, on few, many and large images and on many classes.

The images are distinct: each is a rng crop of a flower or a pet under a patch of another photo.
Memory is the process's own, sampled ten times a second, so the mapped cache does not count.
"""

import argparse
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from contest import FIELDGUIDE
from PIL import Image

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images

SMALL, LARGE = (160, 120), (4000, 3000)
DATASETS = {
    "200": (200, 5, SMALL),
    "5000": (5_000, 5, SMALL),
    "50000": (50_000, 5, SMALL),
    "12mp": (200, 5, LARGE),
    "classes": (10_000, 1_000, SMALL),
}
"""Images, classes and size."""
QUICK = "model.backbone=mobilenetv2_100.ra_in1k", "data.size=64"


def write_image(directory, photos, classes, size, index):
    rng, label = np.rng.default_rng(index), index % classes

    def crop_randomly(photo, size):
        with Image.open(photo) as image:
            box = np.tile(image.size, 2) * rng.uniform([0, 0, 0.6, 0.6], [0.4, 0.4, 1, 1])
            return image.convert("RGB").resize(size, Image.Resampling.BILINEAR, tuple(box))

    image = crop_randomly(photos[rng.integers(len(photos))], size)
    patch = crop_randomly(photos[label], (size[0] // 2, size[1] // 2))
    image.paste(patch, tuple(rng.integers(patch.size)))
    (directory / f"class{label}").mkdir(parents=True, exist_ok=True)
    image.save(directory / f"class{label}" / f"photo{index}.jpg", quality=85)


def measure_command(arguments, cache):
    start_time, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [*FIELDGUIDE, *map(str, arguments)],
        env=os.environ | {"FIELDGUIDE_CACHE": str(cache)},
        stdout=subprocess.DEVNULL,
    )
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"Failed: {arguments}")
    return f"{time.perf_counter() - start_time:.1f} s, {peak / 1e9:.1f} GB"


def get_commands(temporary_directory):
    data, run = temporary_directory / "data", temporary_directory / "run"
    return {
        "inspect": ("inspect", data, *QUICK, f"out={temporary_directory / 'page.html'}"),
        "train": ("train", data, *QUICK, f"out={run}"),
        "predict": ("predict", run, data, "--out", temporary_directory / "predictions.csv"),
        "evaluate": ("evaluate", run, data),
        "report": ("report", run),
        "table": ("table", run),
        "explain": ("explain", run, data / "class0" / "photo0.jpg"),
        "export": ("export", run),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=DATASETS, help=", ".join(DATASETS))
    manifests = [find_images(DataConfig(name=name)) for name in ("flowers", "cats_dogs")]
    photos = [each.root / sample.path for each in manifests for sample in each.samples]
    names = list(get_commands(Path()))
    print(f"| Set | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for name in parser.parse_args().sets:
        count, classes, size = DATASETS[name]
        with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
            temporary_directory = Path(directory)
            write = partial(write_image, temporary_directory / "data", photos, classes, size)
            list(pool.map(write, range(count)))
            # Each command starts with empty caches.
            cells = [
                measure_command(each, temporary_directory / key)
                for key, each in get_commands(temporary_directory).items()
            ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
