"""Resolve `data.group_by` into the sample groups that a split must keep together."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.audit import GroupRule
from fieldguide.data.config import SPLITS
from fieldguide.data.images.signatures import Indices, merge_sets
from fieldguide.data.sources.manifest import DatasetManifest
from fieldguide.data.splitting.group_evidence import (
    Evidence,
    NeighborTest,
    compute_appearance_features,
    compute_match_chances,
    is_nested_in_classes,
)
from fieldguide.data.splitting.group_rules import (
    DECLARED_RULE,
    GroupIdReader,
    GroupIds,
    describe_rule,
    parse_group_rule,
)
from fieldguide.errors import UserError

MIN_GROUPS = 5
MAX_EXCLUDED_FRACTION = 0.2
"""Of a given training split, for sharing an inferred group with held-out images."""
_MIN_GROUPS_PER_CLASS = len(SPLITS)
_MIN_SPLITTABLE_FRACTION = 0.8
_MAX_GROUP_FRACTION = 0.7
_MIN_SHARED_FRACTION = 0.05
"""Fewer images that share an id are a coincidence of names, such as two uploads of one photo."""
_MAX_SUBCLASS_MATCH_RATE = 0.95
"""Images that are more alike than this are frames or shots of one subject."""


@dataclass(frozen=True)
class Grouping:
    """Sample groups, the rules that gave them, and messages for the user."""

    groups: Indices
    """For each sample, the lowest index in its group."""
    ids: dict[GroupRule, GroupIds] = field(default_factory=dict)
    """The rules in use, and the id that each gives every sample."""
    notes: tuple[str, ...] = ()
    is_inferred: bool = False

    def hash_ids(self, indices: Iterable[int]) -> list[bytes]:
        """Return the sorted hashes of the ids of the samples at `indices`."""
        ids = {values[index] for index in indices for values in self.ids.values()}
        return sorted(hash_group_id(value) for value in ids if value is not None)


def hash_group_id(group_id: str) -> bytes:
    """Return the form in which a run stores `group_id`."""
    return hashlib.sha256(os.fsencode(group_id)).hexdigest()[:20].encode()


def merge_groups(first: Indices, second: Indices) -> Indices:
    """Return the groups that chains through both partitions form. Each is named by lowest index."""
    return merge_sets(first, np.arange(len(first)), second)


def find_groups(
    manifest: DatasetManifest,
    labels: Indices,
    signatures: NDArray[np.uint8],
    usable: Indices,
    group_by: str,
) -> Grouping:
    """Return the groups of `manifest`, without its duplicates.

    Args:
        manifest: The samples, with any groups that their label file declares.
        labels: The class index of each sample.
        signatures: The signature of each sample, as evidence for `auto`.
        usable: The indices of the readable samples.
        group_by: The value of `data.group_by`.
    """
    reader = GroupIdReader(manifest)
    grouping = Grouping(np.arange(len(labels)))
    if any(declared_ids := reader.read_ids(DECLARED_RULE)):
        grouping = Grouping(index_ids(declared_ids, usable), {DECLARED_RULE: declared_ids})
    if group_by == "auto" and declared_ids.count(None) >= _MIN_SHARED_FRACTION * len(labels):
        return _GroupInference(reader, labels, signatures, usable).infer_groups(grouping)
    if group_by in ("auto", "none"):
        return grouping

    rule = parse_group_rule(group_by)
    ids = reader.read_ids(rule)
    notes = [f"Grouped by {describe_rule(rule)}: {_summarize_ids(ids)}."]
    if missing := [s.path for s, value in zip(manifest.samples, ids, strict=True) if value is None]:
        problem = (
            f"data.group_by={group_by} gives no id for {len(missing):,} of {len(ids):,} images"
        )
        if 2 * len(missing) > len(ids):
            raise UserError(f"{problem}, such as {missing[0]}. Correct it, or set it to auto.")
        notes.append(f"{problem}, such as {missing[0]}. Each is a group of its own.")
    groups = merge_groups(grouping.groups, index_ids(ids, usable))
    return Grouping(groups, grouping.ids | {rule: ids}, tuple(notes))


def check_given_split(manifest: DatasetManifest, grouping: Grouping, duplicates: Indices) -> None:
    """Raise UserError if inferred groups would exclude too much of the user's training split.

    Where `duplicates` and declared groups exclude as much, inference is not the cause.
    """
    if not grouping.is_inferred:
        return
    is_training = _find_training_samples(manifest)
    fraction = _measure_overlap(merge_groups(duplicates, grouping.groups), is_training)
    declared = index_ids([sample.group for sample in manifest.samples], np.arange(len(duplicates)))
    baseline = _measure_overlap(merge_groups(duplicates, declared), is_training)
    if fraction > max(MAX_EXCLUDED_FRACTION, baseline):
        names = " and ".join(describe_rule(rule) for rule in grouping.ids if rule != DECLARED_RULE)
        raise UserError(
            f"Images with the same {names} are much more alike than chance, and the given split "
            f"separates them: {fraction:.0%} of the training images share a group with a held-out "
            "image.\nSet data.folds=5 to split again by group, or data.group_by=none to keep an "
            "official split."
        )


class _GroupInference:
    def __init__(
        self, reader: GroupIdReader, labels: Indices, signatures: NDArray[np.uint8], usable: Indices
    ) -> None:
        self.reader, self.labels, self.signatures, self.usable = reader, labels, signatures, usable
        self.singletons = np.arange(len(labels))

    @cached_property
    def features(self) -> list[NDArray[np.float32]]:
        return compute_appearance_features(self.signatures)

    def infer_groups(self, grouping: Grouping) -> Grouping:
        """Add to `grouping` the best-supported candidate until none explains more similarity."""
        candidates, strata, rejection = self._collect_candidates(), self.labels, None
        while candidates:
            test = NeighborTest(self.features, strata, grouping.groups, self.usable, self.usable)
            supported = self._rank_supported(candidates, test, grouping.is_inferred)
            for rule, evidence in supported.items():
                if self._names_subclasses(rule, evidence):
                    rejection = rejection or (rule, "they look like subclasses")
                    # The other candidates must now explain a similarity within a subclass.
                    ids = candidates.pop(rule)
                    subclasses = np.where(np.bincount(ids)[ids] > 1, ids + 1, 0)
                    strata = np.unique(strata * (len(ids) + 1) + subclasses, return_inverse=True)[1]
                    break
                if self._can_split(merge_groups(grouping.groups, candidates[rule])):
                    grouping = self._add_rule(grouping, rule, candidates.pop(rule), evidence)
                    break
                rejection = rejection or (rule, "the groups are too few to split by")
            else:
                break
        if rejection and not grouping.is_inferred:
            return replace(grouping, notes=(self._describe_rejection(*rejection),))
        return grouping

    def _collect_candidates(self) -> dict[GroupRule, Indices]:
        candidates, seen = {}, set()
        for rule in self.reader.list_candidates():
            ids = index_ids(self.reader.read_ids(rule), self.usable)
            if (key := ids.tobytes()) in seen:
                continue
            chances = compute_match_chances(
                ids, self.labels, self.singletons, self.usable, self.usable
            )
            shared_ids = ids[self.usable][(chances > 0) & (chances < 1)]
            seen.add(key)
            if len(shared_ids) < _MIN_SHARED_FRACTION * len(self.usable):
                continue
            # A token with one dominant value is a flag, such as a size suffix.
            if rule.kind != "token" or 2 * np.bincount(shared_ids).max() < len(shared_ids):
                candidates[rule] = ids
        return candidates

    def _rank_supported(
        self, candidates: dict[GroupRule, Indices], test: NeighborTest, has_inferred_rule: bool
    ) -> dict[GroupRule, Evidence]:
        """Return the evidence of the candidates that the images support, the best first."""
        evidence = {rule: test.measure_evidence(ids) for rule, ids in candidates.items()}
        rules = [r for r in candidates if evidence[r].is_significant]
        rules = [rule for rule in rules if not self._is_measurement(rule, test)]
        # A later token may be a pose or a slice number, which must not displace the subject.
        rules.sort(key=lambda rule: (rule.kind == "token", -evidence[rule].surprisal))
        # A directory is inside one class by construction, but a column has no reason to be.
        rules += [
            rule
            for rule, ids in candidates.items()
            if rule.kind == "column"
            and not has_inferred_rule
            and is_nested_in_classes(ids[self.usable], self.labels[self.usable])
        ]
        return {rule: evidence[rule] for rule in rules}

    def _is_measurement(self, rule: GroupRule, test: NeighborTest) -> bool:
        if rule.kind != "column":
            return False
        try:
            values = [float((v or "nan").replace(",", ".")) for v in self.reader.read_ids(rule)]
        except ValueError:
            return False
        # Missing values get ranks that are neither equal nor adjacent.
        ranks = np.unique(values, return_inverse=True)[1]
        return test.is_continuous(np.where(np.isnan(values), -2 * self.singletons - 2, ranks))

    def _names_subclasses(self, rule: GroupRule, evidence: Evidence) -> bool:
        """Return whether the ids are a few words, each of many images of one class, as breeds."""
        ids = self.reader.read_ids(rule)
        sizes = {value: size for value, size in Counter(ids).items() if value and size > 1}
        pairs = {pair for pair in zip(ids, self.labels.tolist(), strict=True) if pair[0] in sizes}
        return (
            evidence.match_rate < _MAX_SUBCLASS_MATCH_RATE
            and len(pairs) == len(sizes)
            and len(sizes) ** 2 < sum(sizes.values())
            and not any(map(str.isdigit, "".join(sizes)))
        )

    def _can_split(self, groups: Indices) -> bool:
        groups, labels = groups[self.usable], self.labels[self.usable]
        groups_per_class = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0])
        sizes = np.bincount(groups)
        return bool(
            np.count_nonzero(sizes) >= MIN_GROUPS
            and sizes.max() <= _MAX_GROUP_FRACTION * len(groups)
            and np.mean(groups_per_class[labels] >= _MIN_GROUPS_PER_CLASS)
            >= _MIN_SPLITTABLE_FRACTION
        )

    def _add_rule(
        self, grouping: Grouping, rule: GroupRule, groups: Indices, evidence: Evidence
    ) -> Grouping:
        ids = self.reader.read_ids(rule)
        reason = "Each of them lies within one class"
        if evidence.is_significant:
            reason = (
                f"{evidence.match_rate:.0%} of images share it with their nearest neighbor, "
                f"against {evidence.chance_rate:.0%} by chance"
            )
        note = (
            f"Grouped by {describe_rule(rule)}: {_summarize_ids(ids)}. {reason}. To override, set "
            "data.group_by to none, directory or a regular expression."
        )
        if self._restarts_in_each_split(groups):
            splits = (sample.split for sample in self.reader.manifest.samples)
            scoped_ids = [
                value and (split, value) for split, value in zip(splits, ids, strict=True)
            ]
            groups = index_ids(scoped_ids, self.usable)
            note += " Equal ids in different splits are not alike, and count as different groups."
        return Grouping(
            merge_groups(grouping.groups, groups),
            grouping.ids | {rule: ids},
            (*grouping.notes, note),
            is_inferred=True,
        )

    def _restarts_in_each_split(self, groups: Indices) -> bool:
        """Return whether `train/1` and `test/1` are different subjects with one id."""
        is_training = _find_training_samples(self.reader.manifest)
        if _measure_overlap(groups, is_training) <= MAX_EXCLUDED_FRACTION:
            return False
        held_out, training = (self.usable[is_training[self.usable] == side] for side in (0, 1))
        test = NeighborTest(self.features, self.labels, self.singletons, held_out, training)
        # A small held-out split cannot reach significance, so any large effect keeps the ids equal.
        return not test.measure_evidence(groups).is_large

    def _describe_rejection(self, rule: GroupRule, reason: str) -> str:
        return (
            f"Images with the same {describe_rule(rule)} are alike "
            f"({_summarize_ids(self.reader.read_ids(rule))}), but {reason}, so the test score may "
            "not hold for new ones. To split by them, set data.group_by or data.columns.group."
        )


def index_ids(ids: Sequence[Hashable | None], usable: Indices) -> Indices:
    """Return for each sample the lowest usable index with its id, or its own if it has none."""
    first_indices: dict[Hashable, int] = {}
    groups = np.arange(len(ids))
    groups[usable] = [
        index if (value := ids[index]) is None else first_indices.setdefault(value, index)
        for index in usable.tolist()
    ]
    return groups


def _find_training_samples(manifest: DatasetManifest) -> NDArray[np.bool_]:
    return np.array([sample.split in (None, "train") for sample in manifest.samples])


def _measure_overlap(groups: Indices, is_training: NDArray[np.bool_]) -> float:
    """Return the fraction of training samples whose group also has a held-out sample."""
    overlap_count = np.isin(groups[is_training], groups[~is_training]).sum()
    return float(overlap_count / max(1, is_training.sum()))


def _summarize_ids(ids: GroupIds) -> str:
    distinct = [value for value in dict.fromkeys(ids) if value is not None]
    examples = f", such as '{distinct[0]}'" if distinct else ""
    return f"{len(distinct):,} id{'s' * (len(distinct) != 1)}{examples}"
