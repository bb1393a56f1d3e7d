"""The whole config of a run, typed."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from fieldguide.data.config import DataConfig
from fieldguide.validation import StrictModel


class FitConfig(StrictModel):
    keep: Literal["best", "last"] = "best"
    monitor: str = "loss"
    patience: PositiveInt | None = None
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    find_lr: bool = False


class AugmentConfig(StrictModel):
    steps: list[str | dict[str, Any]]


class RunConfig(StrictModel):
    seed: int = Field(ge=0, lt=2**63)
    note: str | None = None
    published: str | None = None
    accelerate: bool | list[str]
    data: DataConfig
    model: dict[str, Any]
    task: dict[str, Any]
    loss: dict[str, Any]
    metrics: dict[str, dict[str, Any]]
    augment: AugmentConfig
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    callbacks: dict[str, dict[str, Any] | None]
    logger: dict[str, Any]
    fit: FitConfig
    trainer: dict[str, Any]
    trial: dict[str, Any] | None = None
    """A callback that a sweeper adds to observe the job."""
