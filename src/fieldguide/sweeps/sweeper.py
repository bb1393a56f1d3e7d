"""The grid sweeper, which validates its jobs and assigns their directories before any starts."""

import os
import re
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from fieldguide.config.arguments import quote_value
from fieldguide.config.compose import get_task_overrides, set_hydra_runtime
from fieldguide.config.destination import check_outside_data
from fieldguide.config.hydra_adapter import BasicSweeper, Callbacks, UserConfigLoader
from fieldguide.config.job import Job
from fieldguide.errors import UserError
from fieldguide.interpolation import map_strings
from fieldguide.runs.directory import RunDirectory, report_damage
from fieldguide.sweeps.runner import JobResult, JobRunner
from fieldguide.terminal import format_shell_path, stderr_console

_MAX_NAME_LENGTH = 100
_OUTPUT_PLACEHOLDER = Path("JOB_DIRECTORY")
"""`${hydra:runtime.output_dir}` in a job's identity, on which the real directory depends."""


def parse_sweep_overrides(config: DictConfig, loader: ConfigLoader | None = None) -> list[Override]:
    """Return the sweeper's `params`, then the overrides of `config`; of equal keys, the last.

    `loader` lists the options for `glob`.
    """
    params = config.hydra.sweeper.get("params") or {}
    lines = [*(f"{k}={value}" for k, value in params.items()), *get_task_overrides(config.hydra)]
    overrides = OverridesParser.create(loader).parse_overrides(lines)
    return list({override.key_or_group: override for override in overrides}.values())


def get_swept_keys(config: DictConfig) -> list[str]:
    """Return the keys to which the overrides of `config` give several values."""
    return [o.key_or_group for o in parse_sweep_overrides(config) if o.is_sweep_override()]


class _CachingLoader(UserConfigLoader):
    """Composing takes a third of a second, so a serial launcher gets the planned configs."""

    cache: dict[tuple[str, ...], DictConfig]

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        cached = self.cache.pop(tuple(sweep_overrides), None)
        return cached or super().load_sweep_config(master_config, sweep_overrides)

    def __getstate__(self) -> dict[str, Any]:
        """Do not send the configs of all jobs to each worker."""
        return {**vars(self), "cache": {}}


