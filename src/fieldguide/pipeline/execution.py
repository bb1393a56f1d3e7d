"""Runs one job in its directory: starts it, resumes it, or finds it finished."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fieldguide.config.job import Job
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.prepare import prepare_dataset
from fieldguide.errors import UserError
from fieldguide.files import PARTIAL_NAME
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.locking import (
    RunDirectoryConflictError,
    check_run_directory,
    lock_run_directory,
)
from fieldguide.runs.provenance import compute_input_digests, find_git_commit
from fieldguide.runs.records import FORMAT, PrunedError, RunStatus
from fieldguide.terminal import stderr_console


def execute_job(job: Job, run: RunDirectory, logged_messages: set[str] | None = None) -> bool:
    """Run `job` in `run`. Return False if it was already complete.

    `logged_messages` is given by a sweep: those in it are not logged again. With
    `trainer.fast_dev_run`, nothing is written and `run` is not created.
    """
    start_time = time.perf_counter()
    config = job.validate_config()
    check_run_directory(run, job.config, job.metadata.input_digests)
    stored_split = run.read_stored_split()
    dataset = prepare_dataset(config.data, stored_split)
    fingerprint = None if dataset.has_stored_split else dataset.fingerprint
    check_run_directory(run, job.config, job.metadata.input_digests, fingerprint)
    if run.get_status() == RunStatus.FINISHED:
        _check_finished_run(job, run, dataset)
        return False
    for line in (_describe_split(dataset), *dataset.audit.notes):
        if logged_messages is None or line not in logged_messages:
            stderr_console.print(line)
        if logged_messages is not None:
            logged_messages.add(line)

    # Importing torch takes seconds, which a mistyped path or a finished job should not cost,
    # and which would make the first job of a sweep look slow.
    preparation_seconds = time.perf_counter() - start_time
    from fieldguide.pipeline.assembly import summarize_model
    from fieldguide.pipeline.training import TrainingPipeline
    from fieldguide.training.checkpoint_io import is_checkpoint_intact
    from fieldguide.training.isolation import isolate_global_state

    start_time = time.perf_counter() - preparation_seconds
    with isolate_global_state():
        pipeline = TrainingPipeline(config, dataset, run)
        if config.trainer.get("enable_model_summary", logged_messages is None):
            stderr_console.print("", summarize_model(pipeline.task.classifier), "", sep="\n")
        if config.trainer.get("fast_dev_run"):
            pipeline.run_fast_dev()
            stderr_console.print("trainer.fast_dev_run passed. Nothing was saved.")
            return True
        with lock_run_directory(run):
            check_run_directory(run, job.config, job.metadata.input_digests, fingerprint)
            if run.get_status() == RunStatus.FINISHED:
                return False
            if run.checkpoint_file.exists() and not is_checkpoint_intact(run.checkpoint_file):
                stderr_console.print(
                    f"{run.checkpoint_file} is damaged. Restarting from the first epoch."
                )
                run.checkpoint_file.unlink()
            if run.checkpoint_file.exists():
                stderr_console.print(f"Continuing the run in {run.path}")
            for path in run.path.glob(".*"):
                if PARTIAL_NAME.fullmatch(path.name):
                    path.unlink()
            run.clear_failure()
            recorded = {
                "data_fingerprint": dataset.fingerprint,
                "environment": pipeline.describe_environment(),
                # Building the model imported the user's code, which fixes it for this process.
                "input_digests": compute_input_digests(job.config),
                "git_commit": find_git_commit(),
                "initial_format": 1 if stored_split else FORMAT,
            }
            run.write_metadata(job.metadata.model_copy(update=recorded))
            run.write_config(job.config)
            with _record_failures(run):
                pipeline.run_job(job.get_hyperparameters(), start_time)
    return True


def _check_finished_run(job: Job, run: RunDirectory, dataset: PreparedDataset) -> None:
    run.verify_results()
    if (stored_config := run.read_config()).get("published") != job.config.get("published"):
        run.write_config(stored_config | {"published": job.config.get("published")})
    if leaked_count := run.metrics().test.n - len(dataset.split_indices["test"]):
        stderr_console.print(
            f"{run.path} was split by an earlier release: {leaked_count:,} of its test images "
            "have a duplicate or a group member in training. Set out to a new directory to "
            "train on a split without that leak."
        )
    if (metadata := run.read_metadata()).input_digests is None and job.metadata.input_digests:
        stderr_console.print(
            f"{run.path} has no record of its {' or '.join(job.metadata.input_digests)}. It is "
            "assumed unchanged; if it is not, set out to a new directory."
        )
        run.write_metadata(
            metadata.model_copy(update={"input_digests": job.metadata.input_digests})
        )


def describe_failure(error: BaseException) -> str:
    """Return a line or two about `error`, for the list of failed jobs."""
    text = str(error).strip()
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return "Out of memory. Lower data.batch_size or data.size."
    return f"{type(error).__name__}: {text.splitlines()[-1] if text else ''}"


def record_failure(run: RunDirectory, error: Exception) -> None:
    """Record `error` in `run`, unless that is finished or belongs to another job."""
    if not isinstance(error, RunDirectoryConflictError) and run.get_status() != RunStatus.FINISHED:
        details = "" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
        run.write_failure(
            describe_failure(error), details, is_pruned=isinstance(error, PrunedError)
        )


@contextmanager
def _record_failures(run: RunDirectory) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record_failure(run, error)
        raise
    except SystemExit as exit_request:
        # Lightning turns Ctrl-C and SIGTERM into an exit, the second with status 0.
        raise KeyboardInterrupt from exit_request


def _describe_split(dataset: PreparedDataset) -> str:
    train, val, test = (len(indices) for indices in dataset.split_indices.values())
    return (
        f"{len(dataset.classes):,} classes: "
        f"{train:,} images to train, {val:,} to validate, {test:,} to test"
    )
