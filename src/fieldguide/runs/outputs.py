"""The one rule for replacing an existing file.

A file that the user named is replaced unless it is an input, a label file, an image or part of a
run. A file that the user did not name is replaced only if fieldguide wrote it and it is unchanged.
"""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from fieldguide.checksums import compute_checksum
from fieldguide.csv_files import unescape_csv_formula
from fieldguide.data.sources.listing import IMAGE_SUFFIXES, LABEL_FILE_SUFFIXES
from fieldguide.errors import UserError
from fieldguide.files import write_atomically
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import get_prediction_columns
from fieldguide.terminal import format_shell_path, stderr_console

StrPath = str | os.PathLike[str]

_MANIFEST_NAME = ".fieldguide-outputs.json"
_LABEL_FILE_SUFFIXES = (*LABEL_FILE_SUFFIXES, ".txt", ".json", ".jsonl")
# The first line of a table as CSV, Markdown or LaTeX.
_TABLE_HEADER = re.compile(rb"(?=.*_std,).*test_images|\| |% Needs ")


def check_named_file(out: StrPath, *inputs: StrPath, suffix: str | None = None) -> Path:
    """Return the path of `out`, or raise UserError if writing it would destroy data.

    Args:
        out: The file that the user named.
        inputs: The files that the command reads.
        suffix: The suffix that `out` must have, if any.
    """
    path = Path(out).expanduser()
    if path.is_dir() or suffix not in (None, path.suffix.lower()):
        raise UserError(f"--out must name a {suffix or 'regular'} file, not {out}.")
    if kind := _find_protected_kind(path, inputs):
        raise UserError(f"{out} is {kind}, which fieldguide never replaces. Choose another name.")
    return path


def check_named_directory(out: StrPath, run: RunDirectory, *data: StrPath) -> Path:
    """Return the path of `out`, or raise UserError if it is inside `data` or the run's data.

    Results in a data directory would later be read as images or labels.
    """
    path = Path(out).expanduser()
    if path.is_file():
        raise UserError(f"--out must name a directory, and {out} is a file.")
    if path.resolve().is_relative_to(run.path.resolve()):
        return path
    for directory in filter(None, (*data, run.read_config().get("data", {}).get("path"))):
        if path.resolve().is_relative_to(Path(directory).expanduser().resolve()):
            raise UserError(f"{out} is inside the data directory {directory}. Set --out elsewhere.")
    return path


class OutputDirectory:
    """A directory in which fieldguide chooses the file names. A manifest records its files.

    Args:
        path: The directory, which need not exist.
        legacy_names: Files that release 0.3.3 is known to have written here. It kept no manifest.
    """

    def __init__(self, path: Path, legacy_names: Iterable[str] = ()) -> None:
        self.path = path
        self._checksums: dict[str, str] = {}
        if (manifest := path / _MANIFEST_NAME).exists():
            with suppress(ValueError, TypeError):  # If it is damaged, no file is replaced.
                self._checksums = dict(json.loads(manifest.read_bytes()))
        else:
            files = (path / name for name in legacy_names)
            self._checksums = {f.name: compute_checksum(f) for f in files if f.is_file()}

    def can_write(self, name: str) -> bool:
        """Return whether the file `name` is absent, or exactly as fieldguide wrote it."""
        file = self.path / name
        if not os.path.lexists(file):
            return True
        return file.is_file() and self._checksums.get(name) == compute_checksum(file)

    @contextmanager
    def reserve(self, name: str) -> Iterator[Path]:
        """Yield the path to write: `name`, or `STEM_2.SUFFIX` if that is the user's file."""
        stem, suffix = os.path.splitext(name)  # noqa: PTH122
        names = (name if number == 1 else f"{stem}_{number}{suffix}" for number in count(1))
        file = self.path / next(filter(self.can_write, names))
        yield file
        if file.name != name:
            stderr_console.print(
                f"Kept your {format_shell_path(self.path / name)}, and wrote {file.name} beside it."
            )
        self._checksums[file.name] = compute_checksum(file)
        with write_atomically(self.path / _MANIFEST_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(self._checksums, indent=2))


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Set --out elsewhere.") from error


def _find_protected_kind(path: Path, inputs: Iterable[StrPath]) -> str | None:
    if any(RunDirectory(file.parent).owns(file.name) for file in (path, path.resolve())):
        return "one of a run's own files"
    if not path.is_file():
        return None
    if any(
        file.exists() and path.samefile(file) for file in (Path(i).expanduser() for i in inputs)
    ):
        return "an input of this command"
    with path.open("rb") as stream:
        start = stream.read(2**16)
    suffix = path.suffix.lower()
    if (
        suffix in _LABEL_FILE_SUFFIXES
        and _could_list_images(start)
        and not _is_prediction_file(path)
    ):
        return "a table that you wrote or edited and that may contain labels"
    # This also covers archives, weights and images with another suffix.
    if suffix in IMAGE_SUFFIXES or (b"\0" in start and suffix != ".onnx"):
        return "an image or another binary file"
    return None


def _could_list_images(content: bytes) -> bool:
    """A label file has several lines or cells, and its cells may be bare numbers."""
    has_rows_or_cells = re.search(rb"[,;\t|\r\n]", content.strip())
    return bool(has_rows_or_cells) and not _TABLE_HEADER.match(content)


def _is_prediction_file(path: Path) -> bool:
    """Return whether `path` is as `predict` wrote it: no added column, no corrected class."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as stream:
        rows = csv.reader(stream)
        try:
            header = next(rows)
            classes = tuple(name.removeprefix("p_") for name in header[3:-1])
            indices = {name: index for index, name in enumerate(classes)}
            return header == get_prediction_columns(classes) and all(
                float(probabilities[indices[unescape_csv_formula(predicted)]])
                == max(map(float, probabilities))
                for _, predicted, _, *probabilities, error in rows
                if predicted or not error
            )
        except (csv.Error, ValueError, LookupError):
            return False
