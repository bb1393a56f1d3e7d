"""An Optuna search that optimizes a validation metric, in a resumable study on disk."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import optuna
from filelock import FileLock, Timeout
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna import distributions
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from fieldguide.config.arguments import format_keyword_override
from fieldguide.config.compose import get_first_value
from fieldguide.errors import UserError
from fieldguide.instantiate import instantiate_target
from fieldguide.runs.records import RunStatus
from fieldguide.sweeps.runner import JobResult
from fieldguide.sweeps.sweeper import GridSweeper
from fieldguide.terminal import format_shell_path, stderr_console

_ACCURACY_METRICS = ("accuracy", "balanced_accuracy", "macro_f1")
"""The pruner follows accuracy for all of these."""
_UNSEARCHABLE_KEYS = ("seed", "data.fold", "data.folds", "data.split_seed")


def open_storage(path: str) -> JournalStorage:
    """Return the journal at `path`. Unlike SQLite, it is safe on a network file system."""
    return JournalStorage(JournalFileBackend(path))


class OptunaSweeper(GridSweeper):
    """Samples jobs from the swept values.

    Args:
        arguments: Those of GridSweeper.
        n_trials: The size of the study, not counting retries of failed trials.
        n_jobs: The number of trials that the launcher gets at once.
        metric: A built-in validation metric, or a name under the config's `metrics`.
        sampler: The config of an Optuna sampler.
        pruner: The config of an Optuna pruner, or None.
        params: Part of the search space. `parse_sweep_overrides` reads it from the config.
    """

    def __init__(
        self,
        *arguments: Any,
        n_trials: int,
        n_jobs: int,
        metric: str,
        sampler: dict[str, Any],
        pruner: dict[str, Any] | None,
        params: dict[str, str] | None,
    ) -> None:
        super().__init__(*arguments)
        if metric not in (known := [*_ACCURACY_METRICS, "loss", *self.config.metrics]):
            raise UserError(f"hydra.sweeper.metric is a validation metric: {', '.join(known)}.")
        if not all(isinstance(count, int) and count > 0 for count in (n_trials, n_jobs)):
            raise UserError("hydra.sweeper.n_trials and n_jobs must be 1 or more.")
        self.n_trials, self.n_jobs, self.metric = n_trials, n_jobs, metric
        self.sampler, self.pruner = sampler, pruner
        self.journal_path = str(self.directory / "optuna.journal")
        self._finished: list[tuple[float, float, dict[str, Any]]] = []
        """The validation metric, validation loss and parameters of each finished trial."""

    def sweep(self) -> list[JobResult]:
        """Run or resume the search, and return a result for each trial."""
        swept = (override for override in self.overrides if override.is_sweep_override())
        space = _create_search_space(sorted(swept, key=lambda override: override.key_or_group))
        job, _ = self.compose_job(list(map(get_first_value, self.overrides)))
        # A search with another config gets its own study in the same journal.
        identity = repr((job.compute_identity(), space, self.metric))
        name = hashlib.sha256(identity.encode()).hexdigest()[:10]
        direction = self._get_direction(job.config["metrics"])
        self.directory.mkdir(parents=True, exist_ok=True)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with FileLock(self.directory / ".search.lock", blocking=False):
                storage = open_storage(self.journal_path)
                study = optuna.create_study(
                    study_name=name, storage=storage, direction=direction, load_if_exists=True
                )
                return self._run_study(study, space)
        except Timeout:
            raise UserError(f"Another search is running in {self.directory}.") from None
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _get_direction(self, metrics: dict[str, Any]) -> Literal["minimize", "maximize"]:
        if self.metric not in metrics:
            return "minimize" if self.metric == "loss" else "maximize"
        # Only an instance has the direction, which does not depend on the number of classes.
        config, key = metrics[self.metric], f"metrics.{self.metric}"
        metric = instantiate_target(config, key, num_classes=1000, task="multiclass")
        return "minimize" if getattr(metric, "higher_is_better", None) is False else "maximize"

    def _run_study(
        self, study: optuna.Study, space: dict[str, BaseDistribution]
    ) -> list[JobResult]:
        stderr_console.print(f"{self.n_trials} trials in {format_shell_path(self.directory)}")
        total_count = self.n_trials + _retry_failures(study, space)
        # Finished trials cost only a check that their data is unchanged; interrupted ones resume.
        earlier = study.get_trials(states=(TrialState.COMPLETE, TrialState.RUNNING))
        results = self._run_trials(study, earlier) if earlier else []
        while (count := len(study.trials)) < total_count:
            # With one seed for the whole study, a resumed search would repeat its first trials.
            seed = self.sampler.get("seed")
            offset = {} if seed is None else {"seed": seed + count}
            study.sampler = instantiate_target(self.sampler | offset, "sampler")
            for _ in range(min(self.n_jobs, total_count - count)):
                study.ask(space)
            results += self._run_trials(study, study.trials[count:])
        if self._finished:
            # As in the table, the validation loss breaks ties.
            tied = [(loss, p) for value, loss, p in self._finished if value == study.best_value]
            _, params = min(tied, key=lambda trial: trial[0])
            best = " ".join(f"{key}={value}" for key, value in params.items())
            stderr_console.print(
                f"Best on validation ({self.metric} {study.best_value:.4f}): {best}"
            )
        return results

    def _run_trials(self, study: optuna.Study, trials: Sequence[FrozenTrial]) -> list[JobResult]:
        results = self.launch([self._create_overrides(study, trial) for trial in trials])
        for trial, result in zip(trials, results, strict=True):
            if result.status is not RunStatus.FINISHED:
                if trial.state is TrialState.COMPLETE:
                    raise UserError(f"The search cannot continue. {result.failure}")
                is_pruned = result.status is RunStatus.PRUNED
                study.tell(trial.number, state=TrialState.PRUNED if is_pruned else TrialState.FAIL)
                continue
            metrics = result.run.metrics().val
            if metrics.loss is None:
                raise UserError("A search needs validation images. Raise data.val_fraction.")
            self._finished.append((getattr(metrics, self.metric), metrics.loss, trial.params))
            study.tell(trial.number, getattr(metrics, self.metric), skip_if_finished=True)
        return results

    def _create_overrides(self, study: optuna.Study, trial: FrozenTrial) -> list[str]:
        overrides = [str(o.input_line) for o in self.overrides if not o.is_sweep_override()]
        overrides += [f"{key}={value}" for key, value in trial.params.items()]
        if self.pruner is not None:
            callback = {
                "_target_": "fieldguide.sweeps.pruning.PruningCallback",
                "journal_path": self.journal_path,
                "study_name": study.study_name,
                "trial_number": trial.number,
                "metric": "accuracy" if self.metric in _ACCURACY_METRICS else self.metric,
                "pruner": self.pruner,
            }
            overrides.append(format_keyword_override("+trial", callback))
        return overrides


def _retry_failures(study: optuna.Study, space: dict[str, BaseDistribution]) -> int:
    """Enqueue each failed trial again, and return the number of retries in the study."""
    retried = {trial.user_attrs.get("retry_of") for trial in study.trials}
    for trial in study.get_trials(states=(TrialState.FAIL,)):
        if trial.number not in retried:
            study.enqueue_trial(trial.params, {"retry_of": trial.number})
            study.ask(space)
    return sum("retry_of" in trial.user_attrs for trial in study.trials)


def _create_search_space(swept: Sequence[Override]) -> dict[str, BaseDistribution]:
    if not swept:
        raise UserError(
            "A search needs a search space, such as 'optimizer.lr=tag(log,interval(1e-4,1))'."
        )
    for override in swept:
        if override.key_or_group in _UNSEARCHABLE_KEYS:
            raise UserError(
                f"A search over {override.key_or_group} would optimize noise. Give it one value, "
                "as in seed=0 or data.fold=0, and repeat the best config over seeds or folds."
            )
    return {override.get_key_element(): _create_distribution(override) for override in swept}


def _create_distribution(override: Override) -> BaseDistribution:
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        log = "log" in sweep.tags
        assert sweep.start is not None
        assert sweep.end is not None
        try:
            if isinstance(sweep.start, int) and isinstance(sweep.end, int):
                return distributions.IntDistribution(sweep.start, sweep.end, log=log)
            return distributions.FloatDistribution(sweep.start, sweep.end, log=log)
        except ValueError as error:
            raise UserError(f"Invalid search space {override.input_line}: {error}") from error
    if isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range) and steps:
        return distributions.IntDistribution(min(steps), max(steps), step=abs(steps.step))
    return distributions.CategoricalDistribution(list(override.sweep_string_iterator()))
