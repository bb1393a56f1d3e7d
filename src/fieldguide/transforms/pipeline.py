"""The list of steps in `augment.steps`, run in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fieldguide.errors import UserError, suggest_name
from fieldguide.instantiate import (
    StepConfig,
    call_with_user_arguments,
    instantiate_target,
    parse_step,
)
from fieldguide.transforms.color import ColorJitter, Erase
from fieldguide.transforms.geometry import Flip, ResizedCrop, Rotate, Shift
from fieldguide.transforms.mixing import CutMix, Mix, MixUp

Step = Callable[[Tensor], Tensor] | Mix


@dataclass
class PerImageTransform:
    """Calls a transform on each image, since torchvision would sample once for the whole batch."""

    transform: Callable[[Tensor], Tensor]

    def __call__(self, images: Tensor) -> Tensor:
        # Some transforms, such as JPEG and Equalize, take only uint8.
        pixels = images.mul(255).round().to(torch.uint8)
        changed = torch.stack([self.transform(image) for image in pixels])
        return changed / 255 if changed.dtype == torch.uint8 else changed


def _create_torchvision_step(name: str, /, **options: Any) -> Step:
    return _create_target_step({"_target_": f"torchvision.transforms.v2.{name}", **options})


def _create_target_step(entry: Mapping[str, Any]) -> Step:
    transform = instantiate_target(entry, "augmentation")
    return transform if getattr(transform, "batched", False) else PerImageTransform(transform)


_STEPS: dict[str, Callable[..., Step]] = {
    "flip": Flip,
    "rotate": Rotate,
    "shift": Shift,
    "resized_crop": ResizedCrop,
    "color_jitter": ColorJitter,
    "erase": Erase,
    "mixup": MixUp,
    "cutmix": CutMix,
    "torchvision": _create_torchvision_step,
}


class Augmentation:
    """Runs `steps`, the entries of `augment.steps`, on whole batches.

    Args:
        steps: Names of steps with their options, or configs with a `_target_`.
        shape: The channels, height and width of an image, on which each step is tried.
        num_classes: The width of the soft targets that mixing produces.
    """

    def __init__(self, steps: Sequence[StepConfig], shape: Sequence[int], num_classes: int) -> None:
        self.num_classes = num_classes
        self.steps = [_check_step(_create_step(entry), entry, shape) for entry in steps]

    def __call__(self, images: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Any]:
        """Return augmented images (N, C, H, W), as floats from 0 to 1, and their targets.

        `images` are such floats, or uint8. Mixing turns `labels` (N,) into probabilities
        (N, num_classes), and is skipped without them.
        """
        images, targets = images / 255 if images.dtype == torch.uint8 else images, labels
        for step in self.steps:
            if not isinstance(step, Mix):
                images = step(images)
            elif targets is not None:
                if targets.ndim == 1:
                    targets = one_hot(targets, self.num_classes).float()
                images, targets = step(images, targets)
        return images, targets


def _create_step(entry: StepConfig) -> Step:
    if not isinstance(entry, str) and "_target_" in entry:
        return _create_target_step(entry)
    name, main, options = parse_step(entry, _STEPS, "augmentation")
    factory = _STEPS[name]
    if is_dataclass(factory):
        known = [field.name for field in fields(factory)]
        for option in options.keys() - known:
            raise UserError(
                f"The augmentation {name} has no option '{option}'.{suggest_name(option, known)} "
                f"It takes: {', '.join(known)}."
            )
    return call_with_user_arguments(f"augmentation {entry}", factory, *main, **options)


def _check_step(step: Step, entry: StepConfig, shape: Sequence[int]) -> Step:
    """Try the step now, so that a mistake shows before any training."""
    if isinstance(step, Mix):
        return step
    blank = torch.zeros(2, *shape)
    try:
        output_shape = step(blank).shape
    except Exception as error:
        raise UserError(f"The augmentation {entry} fails on an image tensor: {error}") from error
    if output_shape != blank.shape:
        raise UserError(
            f"The augmentation {entry} must keep the image's shape, {tuple(blank.shape[1:])}, "
            f"but gives {tuple(output_shape[1:])}. Set the size with data.size."
        )
    return step
