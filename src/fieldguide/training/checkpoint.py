"""The state that a run keeps across epochs: its history, its best weights and its checkpoint."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from fieldguide.errors import UserError
from fieldguide.models.serialization import migrate_state_dict
from fieldguide.runs.records import EpochRecord
from fieldguide.tasks.classification import ClassificationTask
from fieldguide.training.checkpoint_io import AtomicCheckpointIO

_WORK_PER_SAVE = 30
"""A save can take as long as a short epoch, so the next one waits for this multiple of it."""
_MAX_SAVE_INTERVAL_SECONDS = 10
_STATE_KEYS = ("best_rank", "best_epoch", "best_weights", "stopped", "is_validated")


class ResumeCheckpoint(Checkpoint):
    """Saves everything in one file between epochs, so that a kill at any moment leaves it intact.

    ModelCheckpoint keeps the best weights in a second file, which can get out of step with the
    first, and rewrites `last.ckpt` only on a new best.

    Args:
        path: The checkpoint file.
        keep: Whether `restore_kept_weights` loads the `best` weights or the `last`.
        monitor: The name of the validation metric that ranks weights. The loss breaks ties.
        patience: Stop after this many epochs without a new best.
    """

    def __init__(
        self, path: Path, keep: Literal["best", "last"], monitor: str, patience: int | None
    ) -> None:
        self.path, self.keep, self.monitor, self.patience = path, keep, monitor, patience
        self.history: list[EpochRecord] = []
        self.best_rank, self.best_epoch = [math.inf], 0
        self.best_weights: dict[str, Tensor] = {}
        self.stopped, self.global_step = False, 0
        self.is_validated = False
        """Whether the final weights are those of the last validation."""
        self._validated_weights: dict[str, Tensor] = {}
        self._epoch_metrics: dict[str, float] = {}
        self._epoch_start, self._next_save, self._is_saving = 0.0, -math.inf, False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.should_stop = self.stopped

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._epoch_start, self._epoch_metrics = time.perf_counter(), {}
        self._learning_rate = float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        # A Checkpoint runs after the other callbacks, so weight averaging has swapped its weights
        # in. It swaps them out again before any metric is known.
        if not trainer.sanity_checking:
            self._validated_weights = _copy_trainable_state(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            epoch = trainer.current_epoch + 1
            self._rank_weights(pl_module, trainer.callback_metrics, epoch)
            trainer.should_stop |= epoch - self.best_epoch >= (self.patience or math.inf)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        logged = trainer.callback_metrics
        if "train/loss" not in logged:
            raise UserError("The task logged no train/loss. Call super().on_train_epoch_end().")
        record = EpochRecord(
            epoch=trainer.current_epoch + 1,
            train_loss=float(logged["train/loss"]),
            train_accuracy=float(logged["train/accuracy"]),
            val_loss=self._epoch_metrics.get("loss"),
            val_accuracy=self._epoch_metrics.get("accuracy"),
            learning_rate=self._learning_rate,
            seconds=time.perf_counter() - self._epoch_start,
        )
        if not math.isfinite(record.train_loss + (record.val_loss or 0)):
            raise UserError(
                f"The loss became NaN or infinite in epoch {record.epoch}. Lower optimizer.lr."
            )
        self.history.append(record)
        self.stopped = trainer.should_stop
        is_last = record.epoch == trainer.max_epochs or trainer.global_step == trainer.max_steps
        # The processes of DDP save together, so one clock decides. After the last epoch, other
        # callbacks may still replace the weights.
        is_due = trainer.strategy.broadcast(time.perf_counter() >= self._next_save)
        if is_due and not (is_last or self.stopped):
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        validated, final = self._validated_weights, pl_module.state_dict()
        self.is_validated = bool(validated) and all(
            torch.equal(value, final[key].cpu()) for key, value in validated.items()
        )
        self._save_checkpoint(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_saving:  # A ModelCheckpoint of the user's stays complete.
            frozen, checkpoint["omits_frozen_state"] = pl_module.get_frozen_state(), True
            for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
                checkpoint[key] = {k: v for k, v in checkpoint[key].items() if k not in frozen}

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in _STATE_KEYS}
        return {**state, "history": [tuple(record) for record in self.history]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key in _STATE_KEYS:
            setattr(self, key, state_dict[key])
        self.history = [EpochRecord(*record) for record in state_dict["history"]]

    def restore_final_weights(self, task: ClassificationTask) -> None:
        """Load the end of the training from the file, which another process may have written."""
        checkpoint = AtomicCheckpointIO().load_checkpoint(self.path)
        self.load_state_dict(checkpoint["callbacks"][self.state_key])
        self.global_step = checkpoint["global_step"]
        task.on_load_checkpoint(checkpoint)
        task.load_state_dict(checkpoint["state_dict"])

    def add_final_validation(self, task: ClassificationTask, logged: Mapping[str, Any]) -> None:
        """Rank the weights of `task`, which changed after the last validation, by `logged`."""
        self._validated_weights = _copy_trainable_state(task)
        self._rank_weights(task, logged, self.history[-1].epoch)
        loss, accuracy = self._epoch_metrics["loss"], self._epoch_metrics["accuracy"]
        self.history[-1] = self.history[-1]._replace(val_loss=loss, val_accuracy=accuracy)

    def restore_kept_weights(self, task: ClassificationTask) -> int:
        """Replace the final weights by the best, if those are kept. Return their epoch, from 1."""
        if not self.best_weights:
            return self.history[-1].epoch
        task.load_state_dict(task.get_frozen_state() | self.best_weights)
        return self.best_epoch

    def _rank_weights(
        self, task: ClassificationTask, logged: Mapping[str, Any], epoch: int
    ) -> None:
        names = {"loss", "accuracy", self.monitor}
        self._epoch_metrics = metrics = {name: float(logged[f"val/{name}"]) for name in names}
        rank = [metrics["loss"]]
        if self.monitor != "loss":
            metric = dict(task.val_metrics.user_metrics.items()).get(self.monitor)
            is_minimized = metric is not None and metric.higher_is_better is False
            rank.insert(0, metrics[self.monitor] * (1 if is_minimized else -1))
        if rank < self.best_rank:
            self.best_rank, self.best_epoch = rank, epoch
            self.best_weights = self._validated_weights if self.keep == "best" else {}

    def _save_checkpoint(self, trainer: Trainer) -> None:
        start, self._is_saving = time.perf_counter(), True
        trainer.save_checkpoint(self.path, weights_only=False)
        end, self._is_saving = time.perf_counter(), False
        self._next_save = end + min(_WORK_PER_SAVE * (end - start), _MAX_SAVE_INTERVAL_SECONDS)


def migrate_checkpoint(path: Path, task: ClassificationTask) -> None:
    """Rewrite the checkpoint at `path` in the current form, if run format 1 wrote it."""
    checkpoint = AtomicCheckpointIO().load_checkpoint(path)
    if state := checkpoint["callbacks"].pop("Progress", None):
        state["best_weights"] = migrate_state_dict(state["best_weights"], task)
        checkpoint["callbacks"]["ResumeCheckpoint"] = state | {"is_validated": False}
        checkpoint["state_dict"] = migrate_state_dict(checkpoint["state_dict"], task)
        checkpoint |= {"learning_rate": checkpoint.pop("lr"), "omits_frozen_state": True}
        AtomicCheckpointIO().save_checkpoint(checkpoint, path)


def _copy_trainable_state(task: ClassificationTask) -> dict[str, Tensor]:
    frozen, state = task.get_frozen_state(), task.state_dict()
    return {key: value.to("cpu", copy=True) for key, value in state.items() if key not in frozen}
