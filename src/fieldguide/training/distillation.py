"""Knowledge distillation from a finished run."""

from typing import Annotated

import numpy as np
import torch
from pydantic import ConfigDict, Field, PositiveFloat, validate_call
from torch import Tensor
from torch.nn.functional import interpolate, kl_div
from torchvision.transforms.functional import rgb_to_grayscale

from fieldguide.data.dataset import PreparedDataset
from fieldguide.errors import UserError
from fieldguide.models.serialization import load_classifier
from fieldguide.runs.directory import RunDirectory
from fieldguide.tasks.losses import CrossEntropyLoss


class DistillationLoss(CrossEntropyLoss):
    """(1 - alpha) * cross-entropy + alpha * temperature^2 * KL(teacher || student).

    Args:
        teacher: A run directory. Its model sees the student's batch, resized to its own input.
        temperature: Divides the student's logits and the teacher's calibrated ones.
        alpha: The weight of the teacher's term.
        trust: Allow a teacher whose model imports code from outside fieldguide.
        weight: The class weights of the cross-entropy term, of shape (classes,).
        label_smoothing: Of the cross-entropy term.
    """

    requires_images = True

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    def __init__(
        self,
        teacher: object,
        temperature: PositiveFloat = 4.0,
        alpha: Annotated[float, Field(ge=0, le=1)] = 0.5,
        trust: bool = False,
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, label_smoothing)
        self.temperature, self.alpha = temperature, alpha
        self.run = run = RunDirectory.open(str(getattr(teacher, "path", teacher)))
        # In a tuple, the teacher is neither trained, nor averaged, nor saved in checkpoints.
        self._teacher = (load_classifier(run.verify(run.model_file), trust).requires_grad_(False),)

    def check_dataset(self, dataset: PreparedDataset) -> None:
        """Raise UserError if the teacher has other classes, or has seen the student's test set."""
        if (classes := self._teacher[0].card.classes) != dataset.classes:
            raise UserError(f"loss.teacher has the classes {classes}, not {dataset.classes}.")
        is_fitted = [row.split != "test" for row in self.run.read_split()]
        is_seen = np.isin(dataset.digests, self.run.read_fingerprints()[0][is_fitted])
        test_groups = dataset.groups[dataset.split_indices["test"]]
        if seen_count := np.isin(test_groups, dataset.groups[is_seen]).sum():
            raise UserError(
                f"loss.teacher={self.run.path} trained or validated on {seen_count:,} of this "
                "run's test images or their groups. Use the same data.split_seed and data.fold."
            )

    def forward(self, logits: Tensor, targets: Tensor, images: Tensor | None = None) -> Tensor:
        """`images` (N, C, H, W), from 0 to 1, are those from which `logits` were computed."""
        assert images is not None
        teacher = self._teacher[0].to(images.device)
        spec = teacher.card.image
        with torch.no_grad():
            if images.shape[-1] != spec.size:
                images = interpolate(images, spec.size, mode="bilinear", antialias=True)
            images = (
                rgb_to_grayscale(images) if spec.channels == 1 else images.expand(-1, 3, -1, -1)
            )
            expected = (teacher(images) / teacher.card.temperature / self.temperature).softmax(1)
        actual = (logits / self.temperature).log_softmax(1)
        divergence = kl_div(actual, expected, reduction="batchmean") * self.temperature**2
        return (1 - self.alpha) * super().forward(logits, targets) + self.alpha * divergence
