"""The train, validation and test splits, which depend only on the data and `split_seed`."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fieldguide.data.config import SPLITS, DataConfig, Split
from fieldguide.data.images.signatures import Indices
from fieldguide.data.sources.manifest import Sample
from fieldguide.data.sources.names import normalize_unicode
from fieldguide.data.splitting.group_rules import parse_group_rule
from fieldguide.data.splitting.stratification import Part, SampleGroup, hold_out, make_folds
from fieldguide.errors import UserError


def check_split_config(config: DataConfig) -> None:
    """Raise UserError if the folds, fractions or `group_by` of `config` are invalid."""
    if config.group_by not in ("auto", "none"):
        parse_group_rule(config.group_by)
    if config.folds is None and config.fold is not None:
        raise UserError("data.fold needs the number of folds. Add, for example, data.folds=5.")
    if config.folds and (config.fold or 0) >= config.folds:
        raise UserError(
            f"There is no fold {config.fold}: with data.folds={config.folds}, "
            f"data.fold runs from 0 to {config.folds - 1}."
        )
    test = 1 / config.folds if config.folds else config.test_fraction
    if config.val_fraction + test >= 1:
        raise UserError(
            f"A test fraction of {test:.3g} and data.val_fraction={config.val_fraction} "
            "leave nothing to train on. Lower one of them."
        )


def split_samples(
    samples: Sequence[Sample], labels: Indices, groups: Indices, usable: Indices, config: DataConfig
) -> dict[Split, Indices]:
    """Return the sorted sample indices of each split.

    A sample is in no split if it would leak into a held-out split that the user gave.

    Args:
        samples: All samples.
        labels: The class index of each, of shape (sample_count,).
        groups: For each, the lowest index in its sample group, of shape (sample_count,).
        usable: The indices of the samples to split.
        config: The fractions, folds and seed.
    """
    sample_groups = _shuffle_groups(samples, labels, groups, usable, config.split_seed)
    if config.folds:
        parts = _split_by_fold(sample_groups, config.folds, config)
    else:
        parts = _split_by_fraction(_apply_given_splits(sample_groups, samples), config)
    return {
        split: np.sort(np.array([index for group in part for index in group.indices], np.int64))
        for split, part in zip(SPLITS, parts, strict=True)
    }


def _split_by_fold(sample_groups: Part, folds: int, config: DataConfig) -> list[Part]:
    parts = make_folds(sample_groups, folds) if folds <= len(sample_groups) else [[]]
    if not all(parts):
        raise UserError(
            f"There are too few separate images or groups to fill {folds} folds. Lower data.folds."
        )
    test = parts[config.fold or 0]
    test_ids = {group.indices[0] for group in test}
    rest = [group for group in sample_groups if group.indices[0] not in test_ids]
    fraction = config.val_fraction * _count_samples(sample_groups) / _count_samples(rest)
    return [*hold_out(rest, [fraction]), test]


def _split_by_fraction(given: dict[Split, Part], config: DataConfig) -> list[Part]:
    train, val, test = (given.get(split, []) for split in SPLITS)
    if not train:
        raise UserError(
            "No image is left to train on: each is in the val or test split, or is a duplicate of "
            "one there, or is in its group. Add training images, pool the splits with "
            "data.folds=5, or ignore groups with data.group_by=none."
        )
    if given.keys() == {"train", "test"}:
        train, val = hold_out(train, [config.val_fraction])
    elif given.keys() == {"train", "val"} and config.test_fraction > 0:
        val, test = hold_out(val, [config.test_share_of_val], rest_is_train=False)
    elif given.keys() == {"train"}:
        train, test, val = hold_out(train, [config.test_fraction, config.val_fraction])
        if config.test_fraction > 0 and not test:
            raise UserError(
                "No class has enough separate images for a test set (duplicates and groups count "
                "as one). Add images, ignore groups with data.group_by=none, check the label "
                "column, or set data.test_fraction=0."
            )
    return [train, val, test]


def _apply_given_splits(groups: Part, samples: Sequence[Sample]) -> dict[Split, Part]:
    """A group that spans the user's splits keeps only its samples in the last of them."""
    split_ranks = [SPLITS.index(sample.split or "train") for sample in samples]
    if not any(split_ranks):
        return {"train": groups}
    given: dict[Split, Part] = {SPLITS[rank]: [] for rank in set(split_ranks)}
    for group in groups:
        rank = max(split_ranks[index] for index in group.indices)
        kept = {i: label for i, label in zip(*group, strict=True) if split_ranks[i] == rank}
        given[SPLITS[rank]].append(SampleGroup(list(kept), list(kept.values())))
    return given


def _shuffle_groups(
    samples: Sequence[Sample], labels: Indices, groups: Indices, usable: Indices, seed: int
) -> Part:
    label_list, group_ids = labels.tolist(), groups.tolist()

    # Sorting by a hash of the file's stem is independent of the layout, the image format and the
    # version of NumPy. Adding images moves few existing ones to another split.
    name_counts: Counter[tuple[int, str]] = Counter()
    keys, members = {}, defaultdict(list)
    for index in usable.tolist():
        name = samples[index].path.rpartition("/")[2].rsplit(".", 1)[0]
        name = normalize_unicode(name)
        name_counts[label_list[index], name] += 1
        repeat = name_counts[label_list[index], name]
        keys[index] = hashlib.blake2s(os.fsencode(f"{seed}/{repeat}/{name}")).digest()
        members[group_ids[index]].append(index)
    shuffled = [members[group_id] for group_id in sorted(members, key=keys.__getitem__)]
    # Classes are numbered by first occurrence, so that their order and names break no ties.
    class_ids: dict[int, int] = {}
    return [
        SampleGroup(group, [class_ids.setdefault(label_list[i], len(class_ids)) for i in group])
        for group in shuffled
    ]


def _count_samples(sample_groups: Part) -> int:
    return sum(len(group.indices) for group in sample_groups)
