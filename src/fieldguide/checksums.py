"""SHA-256 checksums of files."""

import hashlib
from pathlib import Path

_TEXT_SUFFIXES = (".csv", ".json", ".md", ".tex")


def compute_checksum(path: Path) -> str:
    """Return the hexadecimal digest of `path`. Text ignores line endings, which git converts."""
    if path.suffix in _TEXT_SUFFIXES:
        return compute_text_checksum(path.read_bytes())
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_text_checksum(content: bytes) -> str:
    """Return the `compute_checksum` of a text file with `content`."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
