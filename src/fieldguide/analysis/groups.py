"""Group the runs that differ only in seed and fold. Each group becomes a table row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fieldguide.analysis.partitions import ImageKey, merge_partitions
from fieldguide.analysis.results import RunResult

_Item = TypeVar("_Item")


@dataclass(eq=False)
class RunGroup:
    """The runs of one table row."""

    runs: list[RunResult]
    """One for each seed and fold, the finished ones first."""
    data_version: str = ""
    """Distinguishes data that changed under the same config. Empty if no run finished."""
    missing: list[tuple[Any, Any]] = field(default_factory=list)
    """The (seed, fold) pairs that have no run directory."""

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0].config

    @property
    def finished(self) -> list[RunResult]:
        return [run for run in self.runs if run.is_finished]

    @property
    def folds(self) -> list[list[RunResult]]:
        """The finished runs, in a list for each test set."""
        return group_by_key(self.finished, lambda run: run.fold)

    @cached_property
    def test_images(self) -> list[ImageKey]:
        """The test images of all folds, sorted within each fold."""
        return [image for runs in self.folds for image in sorted(runs[0].test_images)]

    @cached_property
    def correctness(self) -> list[NDArray[np.bool_]]:
        """For each fold, a (seeds, images) array in the order of `test_images`."""
        folds = (runs for runs in self.folds if runs[0].metrics.test.n)
        return [np.array([_get_correctness(run) for run in runs]) for runs in folds]

    @cached_property
    def image_accuracies(self) -> NDArray[np.float64]:
        """The fraction of seeds that are correct on each of `test_images`."""
        return np.concatenate([fold.mean(0) for fold in self.correctness])

    def find_sample_groups(self, other_runs: Iterable[RunResult] = ()) -> NDArray[np.intp] | None:
        """Return the sample group id of each of `test_images`, or None if all are independent.

        The groups of this row's runs are merged with those of the finished `other_runs`.
        """
        runs = [*self.finished, *other_runs]
        if all(run.metrics.test.group_count == run.metrics.test.n for run in runs):
            return None
        partitions, cache = frozenset(run.read_partition() for run in runs), runs[0].cache
        if partitions not in cache:
            cache[partitions] = merge_partitions(partitions)
        ids = cache[partitions]
        return None if ids is None else np.array([ids[image] for image in self.test_images])


def group_runs(results: Sequence[RunResult]) -> list[RunGroup]:
    """Return a group for each distinct config, data version and partition into folds."""
    configs = group_by_key(results, lambda run: run.config_key)
    groups = [group for runs in configs for group in _group_by_data(runs)]
    seeds = sorted({run.seed for run in results if isinstance(run.seed, int)})
    for group in groups:
        if group.finished:
            fold_count, present = group.config.get("data.folds"), {r.repeat for r in group.runs}
            expected = product(seeds, range(fold_count) if fold_count else [None])
            group.missing = [repeat for repeat in expected if repeat not in present]
    return groups


def group_by_key(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Return the `items` in a list for each value of `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _group_by_data(runs: list[RunResult]) -> list[RunGroup]:
    """Of duplicate runs, the most complete one is kept."""
    groups: list[RunGroup] = []
    for run in sorted(runs, key=lambda run: (not run.is_finished, run.failure is None)):
        # A run without metrics can join any group that lacks its seed and fold.
        compatible = [g for g in groups if not run.is_finished or _has_same_data(g, run)]
        lacking = [g for g in compatible if all(other.repeat != run.repeat for other in g.runs)]
        if lacking:
            lacking[0].runs.append(run)
        elif not compatible:
            groups.append(RunGroup([run], run.data_version if run.is_finished else ""))
    return groups


def _has_same_data(group: RunGroup, run: RunResult) -> bool:
    return group.data_version == run.data_version and all(
        other.metadata.data_fingerprint == run.metadata.data_fingerprint
        if other.fold == run.fold
        else other.read_partition().can_pool(run.read_partition())
        for other in group.runs
    )


def _get_correctness(run: RunResult) -> list[bool]:
    pairs = sorted(zip(run.test_images, run.predictions, strict=True))
    return [prediction.predicted == prediction.label for _, prediction in pairs]
