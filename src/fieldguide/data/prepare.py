"""From the `data` config to a `PreparedDataset`: find, decode, group and split the images."""

import hashlib
import json

import numpy as np

from fieldguide.data.audit import Audit
from fieldguide.data.auditing import audit_data, format_reasons, list_unreadable_files
from fieldguide.data.config import DataConfig
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.findings import Finding, FindingCode
from fieldguide.data.images.pixel_cache import DecodedImages, load_images
from fieldguide.data.images.spec import DECODER_VERSION, ImageSpec
from fieldguide.data.sources.discovery import find_images
from fieldguide.data.sources.manifest import DatasetManifest, SkippedFile
from fieldguide.data.splitting.duplicates import find_duplicates
from fieldguide.data.splitting.groups import (
    MAX_EXCLUDED_FRACTION,
    check_given_split,
    find_groups,
    merge_groups,
)
from fieldguide.data.splitting.splits import check_split_config, split_samples
from fieldguide.data.splitting.stored_split import StoredSplit
from fieldguide.errors import UserError

MAX_UNREADABLE_FRACTION = 0.05


def prepare_dataset(config: DataConfig, stored_split: StoredSplit | None = None) -> PreparedDataset:
    """Return the decoded and split data that `config` names.

    Args:
        config: The `data` section of the config.
        stored_split: The split of a format 1 run, which is kept if the data is unchanged.
    """
    check_split_config(config)
    manifest = find_images(config)
    spec = ImageSpec(
        **config.model_dump(include={"size", "channels", "resize", "background"}),
        decoder_version=1 if stored_split else DECODER_VERSION,
    )
    paths = tuple(sample.path for sample in manifest.samples)
    images = load_images(manifest.root, paths, spec, choose_ranges=True)
    if len(images.unreadable) > max(1, MAX_UNREADABLE_FRACTION * len(paths)):
        raise UserError(
            f"{len(images.unreadable):,} of {len(paths):,} images are unreadable: "
            f"{format_reasons(list_unreadable_files(manifest, images))}. Repair or remove them."
        )

    class_indices = {name: index for index, name in enumerate(manifest.classes)}
    labels = np.array([class_indices[sample.label] for sample in manifest.samples], np.int64)
    usable = np.delete(np.arange(len(paths)), list(images.unreadable))
    duplicates = find_duplicates(images, paths, labels)
    grouping = find_groups(manifest, labels, images.signatures, usable, config.group_by)
    groups = merge_groups(duplicates, grouping.groups)
    stored_indices = stored_split and stored_split.restore(manifest.samples, images.digests, usable)
    if not (stored_indices or config.folds):
        check_given_split(manifest, grouping, duplicates)
    split_indices = stored_indices or split_samples(
        manifest.samples, labels, groups, usable, config
    )
    audit = audit_data(manifest, images, duplicates, grouping, split_indices, config)
    fitted = np.concatenate([split_indices["train"], split_indices["val"]])
    if stored_split and stored_indices:
        # Training on a stored split has begun, so only its test set can still change.
        test = stored_indices["test"]
        is_leaked = np.isin(groups[test], groups[fitted])
        split_indices = stored_indices | {"test": test[~is_leaked]}
        if is_leaked.any() and not stored_split.is_finished:
            _check_leak(is_leaked.mean(), config.group_by)
            audit = _record_leak(audit, [paths[index] for index in test[is_leaked]])
    if len(trained := set(labels[split_indices["train"]].tolist())) < 2:
        raise UserError(
            f"Only the class '{manifest.classes[trained.pop()]}' has images left to train on. "
            f"Add images of another. {' '.join(audit.notes)}"
        )

    fingerprint = hashlib.sha256(json.dumps(manifest.classes).encode())
    for split, members in split_indices.items():
        fingerprint.update(split.encode() + images.digests[members].tobytes())
        fingerprint.update(labels[members].tobytes())
    return PreparedDataset(
        root=manifest.root,
        classes=manifest.classes,
        spec=images.spec,
        paths=paths,
        labels=labels,
        pixels=images.pixels,
        digests=images.digests,
        signatures=images.signatures,
        original_sizes=images.original_sizes,
        groups=groups,
        split_indices=split_indices,
        audit=audit,
        fingerprint=fingerprint.hexdigest()[:32],
        group_hashes=grouping.hash_ids(fitted.tolist()),
        has_stored_split=bool(stored_indices),
    )


def _check_leak(leaked_fraction: float, group_by: str) -> None:
    if leaked_fraction == 1 or (leaked_fraction > MAX_EXCLUDED_FRACTION and group_by != "none"):
        alternative = ", or data.group_by=none to resume and exclude only duplicates"
        raise UserError(
            f"This run was split by an earlier release, and {leaked_fraction:.0%} of its test "
            "images have a duplicate or a group member in training.\nSet out to a new directory "
            f"to train on a split without that leak{alternative if group_by != 'none' else ''}."
        )


def _record_leak(audit: Audit, paths: list[str]) -> Audit:
    reason = "a duplicate or a group member is in the training or validation split"
    message = f"Excluded {len(paths):,} of the test images that an earlier release chose: {reason}."
    excluded = set(paths)
    return Audit(
        skipped=(*audit.skipped, *(SkippedFile(path, reason) for path in paths)),
        copies=tuple(
            tuple(f.model_copy(update={"split": None}) if f.path in excluded else f for f in files)
            for files in audit.copies
        ),
        findings=(*audit.findings, Finding(FindingCode.EXCLUDED_IMAGES, message)),
        group_rules=audit.group_rules,
    )


def decode_manifest(manifest: DatasetManifest, spec: ImageSpec) -> DecodedImages:
    """Return the samples of `manifest`, decoded to the `spec` of a saved model."""
    paths = [sample.path for sample in manifest.samples]
    return load_images(manifest.root, paths, spec, choose_ranges=False)
