"""The notes below a table: its methods, its hardware, and the runs that it lacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fieldguide.analysis.groups import RunGroup, group_by_key
from fieldguide.analysis.labels import DATA_VERSION, Label, format_label, format_value, get_sort_key
from fieldguide.analysis.results import RunResult
from fieldguide.analysis.summaries import Record, get_sample_sizes
from fieldguide.formatting import format_sample_size
from fieldguide.runs.records import RunStatus

_MAX_NOTE_COUNT = 10


def describe_methods(
    records: Sequence[Record], groups: Sequence[RunGroup], per_run: bool = False
) -> str:
    """Return how `records` were computed from `groups`. With `per_run`, nothing was pooled."""
    if not any(group.finished for group in groups):
        return "No run has finished."
    has_std = any(v is not None for r in records for key, v in r.items() if key.endswith("_std"))
    sentences = [f"Scores in percent{': mean ± standard deviation over runs' * has_std}."]
    sizes = get_sample_sizes(records)
    is_grouped = any(image_count != group_count for image_count, group_count in sizes)
    if sizes == {(0, 0)}:
        sentences.append("There are no test images.")
    elif "test_accuracy_low" in records[0]:
        size = format_sample_size(*min(sizes), "test image") if len(sizes) == 1 else "n test images"
        unit = ", with the group as the unit" if is_grouped else ""
        has_seeds = not per_run and any(len(fold) > 1 for group in groups for fold in group.folds)
        widening = ", widened for seed variance" if has_seeds else ""
        sentences.append(f"CI: Wilson interval for accuracy on {size}{unit}{widening}.")
    if not per_run and any(len(group.folds) > 1 for group in groups):
        sentences.append("Folds are pooled.")
    if "p_holm" in records[0]:
        images = "the same images, by group" if is_grouped else "the same images"
        sentences.append(f"p: paired test of test accuracy on {images}, Holm-corrected.")
        if any(r["test_images"] and r["p_holm"] is None and not r["is_baseline"] for r in records):
            sentences.append("Rows with other test images than the baseline are not compared.")
    if DATA_VERSION in records[0]:
        sentences.append("The data or its split changed between runs: each version has its row.")
    return " ".join(sentences)


def describe_hardware(groups: Sequence[RunGroup]) -> list[str]:
    """Return a note that names the devices on which `groups` were timed, if any was recorded."""
    environments = (run.metadata.environment for group in groups for run in group.finished)
    template = "{device} ({precision}, threads: {threads})"
    devices = {template.format_map(each) for each in environments if "threads" in each}
    return [f"Timed on {' and '.join(sorted(devices))}."] if devices else []


def describe_runs(labels: Mapping[RunGroup, Label]) -> Iterator[str]:
    """Yield notes on the rows of `labels`: their latest versions, then the runs that they lack."""
    runs = {run: label for group, label in labels.items() for run in group.runs}
    for key in "code version", "weights version":
        if latest := _find_latest_versions([run for run in runs if key in run.config], key):
            yield f"Most recent {key}: {', '.join(latest)}."
    failures, unfinished, missing = [], [], []
    failed = (run for run in runs if run.status == RunStatus.FAILED)
    for run, *others in group_by_key(failed, lambda run: run.failure):
        suffix = f" and {len(others)} more" if others else ""
        failures.append(f"Failed: {_format_runs(runs[run], [run.repeat])}{suffix}: {run.failure}")
    for group, label in labels.items():
        if repeats := [run.repeat for run in group.runs if run.status == RunStatus.UNFINISHED]:
            unfinished.append(f"Unfinished: {_format_runs(label, repeats)}")
        if group.missing:
            missing.append(f"Missing: {_format_runs(label, group.missing)}")
    for notes in failures, unfinished, missing:
        excess = len(notes) - _MAX_NOTE_COUNT
        yield from notes if excess <= 1 else [*notes[:-excess], f"And {excess} more like these."]


def _find_latest_versions(runs: list[RunResult], key: str) -> list[str]:
    """Return the value of `key` in the last-started run of each config that has several values."""
    runs = sorted(runs, key=lambda run: run.directory.config_file.stat().st_mtime)
    configs = group_by_key(runs, lambda run: run.config_key - {(key, repr(run.config[key]))})
    histories = ([run.config[key] for run in same] for same in configs)
    return sorted({history[-1] for history in histories if len(set(history)) > 1})


def _format_runs(label: Label, repeats: Sequence[tuple[Any, Any]]) -> str:
    """Return text such as `model=cnn (seed 1, 2 of fold 0, 3; seed 2 of fold 4)`."""
    by_fold = group_by_key(repeats, lambda repeat: repeat[1])
    seeds = {same[0][1]: _join_values([seed for seed, _ in same]) for same in by_fold}
    terms = (
        f"seed {seeds[folds[0]]}" + ("" if folds == [None] else f" of fold {_join_values(folds)}")
        for folds in group_by_key(seeds, seeds.__getitem__)
    )
    return f"{format_label(label)} ({'; '.join(terms)})"


def _join_values(values: list[Any]) -> str:
    return ", ".join(map(format_value, sorted(values, key=get_sort_key)))
