"""Which images of an evaluation set overlap with what a run trained or validated on."""

import re
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.audit import GroupRule
from fieldguide.data.images.pixel_cache import DecodedImages
from fieldguide.data.images.signatures import Indices
from fieldguide.data.sources.manifest import DatasetManifest
from fieldguide.data.splitting.duplicates import find_duplicates, find_known_duplicates
from fieldguide.data.splitting.group_evidence import (
    NeighborTest,
    compute_appearance_features,
)
from fieldguide.data.splitting.group_rules import (
    FILE_NAME_KINDS,
    GroupIdReader,
    GroupIds,
    describe_rule,
    get_stem,
)
from fieldguide.data.splitting.groups import find_groups, hash_group_id, index_ids, merge_groups
from fieldguide.runs.directory import RunDirectory, report_damage


class Overlap(NamedTuple):
    """Each array has shape (sample_count,)."""

    groups: Indices
    """Equal for the images that are not independent of each other."""
    is_duplicate: NDArray[np.bool_]
    has_known_group: NDArray[np.bool_]
    notes: tuple[str, ...]


def find_overlap(
    run: RunDirectory,
    manifest: DatasetManifest,
    images: DecodedImages,
    labels: Indices,
    group_by: str,
) -> Overlap:
    """Compare `manifest` with the run's training and validation images, which chose its weights.

    Args:
        run: A finished run.
        manifest: The evaluation set.
        images: Its decoded images.
        labels: The index of each image's class in the run, or -1 for an unknown class.
        group_by: As `data.group_by`. `auto` also applies the rules that grouped the run's data.
    """
    with report_damage(run):
        samples = run.read_split()
        class_indices = {name: index for index, name in enumerate(run.metrics().classes)}
        digests, signatures = run.read_fingerprints()
        known_hashes = set(run.read_group_hashes().tolist())
        run_rules = run.read_audit().group_rules if group_by == "auto" else ()
    is_fitted = np.array([sample.split != "test" for sample in samples])
    fitted_samples = list(compress(samples, is_fitted))
    paths = [sample.path for sample in manifest.samples]
    duplicates = find_duplicates(images, paths, labels)
    is_known = find_known_duplicates(
        images,
        paths,
        labels,
        digests[is_fitted],
        signatures[is_fitted],
        [sample.path for sample in fitted_samples],
        np.array([class_indices[sample.label] for sample in fitted_samples]),
    )
    # The run's own split already kept its test images apart, also where ids restart in each split.
    is_new = ~np.isin(images.digests, digests[~is_fitted])

    usable = np.delete(np.arange(len(labels)), list(images.unreadable))
    grouping = find_groups(manifest, labels + 1, images.signatures, usable, group_by)
    groups, notes = merge_groups(duplicates, grouping.groups), grouping.notes
    has_known_id = _match_ids([*grouping.ids.values(), [None] * len(labels)], known_hashes)
    reader = GroupIdReader(manifest)
    name_formats = {_get_name_format(get_stem(sample.path)) for sample in samples}
    for rule in run_rules:
        ids = reader.read_ids(rule)
        if rule.kind in FILE_NAME_KINDS:
            ids = _drop_image_numbers(ids, reader.stems, name_formats)
        is_valid = _are_groups(rule, ids, labels + 1, images, usable)
        matches = _match_ids([ids, *_read_moved_ids(reader, rule, is_valid)], known_hashes)
        has_known_id |= matches
        if rule in grouping.ids:
            continue
        if is_valid:
            groups = merge_groups(groups, index_ids(ids, usable))
        elif not matches.any():
            notes += (
                f"The run was grouped by {describe_rule(rule)}, which gives no ids in this data, "
                "so images of its groups may remain. To read the ids, set --group-by.",
            )
    return Overlap(
        groups,
        np.isin(duplicates, duplicates[is_known]),
        np.isin(duplicates, duplicates[has_known_id]) & is_new,
        notes,
    )


def _match_ids(id_lists: list[GroupIds], hashes: set[bytes]) -> NDArray[np.bool_]:
    known_ids = {v for v in set().union(*id_lists) if v and hash_group_id(v) in hashes}
    return np.array([not known_ids.isdisjoint(values) for values in zip(*id_lists, strict=True)])


def _get_name_format(stem: str) -> str:
    """Return `a0_0` for `img12_3`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", stem))


def _drop_image_numbers(ids: GroupIds, stems: list[str], run_formats: set[str]) -> GroupIds:
    """The only number in a name of another format, such as `0012`, counts images, not subjects."""
    is_counter = (f.count("0") == 1 and f not in run_formats for f in map(_get_name_format, stems))
    return [None if c and v and v.isdecimal() else v for v, c in zip(ids, is_counter, strict=True)]


def _read_moved_ids(reader: GroupIdReader, rule: GroupRule, is_valid: bool) -> list[GroupIds]:
    """Return the ids from where another layout may have those of `rule`."""
    id_lists = []
    for candidate in reader.list_candidates():
        if candidate.kind == rule.kind == "directory":
            id_lists.append(reader.read_ids(candidate))
        elif not is_valid:
            # Plain numbers from another kind of source coincide too easily.
            ids = reader.read_ids(candidate)
            id_lists.append([None if v and v.isdecimal() else v for v in ids])
    return id_lists


def _are_groups(
    rule: GroupRule, ids: GroupIds, labels: Indices, images: DecodedImages, usable: Indices
) -> bool:
    """Return whether a rule of the run holds on new data, which may be too small to infer it."""
    if rule.kind in ("declared", "column"):
        return any(ids)
    features = compute_appearance_features(images.signatures)
    test = NeighborTest(features, labels, np.arange(len(ids)), usable, usable)
    evidence = test.measure_evidence(index_ids(ids, usable))
    if evidence.chance_rate:
        return rule.kind == "pattern" or evidence.is_large
    # No class has two ids to compare. `p40` and `p41` are subjects, `img` or a class name is not.
    distinct_ids = set(filter(None, ids))
    return len(distinct_ids) > 1 and all(re.search(r"\d", value) for value in distinct_ids)
