"""One image under repeated augmentation, by the code that training runs."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fieldguide.data.datamodule import to_channels_first
from fieldguide.data.dataset import PreparedDataset
from fieldguide.instantiate import StepConfig
from fieldguide.reports.thumbnails import encode_image
from fieldguide.transforms import Augmentation

_PREVIEW_COUNT, _BATCH_SIZE = 11, 4


def sample_augmentations(
    dataset: PreparedDataset, steps: Sequence[StepConfig], indices: NDArray[np.int64], seed: int
) -> Iterator[tuple[bytes, str]]:
    """Yield augmented versions of one image as PNG, each with its soft target if a step mixes.

    Args:
        dataset: The source of the images.
        steps: The augmentation config.
        indices: Of shape (images,). The first is augmented, and mixing steps blend in the others.
        seed: The random seed.
    """
    batches = np.resize(indices[1:], (_PREVIEW_COUNT, _BATCH_SIZE))
    batches[:, 0] = indices[0]
    inputs = to_channels_first(dataset.pixels[batches.ravel()])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        shape = (dataset.spec.channels, dataset.spec.size, dataset.spec.size)
        augment = Augmentation(steps, shape, len(dataset.classes))
        images, targets = augment(inputs, torch.from_numpy(dataset.labels[batches.ravel()]))
    for image, target in zip(images[::_BATCH_SIZE], targets[::_BATCH_SIZE], strict=True):
        pixels = image.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).numpy()
        weights = zip(target.tolist(), dataset.classes, strict=True) if target.ndim else ()
        terms = (f"{x:.0%} {name}" for x, name in sorted(weights, reverse=True) if x > 0.005)
        yield encode_image(pixels, lossless=True), ", ".join(terms)
