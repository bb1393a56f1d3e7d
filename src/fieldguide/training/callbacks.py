"""Small callbacks of `fieldguide train`."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from pydantic import Field, validate_call
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch import Tensor
from torchvision.utils import make_grid

from fieldguide.data.datamodule import Batch, to_channels_first

_MAX_LOGGED_IMAGES = 32


class EpochSeed(Callback):
    """Seeds dropout and augmentation from `seed` and the epoch, so that resuming is exact."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        entropy = [self.seed, trainer.current_epoch, trainer.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class TensorBoardExtras(Callback):
    """Logs the first batch, and with `is_restart` hides what was logged after the checkpoint."""

    def __init__(self, is_restart: bool) -> None:
        self.is_restart = is_restart

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.is_restart and trainer.is_global_zero:
            event = Event(step=trainer.global_step, session_log=SessionLog(status=SessionLog.START))
            for writer in get_summary_writers(trainer):
                writer.file_writer.add_event(event)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Batch, batch_idx: int
    ) -> None:
        if batch_idx or trainer.current_epoch or not trainer.is_global_zero:
            return
        images = batch.inputs[:_MAX_LOGGED_IMAGES]
        if images.ndim == 2 and batch.indices is not None:
            pixels = trainer.datamodule.dataset.pixels  # type: ignore[attr-defined]
            images = to_channels_first(pixels[batch.indices[:_MAX_LOGGED_IMAGES].numpy()])
        for writer in get_summary_writers(trainer):
            writer.add_image("training_batch", make_grid(images), 0)


def get_summary_writers(trainer: Trainer) -> list[Any]:
    """Return the SummaryWriter of each TensorBoardLogger of `trainer`."""
    return [each.experiment for each in trainer.loggers if isinstance(each, TensorBoardLogger)]


@validate_call
def create_ema(decay: Annotated[float, Field(ge=0, lt=1)] = 0.999) -> WeightAveraging:
    """Return an exponential moving average whose decay after n steps is at most (1+n)/(10+n).

    Without that warmup, the average of a short run would be mostly its initial weights.
    """
    return WeightAveraging(avg_fn=partial(_update_average, decay))


def _update_average(decay: float, average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    if not average.is_floating_point():
        return current
    return average.lerp(current, 1 - ((1 + count) / (10 + count)).clamp(max=decay))
