"""Stratified assignment of sample groups to splits and folds.

scikit-learn does not do this job. Its stratified splits ignore groups and refuse a class of one
image, StratifiedGroupKFold makes only equal parts, and importing it is slower than a warm start.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldguide.data.images.signatures import Indices


class SampleGroup(NamedTuple):
    """Samples that stay together: an image, its duplicates and the members of their groups."""

    indices: list[int]
    labels: list[int]


Part = list[SampleGroup]


def hold_out(groups: Part, fractions: Sequence[float], *, rest_is_train: bool = True) -> list[Part]:
    """Return the remaining groups, then a stratified part for each of `fractions`.

    Args:
        groups: In random order.
        fractions: Of the samples of each class.
        rest_is_train: Whether the remaining groups must contain every class.
    """
    counts = _count_classes(groups)
    pending_count = sum(fraction > 0 for fraction in fractions)
    is_large = counts > pending_count  # These classes must have an image in every part.
    quotas = [counts]
    for fraction in fractions:
        pending_count -= fraction > 0
        max_counts = quotas[0] - (counts > 0) * rest_is_train - is_large * pending_count
        quotas.append(_round_quotas(counts * fraction, is_large & (fraction > 0), max_counts))
        quotas[0] = quotas[0] - quotas[-1]
    quota_table = np.stack(quotas, axis=1)
    parts = _assign_groups(groups, quota_table, quota_table)
    if rest_is_train:
        for part in parts[1:]:
            _move_missing_classes(parts[0], part, counts, keep_one=False)
    for part, quota in zip(parts[1:], quotas[1:], strict=True):
        _move_missing_classes(part, parts[0], quota, keep_one=True)
    return parts


def make_folds(groups: Part, fold_count: int) -> list[Part]:
    """Return `fold_count` stratified parts of `groups`, which are in random order.

    A group that its class cannot be trained without is in no part, so it trains in every fold.
    """
    counts = _count_classes(groups)[:, None]
    # Assign remainders round-robin, offset by the cumulative class count, so that fold sizes
    # differ by at most 1.
    offsets = (np.arange(fold_count) - (counts.cumsum(axis=0) - counts)) % fold_count
    quotas = counts // fold_count + (offsets < counts % fold_count)
    parts = _assign_groups(groups, quotas, np.broadcast_to(counts / fold_count, quotas.shape))
    for part in parts:
        is_confined = (_count_classes(part, len(counts)) == counts[:, 0]) & (counts[:, 0] > 0)
        _move_missing_classes([], part, is_confined, keep_one=False)
    return parts


def _count_classes(groups: Part, class_count: int = 0) -> Indices:
    labels = np.array([label for group in groups for label in group.labels], np.int64)
    return np.bincount(labels, minlength=class_count)


def _round_quotas(ideal: NDArray[Any], min_counts: NDArray[Any], max_counts: Indices) -> Indices:
    """Round each class's count by the largest remainder method, which preserves the total."""
    ideal = ideal.round(6)
    quota: Indices = np.minimum(np.maximum(ideal.astype(np.int64), min_counts), max_counts)
    order = np.lexsort((-max_counts, (quota - ideal).round(6)))
    order = order[((quota < ideal) & (quota < max_counts))[order]]
    quota[order[: max(0, int(ideal.sum() + 0.5) - quota.sum())]] += 1
    return quota


def _assign_groups(groups: Part, quotas: Indices, ideal_counts: NDArray[Any]) -> list[Part]:
    """Assign groups to approach `ideal_counts[class, part]`, then singletons to meet `quotas`."""
    parts: list[Part] = [[] for _ in range(quotas.shape[1])]
    targets = np.maximum(ideal_counts, 1e-3).tolist()
    totals = np.maximum(ideal_counts.sum(axis=0), 1e-3).tolist()
    filled, sizes = np.zeros_like(quotas).tolist(), [0] * len(parts)
    singletons = defaultdict(list)
    for group in groups:
        if len(group.indices) == 1:
            singletons[group.labels[0]].append(group)
            continue
        counts = Counter(group.labels).items()
        # Each part's relative load in these classes, plus its overall load at a quarter weight.
        loads = [
            sum(n * (filled[label][part] + n / 2) / targets[label][part] for label, n in counts)
            + len(group.indices) * sizes[part] / totals[part] / 4
            for part in range(len(parts))
        ]
        best = loads.index(min(loads))
        parts[best].append(group)
        sizes[best] += len(group.indices)
        for label, count in counts:
            filled[label][best] += count
    for label, pending in singletons.items():
        capacity = np.maximum(quotas[label] - filled[label], 0)
        ends = (capacity.cumsum() * len(pending) // capacity.sum()).tolist()
        for part, start, end in zip(parts, [0, *ends], ends, strict=False):
            part += pending[start:end]
    return parts


def _move_missing_classes(part: Part, source: Part, mask: NDArray[Any], *, keep_one: bool) -> None:
    """Move small groups from `source` until `part` has each class in `mask`, if possible."""
    missing = set(np.flatnonzero((mask > 0) & (_count_classes(part, len(mask)) == 0)).tolist())
    if not missing:
        return
    group_counts = Counter(label for group in source for label in set(group.labels))
    moved = set()
    for group in sorted(source, key=lambda group: len(group.indices)):
        classes = set(group.labels)
        if classes & missing and not (keep_one and 1 in map(group_counts.get, classes)):
            part.append(group)
            moved.add(group.indices[0])
            missing -= classes
            group_counts.subtract(classes)
    source[:] = [group for group in source if group.indices[0] not in moved]
