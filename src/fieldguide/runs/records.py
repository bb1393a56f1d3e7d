"""The records that a run directory stores."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fieldguide.data.config import SPLITS, Split
from fieldguide.errors import UserError
from fieldguide.metrics.records import ClassMetrics as ClassMetrics
from fieldguide.metrics.records import SplitMetrics as SplitMetrics

FORMAT = 2
"""The format that is written. Every earlier one is read too."""

PredictionSplit = Split | Literal["held_out"]
"""`held_out` is the training images, each predicted by a head that was fitted without it."""
PREDICTION_SPLITS: tuple[PredictionSplit, ...] = (*SPLITS, "held_out")


class RunStatus(StrEnum):
    """The state of a run directory. An unfinished run is running, or was interrupted."""

    FINISHED = auto()
    FAILED = auto()
    PRUNED = auto()
    UNFINISHED = auto()


class PrunedError(UserError):
    """A search stopped the job early. Its run gets the status `RunStatus.PRUNED`."""


class Parameters(BaseModel):
    """Parameter counts."""

    trainable: int
    total: int


class Seconds(BaseModel):
    """Wall-clock durations of the job, and of each epoch with its validation."""

    total: float
    epochs: list[float]


class Baseline(BaseModel):
    """The largest training class, and the test accuracy of always predicting it."""

    label: str
    accuracy: float | None


class Calibration(BaseModel):
    """The temperature fitted on validation, and the calibration error on the test images."""

    temperature: float
    error_before: float | None
    error_after: float | None


class RunMetrics(BaseModel):
    """The content of `metrics.json`."""

    format: int = FORMAT
    classes: list[str]
    parameters: Parameters
    seconds: Seconds
    kept_epoch: int
    """The epoch, counted from 1, whose weights were saved."""
    found_lr: float | None = None
    """The learning rate finder's result, which replaced `optimizer.lr`."""
    baseline: Baseline
    calibration: Calibration
    train: SplitMetrics
    val: SplitMetrics
    test: SplitMetrics


class RunMetadata(BaseModel):
    """The content of `run.json`: how the run was launched, and from which inputs."""

    arguments: list[str]
    """What follows `fieldguide train` to repeat this one job, without `out`."""
    choices: dict[str, str]
    """The option selected in each config group, such as {"model": "cnn"}."""
    data_fingerprint: str | None = None
    """None until the data has been read."""
    environment: dict[str, Any] = {}
    """Versions and hardware."""
    input_digests: dict[str, str] | None = None
    """Of the user's `code` and local `weights`, where the config names any. None in format 1."""
    git_commit: str | None = None
    """Of the working directory, with `-dirty` if tracked files were modified."""
    initial_format: int = 1
    """The format in which training started. A resumed run keeps that release's split and pixels."""


class EpochRecord(NamedTuple):
    """One epoch. Training metrics are running means under augmentation and dropout."""

    epoch: int
    train_loss: float
    train_accuracy: float
    val_loss: float | None
    val_accuracy: float | None
    learning_rate: float
    seconds: float


class SplitRow(NamedTuple):
    """One line of `split.csv`."""

    path: str
    label: str
    split: Split
    group: int
    """Equal for the images that must stay together: duplicates, and members of one group."""


class PredictionRecord(NamedTuple):
    """The saved model's prediction for one image."""

    path: str
    label: str
    predicted: str
    confidence: float


@dataclass(frozen=True)
class Predictions:
    """Of n images: `labels` has shape (n,), and `probabilities` (n, class_count)."""

    classes: tuple[str, ...]
    paths: list[str]
    labels: NDArray[np.int64]
    probabilities: NDArray[np.float32]

    def to_records(self) -> list[PredictionRecord]:
        """Return the most probable class of each image, with its probability."""
        columns = (
            self.labels,
            self.probabilities.argmax(1),
            round_probabilities(self.probabilities.max(1)),
        )
        rows = zip(self.paths, *(column.tolist() for column in columns), strict=True)
        return [
            PredictionRecord(path, self.classes[label], self.classes[best], confidence)
            for path, label, best, confidence in rows
        ]


def get_probability_columns(classes: tuple[str, ...]) -> list[str]:
    """Return a column name for each class. The prefix avoids a clash with `label`."""
    return [f"p_{name}" for name in classes]


def get_prediction_columns(classes: tuple[str, ...]) -> list[str]:
    """Return the header of the CSV file that `predict` writes."""
    return ["path", "predicted", "confidence", *get_probability_columns(classes), "error"]


def round_probabilities(probabilities: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return `probabilities` with seven significant digits, the precision of float32."""
    values = probabilities.astype(np.float64)
    scale = 10 ** (6 - np.floor(np.log10(values.clip(1e-45))))
    return np.asarray(np.rint(values * scale) / scale)
