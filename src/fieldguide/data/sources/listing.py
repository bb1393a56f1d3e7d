"""The listing of a data directory: images, label files and ignored files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from PIL import Image

from fieldguide.data.images.pillow_settings import configure_pillow
from fieldguide.data.sources.manifest import SkippedFile
from fieldguide.data.sources.names import get_natural_sort_key, normalize_name
from fieldguide.files import get_cache_root
from fieldguide.run_marker import is_run_directory

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".avif", ".heic", ".heif", ".hif", ".pgm", ".ppm", ".pbm", ".pnm"),
    *(".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
)
LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
_IGNORED_SUFFIXES = (
    *(".txt", ".md", ".rtf", ".doc", ".docx", ".html", ".json", ".xml", ".xmp", ".yaml", ".yml"),
    *(".py", ".ipynb", ".log", ".ini", ".db", ".aae", ".bak", ".tmp", "~", "readme", "license"),
)
_IGNORED_PREFIXES = (".", "~$")
_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
    *("lost+found", "node_modules", "site-packages", "icon\r"),
}


@dataclass
class DirectoryNode:
    """A directory and its contents. All paths are relative to the root of the listing."""

    name: str
    prefix: str
    """Its path with a trailing slash. Empty for the root."""
    images: list[str] = field(default_factory=list)
    label_files: list[str] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """The paths among `skipped` that could not be opened."""
    children: list["DirectoryNode"] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        """The `normalize_name` of `name`."""
        return normalize_name(self.name)

    def walk(self) -> Iterator["DirectoryNode"]:
        """Yield this node and its descendants, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def all_images(self) -> list[str]:
        """The images of this node and its descendants."""
        return [image for directory in self.walk() for image in directory.images]

    @cached_property
    def branches(self) -> list["DirectoryNode"]:
        """The children that contain an image at any depth."""
        return [child for child in self.children if child.images or child.branches]


def list_tree(root: Path) -> DirectoryNode:
    """Return the complete listing of `root`, without runs and the cache."""
    tree, *_ = walk_directories(root)
    return tree


def walk_directories(root: Path) -> Iterator[DirectoryNode]:
    """Yield each directory at or below `root`, parents first, before its children are read."""
    cache = get_cache_root().resolve()
    # Each node, with the resolved paths of its ancestors and of itself.
    pending = [(DirectoryNode(root.name, ""), [root.resolve()])]
    while pending:
        directory, ancestors = pending.pop()
        children = []
        for entry in _scan_directory(directory, ancestors[-1]):
            location = ancestors[-1] / entry.name
            resolved = location.resolve() if entry.is_symlink() else location
            if resolved != location and _is_symlink_cycle(location, resolved, ancestors):
                reason = "a symbolic link to a directory that is already listed"
                directory.skipped.append(SkippedFile(directory.prefix + entry.name, reason))
            elif resolved != cache and not _is_own_output(resolved):
                child = DirectoryNode(entry.name, f"{directory.prefix}{entry.name}/")
                directory.children.append(child)
                children.append((child, [*ancestors, resolved]))
        pending.extend(reversed(children))
        yield directory


def _scan_directory(directory: DirectoryNode, location: Path) -> list[os.DirEntry[str]]:
    """Add the files at `location` to `directory`, and return the subdirectories."""
    try:
        with os.scandir(location) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        directory.skipped.append(SkippedFile(directory.prefix, f"cannot open: {error.strerror}"))
        directory.unreadable.append(directory.prefix)
        return []
    subdirectories = []
    for entry in entries:
        name, path = entry.name.lower(), directory.prefix + entry.name
        if name.startswith(_IGNORED_PREFIXES) or name in _IGNORED_NAMES:
            continue
        try:
            is_file, is_directory = entry.is_file(), entry.is_dir()
        except OSError:  # a symbolic link to itself
            is_file = is_directory = False
        if is_directory:
            subdirectories.append(entry)
        elif not is_file and entry.is_symlink():
            directory.skipped.append(SkippedFile(path, "cannot open: a broken link"))
            directory.unreadable.append(path)
        elif not is_file:
            directory.skipped.append(SkippedFile(path, "not a regular file"))
        elif name.endswith(LABEL_FILE_SUFFIXES):
            directory.label_files.append(path)
        elif name.endswith(_IGNORED_SUFFIXES):
            continue
        elif name.endswith(IMAGE_SUFFIXES) or _has_image_header(entry.path):
            directory.images.append(path)
        else:
            directory.skipped.append(SkippedFile(path, "not an image of a known format"))
    return sorted(subdirectories, key=lambda entry: get_natural_sort_key(entry.name))


def _has_image_header(file: str) -> bool:
    try:
        # Not TIFF: a camera's raw file would open as its embedded thumbnail.
        with configure_pillow():
            Image.open(file, formats=("JPEG", "PNG", "WEBP", "GIF", "BMP", "JPEG2000")).close()
    except (Image.DecompressionBombError, ValueError):
        return True  # The decoder reports the problem.
    except OSError:
        return False
    return True


def _is_symlink_cycle(link: Path, target: Path, ancestors: list[Path]) -> bool:
    if any(location.is_relative_to(target) for location in ancestors):
        return True
    # Two classes that link to each other form a cycle too, and would have the same images.
    root = ancestors[0]
    inside = link.is_relative_to(root) and target.is_relative_to(root)
    return inside and len(target.parts) < len(link.parts)


def _is_own_output(location: Path) -> bool:
    try:
        if is_run_directory(location):
            return True
        metadata_files = location.rglob("*/run.json") if location.name == "runs" else ()
        if not any(is_run_directory(file.parent) for file in metadata_files):
            return False
        # A class may be named `runs` too, and then it has images of its own.
        return not any(file.name.lower().endswith(IMAGE_SUFFIXES) for file in location.iterdir())
    except OSError:
        return False
