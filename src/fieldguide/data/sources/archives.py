"""Extraction of zip and tar archives into the cache."""

import errno
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fieldguide.cache_store import CacheStore
from fieldguide.errors import UserError
from fieldguide.terminal import show_progress

MAX_BYTES = 500 * 2**30
MAX_MEMBERS = 2_000_000
MAX_COMPRESSION_RATIO = 200
"""Photos compress by about 1 and raw scans by 10. A higher ratio is a decompression bomb."""
MAX_UNCHECKED_BYTES = 2**30
"""Up to this size any ratio is accepted, as for a few blank bitmaps."""

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_CODEC_ERRORS = (gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)
_ADVICE = "If you trust it, extract it yourself and give the directory."


def is_archive(file: Path) -> bool:
    """Return whether the name of `file` has the suffix of a zip or tar archive."""
    return file.name.lower().endswith(_SUFFIXES)


def extract_archive(archive: Path) -> Path:
    """Return the cache directory with the files of `archive`, extracted again if it changed.

    Raises:
        UserError: If `archive` is damaged or encrypted, exceeds a limit or points outside itself.
    """
    status = archive.stat()
    store = CacheStore("archives", ascii((archive.resolve(), status.st_size, status.st_mtime_ns)))
    return store.ensure_directory(partial(_extract_members, archive))


def _extract_members(archive: Path, directory: Path) -> None:
    if not os.access(archive, os.R_OK):
        raise UserError(f"{archive} is not readable.", "Check its permissions.")
    extractor, links = _Extractor(archive, directory), {}
    extract = extractor.extract_zip if archive.suffix.lower() == ".zip" else extractor.extract_tar
    try:
        with show_progress(f"Extracting {archive.name}", None) as advance:
            for name, target in extract():
                if target is not None:
                    links[directory / name] = directory / extractor.normalize_path(target)
                    (directory / name).parent.mkdir(parents=True, exist_ok=True)
                advance(1)
        # Links are created last, so that no file is written through one. tarfile's filter
        # alone can be bypassed by chains of links in older patch releases of Python.
        for link, path in links.items():
            if link != path:
                link.symlink_to(os.path.relpath(path, link.parent))
    except (zipfile.BadZipFile, tarfile.TarError, *_CODEC_ERRORS) as error:
        raise UserError(f"{archive} is damaged or incomplete.", "Download it again.") from error
    except RuntimeError as error:  # zipfile's type for both
        raise UserError(f"{archive} is encrypted or its codec is unsupported.", _ADVICE) from error
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise UserError(f"{archive} has two members with one name.", _ADVICE) from error


class _Extractor:
    """The `extract_` methods write regular files, and yield each name with its link target."""

    def __init__(self, archive: Path, directory: Path) -> None:
        self._archive, self._directory = archive, directory
        ratio_limit = MAX_COMPRESSION_RATIO * archive.stat().st_size
        self._max_bytes = min(MAX_BYTES, max(MAX_UNCHECKED_BYTES, ratio_limit))
        self._free_bytes = shutil.disk_usage(directory).free

    def extract_zip(self) -> Iterator[tuple[str, str | None]]:
        try:
            # macOS and Linux write UTF-8 names without setting the flag for them.
            zip_file = zipfile.ZipFile(self._archive, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            zip_file = zipfile.ZipFile(self._archive)
        with zip_file:
            members = [m for m in zip_file.infolist() if not m.filename.endswith(("/", "\\"))]
            self._check_limits(len(members), sum(member.file_size for member in members))
            for member in members:
                name = member.filename = self.normalize_path(member.filename.lstrip("/"))
                if stat.S_ISLNK(member.external_attr >> 16):
                    target = os.fsdecode(zip_file.open(member).read(4096))
                    yield name, posixpath.join(posixpath.dirname(name), target)
                else:
                    zip_file.extract(member, self._directory)
                    yield name, None

    def extract_tar(self) -> Iterator[tuple[str, str | None]]:
        byte_count = 0
        with tarfile.open(self._archive) as tar_file:
            for member_count, member in enumerate(tar_file, 1):
                self._check_limits(member_count, byte_count := byte_count + member.size)
                name = member.name = self.normalize_path(member.name.lstrip("/"))
                if member.isfile():
                    tar_file.extract(member, self._directory, set_attrs=False, filter="data")
                    yield name, None
                elif member.issym() or member.islnk():
                    base = posixpath.dirname(name) if member.issym() else ""
                    yield name, posixpath.join(base, member.linkname)
            # tarfile accepts a truncated archive. Reading the padding also verifies the checksum.
            padding = tar_file.fileobj.read(2**20) if tar_file.fileobj else b""
            if not padding or any(padding):
                raise EOFError

    def normalize_path(self, path: str) -> str:
        """zipfile would silently move such a member inside, and keep Windows' backslashes."""
        name = posixpath.normpath(path.replace("\\", "/"))
        if name.split("/")[0] == ".." or Path(name).anchor:
            raise UserError(f"{self._archive} points outside itself, to {path!r}.", _ADVICE)
        return name

    def _check_limits(self, member_count: int, byte_count: int) -> None:
        limits = f"{self._max_bytes / 2**30:,.0f} GiB or {MAX_MEMBERS:,} files"
        if byte_count > self._max_bytes or member_count > MAX_MEMBERS:
            raise UserError(f"{self._archive} exceeds its limit of {limits} extracted.", _ADVICE)
        if byte_count > self._free_bytes:
            free = f"{self._free_bytes / 2**30:,.1f} GiB"
            raise OSError(errno.ENOSPC, f"{self._archive} needs more than the {free} that are free")
