import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from synthetic_images import make_photo, save_image

from fieldguide.cache_usage import clear_cache, measure_cache_usage
from fieldguide.data.images import decode
from fieldguide.data.images.pixel_cache import load_images
from fieldguide.data.images.spec import ImageSpec
from fieldguide.errors import UserError

SPEC = ImageSpec(size=16)
PATHS = [f"{n}.bmp" for n in range(6)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    for seed, path in enumerate(PATHS):
        save_image(make_photo(seed), tmp_path / "data" / path)
    return tmp_path / "data"


@pytest.fixture
def load(root, monkeypatch):
    """Load through the cache, check the pixels, and return the names of the files opened."""
    opened, open_image = [], decode.open_image
    monkeypatch.setattr(
        decode, "open_image", lambda file: opened.append(file.name) or open_image(file)
    )

    def load(paths=PATHS):
        opened.clear()
        images = load_images(root, paths, SPEC, choose_ranges=True)
        names = sorted(opened)
        assert isinstance(images.pixels, np.memmap)
        assert (images.pixels == [decode.load_pixels(root / p, images.spec) for p in paths]).all()
        return names

    return load


def test_each_image_is_decoded_once(load, root):
    assert load() == PATHS
    assert load() == []
    assert sorted(file.name for file in root.iterdir()) == PATHS


def test_file_replaced_with_the_same_size_and_mtime_is_decoded_again(load, root):
    load()
    before = (root / "2.bmp").stat()
    save_image(make_photo(99), root / "2.bmp")
    os.utime(root / "2.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load() == ["2.bmp"]


def test_longer_list_reuses_and_supersedes_the_old_entry(load, root, cache):
    save_image(np.asarray(make_photo(7))[..., 0] * np.uint16(16), root / "16_bit.png")
    load([*PATHS[1:], "16_bit.png"])
    assert load([*PATHS, "16_bit.png"]) == ["0.bmp"]
    assert len(list(cache.rglob("*.pixels"))) == len(list(cache.rglob("*.npz"))) == 1


def test_two_lists_in_one_directory_keep_their_entries(load):
    load(PATHS[:3])
    load(PATHS[3:])
    assert load(PATHS[:3]) == []


def invert_middle_byte(file):
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pattern", ["*.pixels", "*.npz"])
@pytest.mark.parametrize(
    "damage", [invert_middle_byte, os.unlink, lambda file: os.truncate(file, 1000)]
)
def test_damage_is_repaired(load, cache, pattern, damage):
    load()
    damage(next(cache.rglob(pattern)))
    assert load() != []
    assert load() == []


def test_parallel_jobs_decode_each_image_once(root, monkeypatch):
    opened, open_image = [], decode.open_image
    monkeypatch.setattr(decode, "open_image", lambda file: opened.append(file) or open_image(file))
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(load_images, root, PATHS, SPEC, choose_ranges=True) for _ in range(4)]
    assert len({job.result().pixels.tobytes() for job in jobs}) == 1
    assert len(opened) == len(PATHS)


def run_loader(root, preamble):
    script = f"""
import os, pathlib
from fieldguide.data.images.pixel_cache import ImageSpec, load_images
{preamble}
load_images(pathlib.Path({str(root)!r}), {PATHS}, ImageSpec(size=16), choose_ranges=True)
"""
    return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)


def test_temporary_file_of_a_killed_job_is_removed(load, root, cache):
    assert run_loader(root, "os.fsync = lambda _: os._exit(9)").returncode == 9
    assert list(cache.rglob("*.partial"))
    assert load() == PATHS
    assert not list(cache.rglob("*.partial"))


def test_failed_write_raises_user_error(load, root, cache):
    pytest.importorskip("resource")
    result = run_loader(root, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2000, 2000))")
    assert "UserError: Cannot write the cache" in result.stderr
    assert measure_cache_usage()["images"] < 100
    assert load() == PATHS


def test_full_disk_is_rejected_before_decoding(load, root, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"are free.*FIELDGUIDE_CACHE"):
        load()


def test_clearing_preserves_downloads_and_user_files(load, cache):
    load()
    kept = [save_image(make_photo(0), cache / name) for name in ("data/leaves/a.png", "mine.png")]
    kept.insert(1, save_image(make_photo(0), cache / "features/a.png"))
    usage = measure_cache_usage()
    assert usage["images"] > len(PATHS) * 16 * 16 * 3
    assert (usage["features"], usage["archives"]) == (0, 0)
    assert clear_cache() == usage
    assert sorted(file for file in cache.rglob("*") if file.is_file()) == kept
    assert load() == PATHS


def test_clearing_a_linked_directory_keeps_the_link(load, cache, tmp_path):
    (tmp_path / "big disk").mkdir()
    cache.mkdir()
    (cache / "images").symlink_to(tmp_path / "big disk")
    load()
    clear_cache()
    assert (cache / "images").is_symlink()
    assert not list((tmp_path / "big disk").iterdir())
