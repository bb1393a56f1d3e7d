import errno
import io
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from data_trees import get_labels, read_manifest

from fieldguide.data.sources import archives
from fieldguide.data.sources.discovery import iter_image_files
from fieldguide.errors import UserError

FILES = {"pets/cat/1.jpg": b"one" * 400, "pets/dög/2.jpg": b"two" * 400}
LABELS = {"pets/cat/1.jpg": "cat", "pets/dög/2.jpg": "dög"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "archives"


def write_archive(file, members=FILES):
    """A bytes value is the content of a file, and a str value the target of a symbolic link."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                info = zipfile.ZipInfo(name)
                info.external_attr = (0o120777 if isinstance(content, str) else 0o644) << 16
                archive.writestr(info, content)
        return file
    with tarfile.open(file, f"w:{file.suffix[1:]}") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
                archive.addfile(info)
            else:
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file


def list_directories(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
def test_archive_equals_its_directory(tmp_path, cache, name):
    extra = {"__MACOSX/pets/cat/._1.jpg": b"", "pets/cat/3.jpg": "1.jpg"}
    manifest = read_manifest(write_archive(tmp_path / name, FILES | extra))
    assert get_labels(manifest) == LABELS | {"pets/cat/3.jpg": "cat"}
    assert manifest.root.parent == cache
    assert {path: (manifest.root / path).read_bytes() for path in FILES} == FILES
    assert {path.name for path in tmp_path.iterdir()} == {name, "cache"}


def test_zip_names_from_macos_and_windows_are_decoded(tmp_path):
    file = write_archive(tmp_path / "a.zip", {"pets\\cat\\1.jpg": b"", "pets/dXXg/2.jpg": b""})
    file.write_bytes(file.read_bytes().replace(b"XX", "ö".encode()))
    assert get_labels(read_manifest(file)) == LABELS
    file = write_archive(tmp_path / "b.zip", {"pets/cat/1.jpg": b"", "pets/dXg/2.jpg": b""})
    file.write_bytes(file.read_bytes().replace(b"dXg", "dög".encode("cp437")))
    assert get_labels(read_manifest(file)) == LABELS


def test_label_file_in_archive_is_read(tmp_path):
    members = {"x/1.jpg": b"", "x/2.jpg": b"", "x/a.csv": b"file,label\n1,a\n2,b"}
    assert get_labels(read_manifest(write_archive(tmp_path / "a.zip", members))) == {
        "x/1.jpg": "a",
        "x/2.jpg": "b",
    }


def test_display_names_include_the_archive_path(tmp_path):
    actual = {
        name: f.read_bytes() for name, f in iter_image_files([write_archive(tmp_path / "a.zip")])
    }
    assert actual == {f"{tmp_path}/a.zip/{name}": content for name, content in FILES.items()}


def test_archive_is_extracted_again_only_when_changed_or_damaged(tmp_path):
    file = write_archive(tmp_path / "a.zip")
    with ThreadPoolExecutor(4) as pool:
        (root,) = {manifest.root for manifest in pool.map(read_manifest, [file] * 4)}
    (root / ".mark").touch()
    assert (read_manifest(file).root / ".mark").exists()
    (root / "pets/cat/1.jpg").unlink()
    assert get_labels(read_manifest(file)) == LABELS
    assert len(read_manifest(write_archive(file, FILES | {"pets/cat/3.jpg": b""})).samples) == 3


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize("kind", ["dots", "link", "absolute link"])
def test_member_outside_the_archive_is_rejected(tmp_path, cache, name, kind):
    members = {
        "dots": {"../../../out.jpg": b""},
        "link": {"up": "../../..", "up/out.jpg": b""},
        "absolute link": {"up": str(tmp_path), "up/out.jpg": b""},
    }
    with pytest.raises(UserError, match="points outside"):
        read_manifest(write_archive(tmp_path / name, members[kind]))
    assert not list(tmp_path.rglob("out.jpg"))
    assert not list_directories(cache)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_no_member_is_written_through_a_symlink(tmp_path, cache, name):
    members = {"a/up": "..", "a/up/link": "../../x", "a/up/1.jpg": b""}
    with pytest.raises(UserError, match="two members with one name"):
        read_manifest(write_archive(tmp_path / name, members))
    assert not list_directories(cache)


def test_tar_hard_link_and_permissions_are_readable(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        file, link = tarfile.TarInfo("cat/1.jpg"), tarfile.TarInfo("dog/2.jpg")
        file.size, file.mode = 3, 0o4000
        link.type, link.linkname = tarfile.LNKTYPE, "cat/1.jpg"
        archive.addfile(file, io.BytesIO(b"one"))
        archive.addfile(link)
    extracted = read_manifest(tmp_path / "a.tar").root / "dog/2.jpg"
    assert extracted.read_bytes() == b"one"
    assert extracted.stat().st_mode & 0o7400 == 0o400


def test_encrypted_zip_is_rejected(tmp_path):
    file = write_archive(tmp_path / "a.zip")
    content = bytearray(file.read_bytes())
    content[content.index(b"PK\x01\x02") + 8] |= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match="is encrypted"):
        read_manifest(file)


def test_archive_larger_than_the_free_space_is_rejected(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"are free.*FIELDGUIDE_CACHE"):
        read_manifest(write_archive(tmp_path / "a.zip"))


@pytest.mark.parametrize(
    ("name", "length"),
    [("a.zip", -30), ("a.tar.gz", -4), ("a.tar.bz2", -30), ("a.tar", 2048), ("a.tar", 1000)],
)
def test_truncated_archive_is_rejected(tmp_path, name, length):
    file = write_archive(tmp_path / name)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(UserError, match="damaged or incomplete"):
        read_manifest(file)


def test_full_disk_leaves_no_partial_directory(tmp_path, cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = write_archive(tmp_path / "a.zip")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", fail)
        with pytest.raises(UserError, match=r"No space left.*FIELDGUIDE_CACHE"):
            read_manifest(file)
    assert not list_directories(cache)
    assert get_labels(read_manifest(file)) == LABELS


def run_discovery(setup, *files):
    code = f"""
import os, resource, shutil, sys
from fieldguide.data.sources.discovery import DataConfig, UserError, find_images
{setup}
for path in sys.argv[1:]:
    try:
        find_images(DataConfig(path=path))
    except UserError as error:
        print(error)
"""
    command = [sys.executable, "-c", code, *files]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_extraction_recovers_from_a_killed_process(tmp_path, cache):
    file = write_archive(tmp_path / "a.zip")
    assert run_discovery("shutil.copyfileobj = lambda *_: os._exit(9)", file).returncode == 9
    manifest = read_manifest(file)
    assert get_labels(manifest) == LABELS
    assert list_directories(cache) == [manifest.root]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_inputs_are_rejected_within_memory_and_cpu_limits(tmp_path):
    archive = bytearray(write_archive(tmp_path / "a.zip").read_bytes())
    struct.pack_into("<I", archive, archive.index(b"PK\x01\x02") + 24, 2**31)
    for name in ("a.zip", "a.xlsx"):
        (tmp_path / name).write_bytes(archive)
    header = tarfile.TarInfo("a/1.jpg")
    header.size = 2**40
    (tmp_path / "a.tar").write_bytes(header.tobuf())
    with (tmp_path / "long.csv").open("wb") as stream:
        stream.truncate(2**30)
    (tmp_path / "rows.csv").write_bytes(b"a\n" * 3_000_000)
    limits = """
import openpyxl
max_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
"""
    result = run_discovery(limits, *sorted(tmp_path.iterdir()))
    assert ["limit of" in line for line in result.stdout.splitlines()] == [True] * 5, result


def test_member_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    with pytest.raises(UserError, match="or 1 files"):
        read_manifest(write_archive(tmp_path / "a.zip"))
