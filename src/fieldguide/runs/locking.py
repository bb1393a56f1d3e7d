"""Restrict a run directory to one config, one data set and one writing process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from fieldguide.errors import UserError
from fieldguide.runs.directory import INCIDENTAL_KEYS, RunDirectory, report_damage


class RunDirectoryConflictError(UserError):
    """The directory belongs to another job or tool, so not even a failure is recorded there."""


def check_run_directory(
    run: RunDirectory,
    config: Mapping[str, Any],
    input_digests: Mapping[str, str] | None,
    data_fingerprint: str | None = None,
) -> None:
    """Raise RunDirectoryConflictError if `run` contains other files or another job's progress.

    Args:
        run: The directory to write.
        config: The job's resolved config.
        input_digests: The digests of the job's code and weights.
        data_fingerprint: That of the job's data, or None to skip the comparison.
    """
    if not run.exists() and (run.path.is_file() or _contains_files(run)):
        raise RunDirectoryConflictError(
            f"Output directory {run.path} is not empty: it holds other files and no run. "
            "Set out to a new or empty directory."
        )
    if not run.has_progress():
        return
    with report_damage(run):
        metadata = run.read_metadata()
    # The data may have moved: its fingerprint identifies it.
    differences = (
        [key for key in _find_differences(stored_config, config) if key != "data.path"]
        for stored_config in run.read_equivalent_configs()
    )
    if keys := min(differences, key=len):
        problem = f"{run.path} contains a run with other settings ({', '.join(keys[:4])})"
    elif metadata.input_digests is not None and (
        inputs := " and ".join(_find_differences(metadata.input_digests, input_digests or {}))
    ):
        problem = f"The {inputs} that the config names changed since the run in {run.path}"
    elif data_fingerprint not in (None, metadata.data_fingerprint):
        problem = f"The images or labels have changed since the run in {run.path}"
    else:
        return
    raise RunDirectoryConflictError(f"{problem}. Set out to a new directory.")


@contextmanager
def lock_run_directory(run: RunDirectory) -> Iterator[None]:
    """Create `run` and hold its file lock, which the system releases if the process dies."""
    run.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run.lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise RunDirectoryConflictError(
            f"Another process is training in {run.path}. Wait, or set out to a new directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _contains_files(run: RunDirectory) -> bool:
    return run.path.is_dir() and any(not file.name.startswith(".") for file in run.path.iterdir())


def _find_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            if key or name not in INCIDENTAL_KEYS:
                child_key = f"{key}.{name}".lstrip(".")
                yield from _find_differences(old.get(name), new.get(name), child_key)
    elif old != new:
        yield key
