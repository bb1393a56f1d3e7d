"""Directory trees of empty files, which suffice because discovery decodes no image."""

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images


def create_files(root, paths):
    for path in paths.split() if isinstance(paths, str) else paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
        if path.endswith("run.json"):
            (root / path).write_text('{"arguments": [], "choices": {}}')
    return root


def read_manifest(path, min_classes=2, **config):
    manifest = find_images(DataConfig(path=str(path), **config), min_classes)
    assert all((manifest.root / sample.path).is_file() for sample in manifest.samples)
    return manifest


def get_labels(manifest):
    return {sample.path: sample.label for sample in manifest.samples}


def describe_samples(manifest):
    """`1:cat:train` for each image, which is the same in every layout."""
    return sorted(
        ":".join(filter(None, (s.path.rpartition("/")[2].split(".")[0], s.label, s.split, s.group)))
        for s in manifest.samples
    )


def get_skip_reasons(manifest):
    return {skipped.path: skipped.reason for skipped in manifest.skipped}
