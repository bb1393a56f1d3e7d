"""The data sets that can be selected by name, and their download."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fieldguide.cache_store import CacheStore
from fieldguide.checksums import compute_checksum
from fieldguide.data.sources.archives import extract_archive
from fieldguide.data.sources.listing import list_tree
from fieldguide.errors import UserError, suggest_name
from fieldguide.files import get_cache_root, get_data_root
from fieldguide.terminal import stderr_console

_KAGGLE = "https://www.kaggle.com/api/v1/datasets/download"


class Source(NamedTuple):
    """A zip archive, which is verified by `sha256` or else by `image_count`."""

    url: str
    directory: str
    """The path of the data set inside the archive."""
    image_count: int
    sha256: str | None = None
    mirror_urls: tuple[str, ...] = ()
    """Tried in order when `url` fails."""


SOURCES = {
    "leaves": Source(
        "https://archive.ics.uci.edu/static/public/241/"
        "one+hundred+plant+species+leaves+data+set.zip",
        "100 leaves plant species",
        1600,
        "2313a70de450a8a6b81696174f52be1c037090af53b37c6a6313f11245e5fd4c",
    ),
    "cats_dogs": Source(
        "https://storage.googleapis.com/mledu-datasets/cats_and_dogs_filtered.zip",
        "cats_and_dogs_filtered",
        3000,
        mirror_urls=("https://download.mlcc.google.com/mledu-datasets/cats_and_dogs_filtered.zip",),
    ),
    "flowers": Source(f"{_KAGGLE}/alxmamaev/flowers-recognition", "flowers", 4317),
    "flower_color": Source(
        f"{_KAGGLE}/olgabelitskaya/flower-color-images", "flower_images/flower_images", 210
    ),
}


def fetch_named_dataset(name: str) -> Path:
    """Return the directory of the data set `name`, which is downloaded if necessary."""
    if name == "digits":
        return CacheStore("data", name="digits").ensure_directory(_write_digits)
    if name not in SOURCES:
        known = ["digits", *SOURCES]
        problem = f"No data set is named '{name}'.{suggest_name(name, known)}"
        raise UserError(problem, f"Choose from {', '.join(known)}, or give a path.")
    source, local = SOURCES[name], get_data_root().absolute() / name
    for directory in (local / source.directory, local):
        if directory.is_dir() and any(directory.iterdir()):
            return directory
    # Version 0.3.3 downloaded to this path. The file may be the user's, so it is only read.
    legacy_archive = get_cache_root() / "downloads" / f"{name}.zip"
    with suppress(OSError, UserError):
        if source.sha256 is None or source.sha256 == compute_checksum(legacy_archive):
            return _extract_source(source, legacy_archive)
    return _download_source(name, source, local)


def _download_source(name: str, source: Source, local: Path) -> Path:
    import pooch  # Only a download needs it, and it imports slowly.

    store, file_name = CacheStore("downloads", source.url), f"{name}.zip"
    downloader = pooch.HTTPDownloader(stderr_console.is_terminal, chunk_size=2**18, timeout=30)
    urls = (source.url, *source.mirror_urls)
    with store.lock():
        for url in urls:
            files = pooch.Pooch(store.path, "", {file_name: source.sha256}, {file_name: url})
            try:
                return _extract_source(source, Path(files.fetch(file_name, downloader=downloader)))
            except OSError as error:  # Those of requests too, whose messages are very long.
                status = getattr(getattr(error, "response", None), "status_code", None)
                cause = f"HTTP status {status}" if status else error.strerror or "no connection"
            except ValueError:  # pooch's type for a checksum mismatch
                cause = "its checksum is not the expected one"
            except UserError as error:
                cause = error.args[0].rstrip(".")
            (store.path / file_name).unlink(missing_ok=True)
    raise UserError(
        f"'{name}' is not in {local.parent}, and its download failed ({cause}).\n"
        f"Get {' or '.join(urls)} and put the contents of its directory '{source.directory}' "
        f"into {local}, or set FIELDGUIDE_DATA to the directory that contains it."
    )


def _extract_source(source: Source, archive: Path) -> Path:
    directory = extract_archive(archive) / source.directory
    if not source.sha256 and (count := len(list_tree(directory).all_images)) != source.image_count:
        raise UserError(f"it has {count:,} images instead of {source.image_count:,}")
    return directory


def _write_digits(directory: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype("uint8")
    for index, (image, label) in enumerate(zip(pixels, digits.target, strict=True)):
        (directory / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index:04}.png")
