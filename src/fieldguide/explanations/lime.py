"""LIME: mask superpixels at random, and fit a linear model to the predicted probabilities."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from skimage.segmentation import slic

from fieldguide.acceleration.masking import BoolArray, compute_masked_logits
from fieldguide.data.images.decode import Box
from fieldguide.explanations.attribution import LinearFit
from fieldguide.inference.predictor import Predictor
from fieldguide.terminal import stderr_console
from fieldguide.validation import StrictModel

MaskFill = Literal["grey", "black", "white", "mean"]

_FILL_VALUES = {"grey": 128, "black": 0, "white": 255}
# Those of the `lime` package, so that the weights are comparable with its weights.
_KERNEL_WIDTH = 0.25
_RIDGE_PENALTY = 1.0


class LimeConfig(StrictModel):
    """LIME's options, as `explain` documents them."""

    samples: int = Field(default=1000, ge=10)
    superpixels: int = Field(default=50, ge=2, le=1000)
    compactness: float = Field(default=10, gt=0, allow_inf_nan=False)
    features: int = Field(default=10, ge=1)
    hide: MaskFill = "grey"
    """A superpixel's mean color would not mask a uniformly colored object."""
    seed: int = Field(default=0, ge=0)


def fit_lime(
    predictor: Predictor,
    pixels: NDArray[np.uint8],
    box: Box,
    labels: Sequence[int],
    config: LimeConfig,
) -> list[LinearFit]:
    """Fit a linear model of each label's probability to the visibility of the superpixels.

    Args:
        predictor: The model.
        pixels: Its input, of shape (size, size, channels).
        box: The bounds of the image in `pixels`. The padding outside it is never masked.
        labels: Class indices.
        config: The options.

    Returns:
        A fit for each of `labels`.
    """
    segments = _segment_image(pixels, box, config)
    superpixel_count = segments.max() + 1
    if config.samples < 3 * superpixel_count:
        stderr_console.print(
            f"{config.samples} samples are too few for {superpixel_count} superpixels: the weights "
            "will be noisy and R² too high. Raise --samples or lower --superpixels."
        )
    masks = np.random.default_rng(config.seed).random((config.samples, superpixel_count)) < 0.5
    masks[0] = True
    filled = pixels.copy()
    for region in (segments == index for index in range(superpixel_count)):
        filled[region] = _FILL_VALUES.get(config.hide, pixels[region].mean(0))
    images, batch_size = predictor.to_batch(np.stack([filled, pixels])), predictor.batch_size
    with predictor.enter_inference_mode():
        logits = compute_masked_logits(predictor.classifier, images, segments, masks, batch_size)
    probabilities = predictor.calibrate(logits).astype(np.float64)
    return [
        LinearFit(segments, weights, intercept, r2, np.argsort(-abs(weights))[: config.features])
        for weights, intercept, r2 in (_fit_ridge(masks, probabilities[:, n]) for n in labels)
    ]


def _segment_image(pixels: NDArray[np.uint8], box: Box, config: LimeConfig) -> NDArray[np.int64]:
    region = np.s_[max(0, box.top) : box.bottom, max(0, box.left) : box.right]
    # SLIC's compactness has its usual scale only for color images.
    rgb = pixels[region].repeat(3 // pixels.shape[2], axis=2)
    segments = np.full(pixels.shape[:2], -1)
    # Without smoothing, a noisy image yields small fragments that merge into one superpixel.
    segments[region] = slic(rgb, config.superpixels, config.compactness, sigma=1, start_label=0)
    return segments


def _fit_ridge(
    masks: BoolArray, target: NDArray[np.float64]
) -> tuple[NDArray[np.float64], float, float]:
    """Return weights, intercept and R². Samples with more visible superpixels weigh more."""
    # Importing scikit-learn's Ridge takes longer than LIME takes on a small model.
    cosine_distance = 1 - np.sqrt(masks.mean(1))
    sample_weights = np.exp(-((cosine_distance / _KERNEL_WIDTH) ** 2) / 2)
    mean_mask, mean_target = (np.average(each, 0, sample_weights) for each in (masks, target))
    x, y = masks - mean_mask, target - mean_target
    weighted = x.T * sample_weights
    weights = np.linalg.solve(weighted @ x + _RIDGE_PENALTY * np.eye(x.shape[1]), weighted @ y)
    residual, total = sample_weights @ (y - x @ weights) ** 2, sample_weights @ y**2
    r2 = 1 - residual / total if np.ptp(target) else 0.0
    return weights, float(mean_target - mean_mask @ weights), float(r2)
