"""Runs a sweep with the configured sweeper, and saves its table."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig
from rich.console import Console, ConsoleOptions, RenderResult

from fieldguide.analysis.tables import Table, save_sweep_summary
from fieldguide.config.arguments import quote_value
from fieldguide.config.compose import resolve_config
from fieldguide.errors import UserError
from fieldguide.instantiate import instantiate_target
from fieldguide.interpolation import escape_interpolation
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import RunStatus
from fieldguide.sweeps.runner import JobResult, JobRunner
from fieldguide.sweeps.sweeper import GridSweeper
from fieldguide.terminal import format_shell_path


@dataclass(frozen=True)
class Sweep:
    """The result of a sweep.

    Args:
        path: The sweep's directory.
        results: One for each distinct job.
        table: Compares all runs in `path`.
    """

    path: Path
    results: list[JobResult]
    table: Table

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def runs(self) -> list[RunDirectory]:
        """The finished runs."""
        return [result.run for result in self.results if result.status is RunStatus.FINISHED]

    @property
    def failures(self) -> list[JobResult]:
        """The failed jobs. A pruned trial is not one."""
        return [result for result in self.results if result.status is RunStatus.FAILED]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield ""
        yield self.table
        yield f"\nThe table and the curves are saved in {format_shell_path(self.path)}. Next:"
        yield f"  fieldguide table {format_shell_path(self.path)} --format latex"
        yield f"  tensorboard --logdir {format_shell_path(self.path)}"


def run_sweep(loader: ConfigLoader, config: DictConfig, runner: JobRunner) -> Sweep:
    """Run all jobs, save the table and the curves in the sweep's directory, and return the Sweep.

    Args:
        loader: Composes the jobs.
        config: The config of the first job, with the overrides of the whole sweep.
        runner: Runs each job, and names the directory.
    """
    directory = runner.directory
    if RunDirectory(directory).exists() or directory.is_file():
        raise UserError(f"{directory} is not a sweep directory. Set out to a new directory.")
    if config.fit.find_lr and "optimizer.lr" in runner.swept_keys:
        raise UserError("fit.find_lr replaces optimizer.lr. Omit it, or do not sweep optimizer.lr.")
    config.hydra.sweep.dir = escape_interpolation(str(directory))
    # Each job is composed again from the overrides.
    config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quote_value(str(directory))}")
    sweeper, name = _create_sweeper(loader, config, runner), config.hydra.job.config_name
    sweeper.context.callbacks.on_multirun_start(config=config, config_name=name)
    results = list(dict.fromkeys(sweeper.sweep()))
    sweeper.context.callbacks.on_multirun_end(config=config, config_name=name)
    return Sweep(directory, results, save_sweep_summary(directory, sweeper.metric))


def _create_sweeper(loader: ConfigLoader, config: DictConfig, runner: JobRunner) -> GridSweeper:
    if (target := config.hydra.sweeper._target_).endswith(".BasicSweeper"):
        return GridSweeper(loader, config, runner)
    if not target.startswith("fieldguide."):
        raise UserError(f"hydra/sweeper must be basic or fieldguide's optuna, not {target}.")
    if find_spec("optuna") is None:
        raise UserError('A search needs Optuna: run pip install ".[optuna]" in the clone.')
    options = resolve_config(config.hydra.sweeper)
    sweeper: GridSweeper = instantiate_target(options, "hydra.sweeper", loader, config, runner)
    return sweeper
