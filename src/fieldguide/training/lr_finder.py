"""The learning-rate range test, and its plot."""

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from matplotlib.figure import Figure
from torch.optim.lr_scheduler import ExponentialLR

from fieldguide.data.datamodule import ImageDataModule
from fieldguide.errors import UserError
from fieldguide.tasks.classification import ClassificationTask
from fieldguide.terminal import stderr_console
from fieldguide.training.trainer import Hardware, build_trainer

_STEP_COUNT, _MIN_LR, _MAX_LR = 100, 1e-6, 1.0
_SMOOTHING, _DIVERGENCE_FACTOR = 0.98, 4
_WARMUP_STEPS = 10
"""Before these, the smoothed loss is too noisy."""
_SLOPE_STEPS = 10


class _LossRecorder(Callback):
    def __init__(self) -> None:
        self.losses: list[float] = []
        self._average = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        self._average = _SMOOTHING * self._average + (1 - _SMOOTHING) * float(outputs["loss"])
        self.losses.append(loss := self._average / (1 - _SMOOTHING ** (len(self.losses) + 1)))
        trainer.should_stop = math.isnan(loss) or loss > _DIVERGENCE_FACTOR * abs(min(self.losses))


def find_learning_rate(
    task: ClassificationTask, datamodule: ImageDataModule, hardware: Hardware, plot_path: Path
) -> float:
    """Train a copy of `task` at a rising learning rate, plot the loss, and return a suggestion.

    Lightning's tuner would give every parameter group the same learning rate.
    """
    probe, recorder = copy.deepcopy(task), _LossRecorder()
    growth = (_MAX_LR / _MIN_LR) ** (1 / _STEP_COUNT)
    probe.learning_rate, probe.scheduler_interval = _MIN_LR, "step"
    probe.scheduler_factory = partial(ExponentialLR, gamma=growth)
    arguments = {"max_epochs": -1, "max_steps": _STEP_COUNT, "limit_val_batches": 0}
    trainer = build_trainer(arguments, hardware.for_one_process(), [recorder])
    trainer.fit(probe, datamodule)
    learning_rates = [_MIN_LR * growth**step for step in range(len(recorder.losses))]
    suggestion = suggest_learning_rate(learning_rates, recorder.losses)

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(learning_rates[_WARMUP_STEPS:], recorder.losses[_WARMUP_STEPS:])
    axes.axvline(suggestion, color="tab:orange", label=f"suggested: {suggestion:.2g}")
    axes.set(xlabel="Learning rate", ylabel="Training loss (smoothed)")
    axes.legend(frameon=False)
    figure.savefig(plot_path, dpi=150)
    stderr_console.print(f"The finder suggests optimizer.lr={suggestion:.3g}: see {plot_path}")
    return suggestion


def suggest_learning_rate(learning_rates: list[float], losses: list[float]) -> float:
    """Return the learning rate of the steepest decrease, and at most a tenth of the best one.

    Lightning takes the slope against the learning rate itself, where noise at tiny ones dominates.
    """
    valid_losses = np.nan_to_num(losses[_WARMUP_STEPS:], nan=np.inf)
    lowest = int(valid_losses.argmin()) if len(valid_losses) else 0
    if lowest < _SLOPE_STEPS:
        raise UserError("The learning-rate finder saw no fall in the loss. Set optimizer.lr.")
    decreases = valid_losses[: lowest + 1 - _SLOPE_STEPS] - valid_losses[_SLOPE_STEPS : lowest + 1]
    steepest = int(decreases.argmax()) + _SLOPE_STEPS // 2
    return min(
        learning_rates[_WARMUP_STEPS + steepest], learning_rates[_WARMUP_STEPS + lowest] / 10
    )
