"""Find the images and labels of a path or a named data set. No image is decoded here."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fieldguide.data.config import DataConfig
from fieldguide.data.findings import FindingCode
from fieldguide.data.sources.archives import extract_archive, is_archive
from fieldguide.data.sources.classes import resolve_class_names
from fieldguide.data.sources.label_source import read_directory, read_label_file
from fieldguide.data.sources.listing import LABEL_FILE_SUFFIXES, walk_directories
from fieldguide.data.sources.manifest import DatasetManifest, ManifestBuilder, Sample
from fieldguide.data.sources.named_datasets import fetch_named_dataset
from fieldguide.data.sources.names import format_names, get_natural_sort_key
from fieldguide.errors import UserError, suggest_name


def find_images(config: DataConfig, min_classes: int = 2) -> DatasetManifest:
    """Return the samples of the directory, label file, archive or named data set of `config`.

    Args:
        config: The `data` section.
        min_classes: Fewer classes are an error. With 1, as for evaluation, the data may also lack
            some of `config.classes`.
    """
    root, builder = _read_source(config, min_classes)
    counts = Counter(sample.label for sample in builder.samples)
    names = resolve_class_names(counts, config, builder, complete=min_classes > 1 and bool(counts))
    classes = tuple(dict.fromkeys(names.values()))
    if len(classes) < min_classes:
        content = f"only the class {format_names(classes)}" if classes else "no labeled images"
        causes = [f.message for f in builder.findings if f.code is FindingCode.EXCLUDED_IMAGES]
        raise UserError(
            f"{config.path or root} has {content}. Put the images of each class in a "
            "subdirectory, or give a label file." + "".join(f"\n{cause}" for cause in causes[:1])
        )
    # A single split divides nothing: it is only the name of a directory.
    has_splits = len({sample.split for sample in builder.samples}) > 1
    has_groups = config.group_by != "none" or config.columns.group is not None
    samples = tuple(
        Sample(path, names[label], split if has_splits else None, group if has_groups else None)
        for path, label, split, group in sorted(builder.samples)
    )
    skipped = tuple(sorted(builder.skipped, key=lambda file: file.path))
    findings = tuple(dict.fromkeys(builder.findings))
    return DatasetManifest(root, samples, classes, skipped, findings, names, builder.unused_columns)


def iter_image_files(paths: Iterable[str | os.PathLike[str]]) -> Iterator[tuple[str, Path]]:
    """Yield the display name and the file of each image in `paths`.

    `paths` are files, directories and archives. Any other path among them, and any broken link or
    unreadable directory below them, is yielded too, so that the decoder reports it.
    """
    for given in paths:
        root = _expand_user(given)
        if not os.path.isdir(root):  # noqa: PTH112 (Path.is_dir raises without permission)
            if not (is_archive(root) and root.is_file()):
                yield os.fspath(given), root
                continue
            root = extract_archive(root)
        for directory in walk_directories(root):
            images = sorted([*directory.images, *directory.unreadable], key=get_natural_sort_key)
            yield from ((str(Path(given, path)), root / path) for path in images)


def is_label_file(file: Path) -> bool:
    """Return whether `file`, if given as the data, is read as a label file."""
    return file.name.lower().endswith((*LABEL_FILE_SUFFIXES, ".txt"))


def _read_source(config: DataConfig, min_classes: int) -> tuple[Path, ManifestBuilder]:
    if config.path:
        path = _resolve_path(config.path)
    elif config.name:
        path = fetch_named_dataset(config.name)
    else:
        raise UserError("No data was given. Give a directory, label file, archive or data=digits.")
    if path.is_file() and is_archive(path):
        path = extract_archive(path)
    if path.is_dir():
        return path, read_directory(path, config, min_classes)
    if path.is_file() and is_label_file(path):
        return read_label_file(path, config)
    raise UserError(
        f"{config.path} is not a directory, a label file (csv, tsv, xlsx) or an archive (zip, "
        "tar). Give the parent of the class directories, or convert it to one of these formats."
    )


def _expand_user(given: str | os.PathLike[str]) -> Path:
    """Expand `~`, unless the working directory has an entry of that name."""
    path = Path(given)
    if path.parts and os.path.lexists(path.parts[0]) and (path.parts[0] != "~" or path.exists()):
        return path
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for `~x`)


def _resolve_path(given: str) -> Path:
    path = _expand_user(given).absolute()
    try:
        path.stat()
    except FileNotFoundError:
        siblings = (entry.name for entry in path.parent.glob("*"))
        raise UserError(f"{given} does not exist.{suggest_name(path.name, siblings)}") from None
    except OSError as error:
        raise UserError(f"{given} cannot be opened: {error.strerror}.") from None
    return path