class GridSweeper:
    """Runs every combination of the swept values, in place of Hydra's basic sweeper.

    Args:
        loader: Composes the jobs.
        config: The config of the first job, with the overrides of the whole sweep.
        runner: Runs each job.
    """

    metric = "accuracy"
    """The validation metric that selects the best job."""

    def __init__(self, loader: ConfigLoader, config: DictConfig, runner: JobRunner) -> None:
        self.loader = _CachingLoader(loader.get_search_path())
        self.loader.cache = {}
        self.config, self.runner, self.directory = config, runner, runner.directory
        self.context = HydraContext(self.loader, Callbacks(config))
        self.overrides = parse_sweep_overrides(config, loader)
        self._launched_count = 0
        self._checked_sources: set[tuple[Any, Any]] = set()
        # A directory's name ends in the job's identity as the release that wrote it computed it.
        self._stored_runs: dict[str, RunDirectory] = {}
        for run in map(RunDirectory, sorted(self.directory.glob("*-*"))):
            if run.exists() and run.config_file.exists():
                self._stored_runs[_compute_stored_identity(run)] = run

    def sweep(self) -> list[JobResult]:
        """Run the sweep, and return a result for each job."""
        for override in self.overrides:
            if override.is_interval_sweep():
                raise UserError(f"{override.input_line} is a search. Add hydra/sweeper=optuna.")
        batch_size = self.config.hydra.sweeper.max_batch_size
        batches = BasicSweeper.split_arguments(self.overrides, batch_size)
        job_count, path = sum(map(len, batches)), format_shell_path(self.directory)
        stderr_console.print(f"{job_count} job{'s' * (job_count != 1)} in {path}")
        return [result for batch in batches for result in self.launch(batch)]

    def compose_job(self, overrides: Sequence[str], index: int = 0) -> tuple[Job, DictConfig]:
        """Return the job with `overrides` and the number `index`, and its Hydra config."""
        config = self.loader.load_sweep_config(self.config, list(overrides))
        set_hydra_runtime(config, _OUTPUT_PLACEHOLDER, index)
        job = Job.from_hydra(config, config.hydra)
        if job.get_value("trainer.fast_dev_run"):
            raise UserError("trainer.fast_dev_run saves no results to sweep over. Omit it or -m.")
        launcher = config.hydra.runtime.choices["hydra/launcher"]
        devices = job.get_value("trainer.devices")
        is_distributed = len(devices) > 1 if isinstance(devices, list) else devices not in (1, None)
        if launcher in ("joblib", "ray") and is_distributed:
            raise UserError(
                f"hydra/launcher={launcher} runs one process for each job. Omit trainer.devices, "
                "or omit the launcher to run each job on all devices in turn."
            )
        # The check reads the label file, so it is made once for each source.
        if (source := (config.data.path, config.data.name)) not in self._checked_sources:
            check_outside_data(job.config["data"], self.directory)
            self._checked_sources.add(source)
        return job, config

    def launch(self, batch: Sequence[Sequence[str]]) -> list[JobResult]:
        """Return a result for each list of overrides in `batch`. Identical jobs run once."""
        jobs = [self.compose_job(o, index) for index, o in enumerate(batch, self._launched_count)]
        distinct: dict[str, list[str]] = {}
        for (job, config), overrides in zip(jobs, batch, strict=True):
            if (identity := job.compute_identity()) not in distinct:
                # Registered now, so that a table shows jobs that never started.
                job.register_run(run := self._locate_run(job))
                config.hydra.sweep.subdir = run.path.name
                subdir = f"hydra.sweep.subdir={quote_value(run.path.name)}"
                distinct[identity] = [*overrides, subdir]
                self.loader.cache[tuple(distinct[identity])] = config

        config = self.config.copy()
        launcher_name = config.hydra.runtime.choices["hydra/launcher"]
        if launcher_name == "joblib" and config.hydra.launcher.n_jobs == -1:
            # joblib divides the cores among its workers, also among those that have no job.
            config.hydra.launcher.n_jobs = min(len(distinct), os.cpu_count() or 1)
        if launcher_name == "ray":
            # The plugin would set a size, which Ray refuses when it joins a cluster.
            with open_dict(config):
                config.hydra.launcher.ray.init.setdefault("object_store_memory", None)
        launcher = Plugins.instance().instantiate_launcher(self.context, self.runner, config)
        returns = launcher.launch(list(distinct.values()), initial_job_idx=self._launched_count)
        self._launched_count += len(distinct)
        self.loader.cache.clear()
        results = dict(zip(distinct, (result.return_value for result in returns), strict=True))
        return [results[job.compute_identity()] for job, _ in jobs]

    def _locate_run(self, job: Job) -> RunDirectory:
        """Find the directory by identity, not by job number, so that a sweep may gain values."""
        identity = job.compute_identity()
        # Format 1 recorded no input digests, so its jobs match whatever the user's code is.
        for key in (identity, job.compute_identity(with_inputs=False)):
            if key in self._stored_runs:
                return self._stored_runs[key]
        name = self.runner.format_job_name(job).replace(" ", ",")
        stem = re.sub(r"[^\w.=,+-]+", "_", name, flags=re.ASCII)[-_MAX_NAME_LENGTH:].lstrip(".")
        # Another process may have registered the job, and a retry may have reused its name.
        new_paths = (self.directory / f"{stem or 'run'}{'_' * n}-{identity}" for n in count())
        runs = map(RunDirectory, chain(self.directory.glob(f"*-{identity}"), new_paths))
        return next(run for run in runs if run not in self._stored_runs.values())


def _compute_stored_identity(run: RunDirectory) -> str:
    with report_damage(run):
        paths = str(run.path), str(_OUTPUT_PLACEHOLDER)
        job = Job(map_strings(run.read_config(), lambda s: s.replace(*paths)), run.read_metadata())
    # A job that never trained may be retried with corrected code.
    return job.compute_identity(with_inputs=run.has_progress())
