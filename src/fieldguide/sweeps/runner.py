"""The function that a launcher calls for each job of a sweep, in this process or in a worker."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fieldguide.config.job import Job
from fieldguide.pipeline.execution import describe_failure, execute_job, record_failure
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import PrunedError, RunStatus
from fieldguide.terminal import stderr_console


@dataclass(frozen=True)
class JobResult:
    """The result of one job of a sweep.

    Args:
        run: The job's directory.
        name: Its values of the swept keys, such as `model=cnn seed=0`.
        status: Finished, failed or pruned.
        failure: The cause, unless the job finished.
    """

    run: RunDirectory
    name: str
    status: RunStatus = RunStatus.FINISHED
    failure: str | None = None


@dataclass
class JobRunner:
    """Hydra's task function. It returns a failure as a result, so that the other jobs continue.

    Args:
        directory: The sweep's directory.
        swept_keys: The keys whose values name a job.
        prepare_process: Called before each job, in the process that runs it.
        logged_messages: Messages about the data that are not logged again.
    """

    directory: Path
    swept_keys: list[str]
    prepare_process: Callable[[], None] | None = None
    logged_messages: set[str] = field(default_factory=set)

    def __call__(self, config: DictConfig) -> JobResult:
        if self.prepare_process:
            self.prepare_process()
        hydra = HydraConfig.get()
        job, run = Job.from_hydra(config, hydra), RunDirectory(self.directory / hydra.sweep.subdir)
        name = self.format_job_name(job) or "The job"
        try:
            was_trained = execute_job(job, run, self.logged_messages)
        except Exception as error:
            record_failure(run, error)
            status = RunStatus.PRUNED if isinstance(error, PrunedError) else RunStatus.FAILED
            stderr_console.print(f"{name}: {status}. {describe_failure(error)}")
            return JobResult(run, name, status, describe_failure(error))
        finally:
            gc.collect()  # a Trainer and its model form a reference cycle
        metrics = run.metrics()
        score = "" if metrics.val.accuracy is None else f"validation {metrics.val.accuracy:.1%}, "
        duration = f"{metrics.seconds.total:.1f} s" if was_trained else "already finished"
        stderr_console.print(f"{name}: {score}{duration}")
        return JobResult(run, name)

    def format_job_name(self, job: Job) -> str:
        """Return the values that `job` has for the swept keys, as `key=value` pairs."""
        return " ".join(f"{k}={_format_value(k, job.get_value(k))}" for k in self.swept_keys)


def _format_value(key: str, value: Any) -> str:
    if key == "data.path":
        return Path(str(value)).name
    return f"{value:.4g}" if isinstance(value, float) else str(value)
