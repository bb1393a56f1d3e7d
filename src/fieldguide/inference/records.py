"""Predictions for unlabeled images."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fieldguide.csv_files import Cell, Row
from fieldguide.runs.records import get_prediction_columns, round_probabilities
from fieldguide.terminal import console

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_CLASSES = 10


@dataclass(frozen=True)
class ImagePrediction:
    """The prediction for one image. An unreadable file has only `path` and `error`."""

    path: str
    predicted: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @classmethod
    def from_probabilities(
        cls, path: str, classes: tuple[str, ...], probabilities: NDArray[np.float32]
    ) -> "ImagePrediction":
        """Return the prediction for `probabilities` of shape (class_count,)."""
        by_class = dict(zip(classes, round_probabilities(probabilities).tolist(), strict=True))
        best = classes[probabilities.argmax()]
        return cls(path, best, by_class[best], by_class)

    def to_cells(self, classes: tuple[str, ...]) -> list[Cell]:
        """Return a value for each CSV column."""
        probabilities = map(self.probabilities.get, classes)
        return [self.path, self.predicted, self.confidence, *probabilities, self.error]

    def to_row(self, classes: tuple[str, ...]) -> Row:
        """As `to_cells`, with the probabilities in one list, which `write_csv` formats faster."""
        if self.error:
            return self.to_cells(classes)
        probabilities = [self.probabilities[name] for name in classes]
        return self.path, self.predicted, self.confidence, probabilities, None

    def __str__(self) -> str:
        if self.error:
            return escape_unprintable(f"{self.path}  error: {self.error}")
        ranked = sorted(self.probabilities.items(), key=lambda item: -item[1])
        best, *others = (f"{name} {p:.1%}" for name, p in ranked[:_MAX_LISTED_CLASSES])
        if len(ranked) > _MAX_LISTED_CLASSES:
            others.append(f"{len(ranked) - _MAX_LISTED_CLASSES} more with --out")
        return escape_unprintable(f"{self.path}  {best}  ({', '.join(others)})")

    __rich__ = __str__


class PredictionList(list[ImagePrediction]):
    """An `ImagePrediction` for each image, in input order, and the run's `classes`."""

    def __init__(self, classes: tuple[str, ...], predictions: Iterable[ImagePrediction]) -> None:
        super().__init__(predictions)
        self.classes = classes

    @property
    def failed(self) -> int:
        """The number of unreadable images."""
        return sum(prediction.error is not None for prediction in self)

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """Shape (image_count, class_count), with NaN for an unreadable image."""
        rows = [[p.probabilities.get(name, np.nan) for name in self.classes] for p in self]
        return np.array(rows, np.float32).reshape(len(self), len(self.classes))

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with the columns of the CSV file."""
        import pandas as pd

        rows = [prediction.to_cells(self.classes) for prediction in self]
        return pd.DataFrame(rows, columns=get_prediction_columns(self.classes))

    def __rich__(self) -> str:
        return "\n".join(map(str, self))


def escape_unprintable(text: str) -> str:
    """Return `text` with escapes for what the console cannot encode, such as raw bytes."""
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)
