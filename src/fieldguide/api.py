"""The functions that compose a config: `train` and `inspect`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from fieldguide.config import compose, hydra_adapter
from fieldguide.config.arguments import Argument, convert_to_overrides, format_keyword_override
from fieldguide.config.compose import compose_config, translate_config_errors
from fieldguide.config.destination import resolve_output_path
from fieldguide.config.hydra_adapter import UserConfigLoader
from fieldguide.config.job import Job
from fieldguide.data.prepare import prepare_dataset
from fieldguide.errors import UserError
from fieldguide.instantiate import import_from_working_directory
from fieldguide.interpolation import escape_interpolation
from fieldguide.pipeline.execution import execute_job
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.locking import check_run_directory
from fieldguide.runs.outputs import OutputDirectory, check_named_file
from fieldguide.sweeps.runner import JobRunner
from fieldguide.sweeps.sweep import Sweep, run_sweep
from fieldguide.sweeps.sweeper import get_swept_keys
from fieldguide.terminal import format_shell_path, stderr_console

if TYPE_CHECKING:
    from fieldguide.reports.data_report import Inspection


def train(
    *arguments: Argument,
    multirun: bool = False,
    prepare_process: Callable[[], None] | None = None,
    **overrides: Any,
) -> RunDirectory | Sweep:
    """Train a classifier, as `fieldguide train` does: `train("photos", "seed=1", model="cnn")`.

    Args:
        arguments: The path of the data, and Hydra overrides.
        multirun: Sweep over the overrides that have several values, as `-m` does.
        prepare_process: Called before each job of a sweep, in the process that runs the job.
        overrides: Further overrides, in which a list is a sweep; and `config_name` and
            `config_dir`, as `--config-name` and `--config-dir`.

    Returns:
        The run, which does not exist with `trainer.fast_dev_run`. With `multirun`, or with
        `data.folds` and no `data.fold`, a Sweep.
    """
    with _compose_isolated(arguments, overrides, multirun) as (loader, config):
        with translate_config_errors(loader):
            multirun = _select_run_mode(config, multirun)
            default = config.hydra.sweep.dir if multirun else config.hydra.run.dir
            directory = resolve_output_path(config, default)
            compose.set_hydra_runtime(config, directory)
        try:
            if not multirun:
                return _run_job(loader, config, RunDirectory(directory))
            with translate_config_errors(loader):
                runner = JobRunner(directory, get_swept_keys(config), prepare_process)
                return run_sweep(loader, config, runner)
        except KeyboardInterrupt as error:
            error.add_note(f"To resume, repeat the command with out={format_shell_path(directory)}")
            raise


def inspect(*arguments: Argument, **overrides: Any) -> "Inspection":
    """Audit the data that `train` would use, and write an HTML report to `out`.

    The arguments are those of `train`. Returns the audit and the path of the report.
    """
    from fieldguide.reports.data_report import inspect_data

    with _compose_isolated(arguments, overrides) as (loader, raw), translate_config_errors(loader):
        _reject_sweep(raw)
        config = Job.from_hydra(raw, raw.hydra).validate_config()
        path = resolve_output_path(raw, suffix="-inspect.html")
    title = Path(config.data.path).name if config.data.path else config.data.name
    reservation: AbstractContextManager[Path]
    if path.suffix.lower() in (".html", ".htm"):
        reservation = nullcontext(check_named_file(path))
    elif path.is_file():
        raise UserError(f"out={path} is a file. Set out to a directory or to an .html file.")
    else:
        reservation = OutputDirectory(path).reserve("inspect.html")
    with reservation as file:
        dataset = prepare_dataset(config.data)
        return inspect_data(dataset, config.augment.steps, config.seed, file, title)


@contextmanager
def _compose_isolated(
    arguments: Sequence[Argument], keywords: dict[str, Any], multirun: bool = False
) -> Iterator[tuple[UserConfigLoader, DictConfig]]:
    name, directory = keywords.pop("config_name", "config"), keywords.pop("config_dir", None)
    # Values from a host program's config are resolved here, while its Hydra state is visible.
    formatted = [format_keyword_override(key, value) for key, value in keywords.items()]
    overrides = convert_to_overrides([*arguments, *formatted], multirun)
    with hydra_adapter.isolate_hydra_state(), import_from_working_directory():
        loader = compose.create_loader(name, directory)
        yield loader, compose_config(loader, overrides)


def _select_run_mode(config: DictConfig, multirun: bool) -> bool:
    """Set `hydra.mode`, add the folds to `config`, and return whether it is a sweep."""
    multirun = multirun or config.hydra.mode == RunMode.MULTIRUN
    if config.hydra.job.chdir:
        raise UserError("hydra.job.chdir must be false: a job imports from the working directory.")
    if "data.folds" in get_swept_keys(config) and config.data.fold is None:
        raise UserError("To sweep data.folds, give data.fold too; or run each in turn.")
    if not multirun:
        _reject_sweep(config)
    if isinstance(folds := config.data.folds, int) and folds > 1 and config.data.fold is None:
        config.data.fold = 0  # trainer.fast_dev_run runs only this one
        if multirun := multirun or not config.trainer.get("fast_dev_run"):
            config.hydra.overrides.task.append(f"data.fold=range({folds})")
    config.hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
    config.hydra.overrides.hydra.append(f"hydra.mode={config.hydra.mode.name}")
    return multirun


def _run_job(loader: UserConfigLoader, config: DictConfig, run: RunDirectory) -> RunDirectory:
    config.hydra.run.dir = escape_interpolation(str(run.path))
    with translate_config_errors(loader):
        job, callbacks = Job.from_hydra(config, config.hydra), hydra_adapter.Callbacks(config)
    job.validate_config()
    check_run_directory(run, job.config, job.metadata.input_digests)

    def execute_task(_: DictConfig) -> RunDirectory:
        if any(run.path.glob("[!.]*")):
            job.register_run(run)  # the files of Hydra's logging and callbacks are no conflict
        if not execute_job(job, run):
            stderr_console.print("This run is already finished.")
        return run

    new_directories = [path for path in (run.path, *run.path.parents) if not path.exists()]
    try:
        hydra_adapter.run_hydra_job(HydraContext(loader, callbacks), config, execute_task)
    finally:
        # Hydra creates the directory even if the job then writes nothing.
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()
    return run


def _reject_sweep(config: DictConfig) -> None:
    if swept := get_swept_keys(config):
        raise UserError(
            f"{swept[0]} has several values. To sweep over them, use train -m; "
            f"for a list, write {swept[0]}=[A,B]."
        )
    for kind in ("launcher", "sweeper"):
        if config.hydra.runtime.choices[f"hydra/{kind}"] != "basic" and not config.data.folds:
            raise UserError(f"hydra/{kind} only works in a sweep. Add -m.")
