"""The metrics of a split and of a class, as a run stores them."""

from typing import NamedTuple

from pydantic import BaseModel


class SplitMetrics(BaseModel, extra="allow"):
    """Fractions from 0 to 1, and the cross-entropy. A split with no images has no metrics.

    The user's own metrics are extra fields.
    """

    n: int
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    loss: float | None = None
    group_count: int | None = None
    """The number of independent sample groups. This field and those below are None in format 1."""
    accuracy_interval: tuple[float, float] | None = None
    auroc: float | None = None
    average_precision: float | None = None
    mcc: float | None = None
    ece: float | None = None
    top5_accuracy: float | None = None


class ClassMetrics(NamedTuple):
    """A class with no images has no metrics; one that is never predicted has no precision."""

    label: str
    support: int
    accuracy: float | None
    precision: float | None
    f1: float | None
