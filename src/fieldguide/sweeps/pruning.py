"""Stops a trial of a search when Optuna's pruner rejects its validation curve."""

import math
from dataclasses import dataclass

import optuna
from lightning import Callback, LightningModule, Trainer

from fieldguide.runs.records import PrunedError
from fieldguide.sweeps.search import open_storage


@dataclass(eq=False)
class PruningCallback(Callback):
    """Reports a validation metric to the study, and raises PrunedError if the trial is pruned.

    Args:
        journal_path: The study's storage.
        study_name: The study in that storage.
        trial_number: The trial in that study.
        metric: The name of the metric, without `val/`.
        pruner: Compares the trial with the others.
    """

    journal_path: str
    study_name: str
    trial_number: int
    metric: str
    pruner: optuna.pruners.BasePruner

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        epoch = trainer.current_epoch + 1
        if not math.isfinite(value := float(trainer.callback_metrics[f"val/{self.metric}"])):
            return
        should_prune = trainer.is_global_zero and self._report_value(epoch, value)
        # Pruning after the last epoch would save no time.
        if trainer.strategy.broadcast(should_prune) and epoch != trainer.max_epochs:
            raise PrunedError(f"Validation {self.metric} was {value:.4f} after epoch {epoch}.")

    def _report_value(self, epoch: int, value: float) -> bool:
        """Store the intermediate value, and return whether to prune the trial."""
        storage = open_storage(self.journal_path)
        study = optuna.load_study(study_name=self.study_name, storage=storage, pruner=self.pruner)
        study_id = storage.get_study_id_from_name(self.study_name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, self.trial_number)
        storage.set_trial_intermediate_value(trial_id, epoch, value)
        return self.pruner.prune(study, storage.get_trial(trial_id))
