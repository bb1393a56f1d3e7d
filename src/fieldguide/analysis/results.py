"""The stored results of runs, each file read at most once."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from fieldguide.analysis.partitions import ImageKey, Partition
from fieldguide.errors import UserError
from fieldguide.runs.directory import (
    INCIDENTAL_KEYS,
    LAUNCH_KEYS,
    RunDirectory,
    find_runs,
    report_damage,
)
from fieldguide.runs.records import PredictionRecord, RunMetrics, RunStatus

REPEAT_KEYS = ("seed", "data.fold")
_GROUPING_KEYS = ("data.path", "data.group_by", "data.columns")


class RunResult:
    """One run. Only a finished one has metrics, predictions and a partition.

    Args:
        directory: The run's directory.
        cache: Shared by the runs of one table, so that equal splits are read once.

    Attributes:
        config: Each value by its dotted key. A failed job's values can be of any type.
        repeat: The values of `REPEAT_KEYS`. The fold is None without cross-validation.
    """

    def __init__(self, directory: RunDirectory, cache: dict[Hashable, Any]) -> None:
        self.directory, self.cache = directory, cache
        with report_damage(directory):
            self.status, self.metadata = directory.get_status(), directory.read_metadata()
            config = {k: v for k, v in directory.read_config().items() if k not in LAUNCH_KEYS}
            self.is_finished = self.status == RunStatus.FINISHED
            self.failure = None if self.is_finished else directory.read_failure()
        self.config = dict(_flatten_config(config))
        self.seed, fold = map(self.config.get, REPEAT_KEYS)
        self.fold = 0 if fold is None and self.config.get("data.folds") else fold
        self.repeat = self.seed, self.fold

    @property
    def config_key(self) -> frozenset[tuple[str, str]]:
        """Equal for runs that differ only in seed and fold. To Lightning, 1 is not 1.0."""
        ignored = (*REPEAT_KEYS, *INCIDENTAL_KEYS)
        return frozenset((k, repr(v)) for k, v in self.config.items() if k not in ignored)

    @cached_property
    def metrics(self) -> RunMetrics:
        with report_damage(self.directory):
            return self.directory.metrics()

    @cached_property
    def predictions(self) -> list[PredictionRecord]:
        """The test predictions, sorted by path."""
        with report_damage(self.directory):
            predictions = sorted(self.directory.read_predictions("test"))
            if len(predictions) != self.metrics.test.n:
                raise ValueError("it lacks some of its predictions")
            return predictions

    @cached_property
    def test_images(self) -> list[ImageKey]:
        """The image of each of `predictions`."""
        # Renaming a file does not change the fingerprint, so the paths are part of the cache key.
        paths = tuple(prediction.path for prediction in self.predictions)
        images = self.read_partition(paths).images
        with report_damage(self.directory):
            return [images[path] for path in paths]

    @property
    def data_version(self) -> str:
        """Like the data fingerprint, but equal for all folds of one data set."""
        if self.fold is None:
            return self.metadata.data_fingerprint or ""
        if (key := self.read_partition()) not in self.cache:
            # Paths are included, because they determine an image's fold.
            self.cache[key] = hashlib.sha256(repr([*key.images.items()]).encode()).hexdigest()
        return str(self.cache[key])

    def read_partition(self, extra_key: Hashable = None) -> Partition:
        """Return the run's split, from the cache if a run had the same one and `extra_key`."""
        # The fingerprint covers the images and their split, but not their groups.
        metrics = self.metrics
        grouping = repr([kv for kv in self.config.items() if kv[0].startswith(_GROUPING_KEYS)])
        counts = tuple(split.group_count for split in (metrics.train, metrics.val, metrics.test))
        key = self.metadata.data_fingerprint, grouping, counts, extra_key
        if key not in self.cache:
            self.cache[key] = Partition(self.directory)
        return self.cache[key]  # type: ignore[no-any-return]


def read_results(directories: Iterable[Path]) -> list[RunResult]:
    """Return each distinct run at or below `directories`. Raise UserError if one has none."""
    runs: dict[Path, RunDirectory] = {}
    for directory in directories:
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory. Give that of a run or a sweep.")
        if not (found := {run.path.resolve(): run for run in find_runs(directory)}):
            raise UserError(f"There are no runs in {directory}. Give a run or sweep directory.")
        runs |= found
    cache: dict[Hashable, Any] = {}
    results = [RunResult(run, cache) for run in runs.values()]
    _add_input_versions(results)
    return results


def _add_input_versions(results: list[RunResult]) -> None:
    """Add `code version` and `weights version` to each config, so that versions get their own rows.

    A format 1 run recorded neither, and gets the version of its config if there is only one.
    """
    versions = defaultdict(set)
    for run in results:
        if run.metadata.input_digests:
            versions[run.config_key].add(tuple(run.metadata.input_digests.items()))
    for run in results:
        digests = run.metadata.input_digests
        if digests is None and len(known := versions[run.config_key]) == 1:
            digests = dict(*known)
        run.config |= {f"{name} version": digest[:8] for name, digest in (digests or {}).items()}


def _flatten_config(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Lists of scalars become tuples. Other lists are flattened by index."""
    if isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict) and node:
        for name, value in node.items():
            yield from _flatten_config(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, tuple(node) if isinstance(node, list | dict) else node
