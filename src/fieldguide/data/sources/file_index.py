"""Match the cells of a label file with image files."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fieldguide.data.sources.listing import IMAGE_SUFFIXES
from fieldguide.data.sources.names import normalize_unicode

_NUMBER = re.compile(r"0*(\d+?)(?:\.0)?")


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def _normalize_number(text: str) -> str:
    """Return `text` without the leading zeros that spreadsheets drop, or "" if it is no number."""
    return match[1] if (match := _NUMBER.fullmatch(text)) else ""


# From strict to loose: the normalizations of a file's name and of a cell to compare it with.
_FORMS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (_get_stem, str),
    (lambda name: _normalize_number(_get_stem(name)), _normalize_number),
)


class FileIndex:
    """Looks up images by partial or inexact paths.

    Args:
        images: Paths relative to the data directory.
        base: The prefix of the label file's directory.
        root: The data directory, if cells may name files outside it.
    """

    def __init__(self, images: Sequence[str], base: str, root: Path | None = None) -> None:
        self._images, self._base, self._root = images, base, root and root.resolve()
        self._exact = set(images)
        parents = {image.rpartition("/")[0] for image in images}
        self._max_depth = max((parent.count("/") + 2 for parent in parents), default=0)
        common = posixpath.commonpath(parents) if parents else ""
        self._common_depth = len(common.split("/")) if common else 0
        self._tables: dict[tuple[int, int], dict[str, list[str]]] = {}

    def find_images(self, cell: str) -> list[str]:
        """Return the best matches for `cell`: none, one, or several if it is ambiguous."""
        path = cell.replace("\\", "/")
        if self._base + path in self._exact:
            return [self._base + path]
        if not path:
            return []
        path = posixpath.normpath(path)
        if (relative := posixpath.normpath(posixpath.join(self._base, path))) in self._exact:
            return [relative]
        if outside := self._find_outside(relative):
            return [outside]
        *parents, name = normalize_unicode(path).lower().split("/")
        for depth in range(min(len(parents) + 1, self._max_depth), 0, -1):
            kept = parents[len(parents) + 1 - depth :]
            for form, (_, normalize_cell) in enumerate(_FORMS):
                key = normalize_cell(name)
                matches = (
                    self._get_table(depth, form).get("/".join([*kept, key]), []) if key else []
                )
                if kept != parents:
                    # Directories of another machine may be dropped, but `cats/1.jpg` must not
                    # match `dogs/1.jpg`.
                    matches = [f for f in matches if f.count("/") < depth + self._common_depth]
                if matches:
                    return [f for f in matches if f.endswith(path)] or matches
                if name.endswith(IMAGE_SUFFIXES) and form:
                    break
        return []

    def _find_outside(self, path: str) -> str | None:
        if self._root is None or not (path.startswith(("../", "/")) or path[1:2] == ":"):
            return None
        if not posixpath.isfile(file := self._root / path):
            return None
        return os.path.relpath(file, self._root).replace(os.sep, "/")

    def _get_table(self, depth: int, form: int) -> dict[str, list[str]]:
        """Return the images by the last `depth` parts of their path."""
        if (depth, form) not in self._tables:
            table = self._tables[depth, form] = {}
            for image in self._images:
                *parents, name = normalize_unicode(image).lower().split("/")[-depth:]
                table.setdefault("/".join([*parents, _FORMS[form][0](name)]), []).append(image)
        return self._tables[depth, form]
