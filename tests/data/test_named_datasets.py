import hashlib
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from data_trees import create_files, get_labels, read_manifest
from PIL import Image
from sklearn.datasets import load_digits

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images
from fieldguide.data.sources.named_datasets import SOURCES, Source
from fieldguide.errors import UserError


def find_named_images(name):
    return find_images(DataConfig(name=name))


@pytest.fixture(autouse=True)
def _remove_real_urls(monkeypatch):
    for name, source in SOURCES.items():
        monkeypatch.setitem(SOURCES, name, source._replace(url="unused:", mirror_urls=()))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve a data set named `pets`, into an empty cache."""
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FIELDGUIDE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    create_files(tmp_path / "archive", "top/cat/1.jpg top/dog/2.jpg other/3.jpg")
    shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "archive")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{http.server_port}/pets.zip"
        monkeypatch.setitem(SOURCES, "pets", Source(url, "top", 2))
        yield http
        http.shutdown()


def test_downloaded_once_and_not_into_the_data_directory(server, tmp_path):
    digest = hashlib.sha256((tmp_path / "pets.zip").read_bytes()).hexdigest()
    SOURCES["pets"] = SOURCES["pets"]._replace(sha256=digest)
    first = find_named_images("pets")
    assert get_labels(first) == {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}
    (tmp_path / "pets.zip").unlink()
    assert find_named_images("pets") == first
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sha256": "0"}, "checksum"), ({"image_count": 3}, "2 images instead of 3")],
)
def test_invalid_download_is_removed(server, tmp_path, change, message):
    SOURCES["pets"] = SOURCES["pets"]._replace(**change)
    with pytest.raises(UserError, match=message):
        find_named_images("pets")
    assert not list((tmp_path / "cache").rglob("*.zip"))


def test_html_response_and_http_error_are_reported(server, tmp_path):
    (tmp_path / "pets.zip").write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=r"download failed.*damaged"):
        find_named_images("pets")
    (tmp_path / "pets.zip").unlink()
    with pytest.raises(UserError, match="HTTP status 404"):
        find_named_images("pets")


def test_connection_error_names_the_url_and_the_target_directory(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match="no connection") as error:
        find_named_images("pets")
    assert SOURCES["pets"].url in str(error.value)
    assert str(tmp_path / "data/pets") in str(error.value)
    shutil.copytree(tmp_path / "archive", tmp_path / "data/pets")
    assert find_named_images("pets").classes == ("cat", "dog")


@pytest.mark.parametrize("filename", ["absent.zip", "login.zip"])
def test_mirror_is_used_when_the_first_url_fails(server, tmp_path, filename):
    (tmp_path / "login.zip").write_text("<html>Sign in</html>")
    url = SOURCES["pets"].url
    SOURCES["pets"] = Source(url.replace("pets.zip", filename), "top", 2, mirror_urls=(url,))
    assert find_named_images("pets").classes == ("cat", "dog")
    (tmp_path / "pets.zip").unlink()
    assert find_named_images("pets").classes == ("cat", "dog")


@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize("has_checksum", [True, False])
def test_users_file_in_downloads_is_preserved(server, tmp_path, is_archive, has_checksum):
    if has_checksum:
        digest = hashlib.sha256((tmp_path / "pets.zip").read_bytes()).hexdigest()
        SOURCES["pets"] = SOURCES["pets"]._replace(sha256=digest)
    path = tmp_path / "cache/downloads/pets.zip"
    path.parent.mkdir(parents=True)
    path.write_text("notes")
    if is_archive:
        shutil.make_archive(
            path.with_suffix(""), "zip", create_files(tmp_path / "own", "top/fox/1.jpg")
        )
    content = path.read_bytes()
    assert find_named_images("pets").classes == ("cat", "dog")
    assert path.read_bytes() == content


def test_archive_downloaded_by_version_0_3_3_is_reused(server, tmp_path):
    (tmp_path / "cache/downloads").mkdir(parents=True)
    (tmp_path / "pets.zip").rename(tmp_path / "cache/downloads/pets.zip")
    assert find_named_images("pets").classes == ("cat", "dog")


def test_path_overrides_name_and_unknown_name_is_rejected(tmp_path):
    assert read_manifest(create_files(tmp_path, "a/1.jpg b/2.jpg"), name="leaves").classes == (
        "a",
        "b",
    )
    with pytest.raises(UserError, match="Did you mean 'leaves'"):
        find_named_images("leafs")


def test_digits_match_scikit_learn():
    manifest, digits = find_named_images("digits"), load_digits()
    assert Counter(int(s.label) for s in manifest.samples) == Counter(digits.target)
    for sample in manifest.samples[::50]:
        number = int(sample.path[2:6])
        assert int(sample.label) == digits.target[number]
        with Image.open(manifest.root / sample.path) as image:
            assert np.abs(np.asarray(image) - digits.images[number] / 16 * 255).max() <= 0.5


@pytest.mark.parametrize(
    ("name", "classes", "splits"),
    [
        ("leaves", 100, {None: 1600}),
        ("cats_dogs", 2, {"train": 2000, "val": 1000}),
        ("flowers", 5, {None: 4317}),
        ("flower_color", 10, {None: 210}),
    ],
)
def test_real_datasets_have_the_expected_counts(shared_data, monkeypatch, name, classes, splits):
    monkeypatch.setenv("FIELDGUIDE_DATA", str(shared_data))
    manifest = find_named_images(name)
    assert (len(manifest.classes), manifest.skipped) == (classes, ())
    assert Counter(sample.split for sample in manifest.samples) == splits
    assert len(manifest.samples) == SOURCES[name].image_count
