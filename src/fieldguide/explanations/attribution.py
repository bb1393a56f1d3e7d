"""The result of an explanation method for one image and one class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class LinearFit:
    """LIME's linear model of one class's probability."""

    segments: NDArray[np.int64]
    """The superpixel index (size, size) of each pixel of the model's input, or -1 for padding."""
    weights: NDArray[np.float64]
    """The increase in probability (superpixels,) when each superpixel is visible."""
    intercept: float
    r2: float
    top_superpixels: NDArray[np.intp]
    """The indices of the superpixels that are drawn, by descending absolute weight."""


@dataclass(frozen=True, eq=False)
class Attribution:
    """The contribution of each pixel to the predicted `probability` of the class `label`."""

    label: str
    probability: float
    heatmap: NDArray[np.float64]
    """Of shape (size, size), over the model's input. Negative values lower the probability."""
    fit: LinearFit | None = None
    """None for Grad-CAM."""
