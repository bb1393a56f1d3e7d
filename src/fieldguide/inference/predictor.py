"""Load a run's model and predict with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fieldguide.acceleration import hardware
from fieldguide.acceleration.apply import accelerate
from fieldguide.data.config import SPLITS
from fieldguide.errors import UserError
from fieldguide.inference.records import ImagePrediction, PredictionList
from fieldguide.inference.sources import Decoded, Images, StrPath, decode_ahead
from fieldguide.models.classifier import Classifier
from fieldguide.models.serialization import load_classifier
from fieldguide.runs.directory import RunDirectory, report_damage
from fieldguide.runs.provenance import may_have_edited_code

_MAX_CHECKED_IMAGES = 32
_BATCH_PIXELS = 32 * 160**2
"""On a CPU, larger batches are no faster, and take more memory."""


def load(run: StrPath, *, trust: bool = False, device: str = "auto") -> "Predictor":
    """Open the model of a finished run.

    Args:
        run: The run directory.
        trust: Allow a model whose code is outside fieldguide. If that code was edited, it must
            still reproduce the run's predictions.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        A predictor for any number of images.
    """
    run = RunDirectory.open(run)
    run.metrics()  # Refuses a format from a later release.
    classifier = load_classifier(run.verify(run.model_file), trust)
    predictor = Predictor(classifier, hardware.choose_device(device))
    if trust and may_have_edited_code(run):
        _check_reproduction(run, predictor)
    return predictor


def _check_reproduction(run: RunDirectory, predictor: "Predictor") -> None:
    """Compare the predictions for the run's lossless thumbnails with those that it recorded."""
    with report_damage(run):
        images = {path: Image.open(BytesIO(data)) for path, data in run.read_thumbnails().items()}
        records = (record for split in SPLITS for record in run.read_predictions(split))
        lossless = [r for r in records if r.path in images and images[r.path].format == "PNG"]
    expected = lossless[-_MAX_CHECKED_IMAGES:]
    actual = predictor.predict(images[record.path] for record in expected)
    tolerance = 2e-3 if predictor.classifier.card.precision == "32-true" else 5e-2
    if not all(
        abs(prediction.probabilities.get(record.predicted, np.nan) - record.confidence) <= tolerance
        for prediction, record in zip(actual, expected, strict=True)
    ):
        commit = run.read_metadata().git_commit
        raise UserError(
            f"The current code of {predictor.classifier.card.network['_target_']} does not "
            f"reproduce the predictions in {run.path}. Restore the code that it was trained with"
            f"{f' (git commit {commit})' if commit else ''}, or train a new run."
        )


class Predictor:
    """Computes calibrated probabilities with a trained classifier.

    Args:
        classifier: It is put in evaluation mode, frozen and moved to `device`, in place.
        device: Where the model runs.
    """

    def __init__(self, classifier: Classifier, device: torch.device) -> None:
        accelerate(classifier.eval())
        self.classifier = classifier.to(device).requires_grad_(False)
        self.device = device
        card = classifier.card
        self.classes, self.spec, self.temperature = card.classes, card.image, card.temperature
        native = hardware.choose_precision(device)
        self.precision = native if card.precision == native else "32-true"
        self.batch_size = min(64, max(1, _BATCH_PIXELS // self.spec.size**2))

    def predict(self, *images: Images, flip: bool = False) -> PredictionList:
        """Return a prediction for each image, in input order.

        Args:
            images: Files, directories, archives, PIL images, arrays of shape (height, width) or
                ([image_count,] height, width, channels), or nested iterables of those.
            flip: Average the logits of each image and its horizontal flip.
        """
        return PredictionList(self.classes, self.stream(*images, flip=flip))

    def stream(self, *images: Images, flip: bool = False) -> Iterator[ImagePrediction]:
        """As `predict`, but yield the predictions, in constant memory."""
        decoded = decode_ahead(images, self.spec, prefetch_count=2 * self.batch_size)
        batches = iter(lambda: list(islice(decoded, self.batch_size)), [])
        for predictions in map(partial(self._predict_batch, flip), batches):
            yield from predictions

    def _predict_batch(self, flip: bool, batch: list[tuple[str, Decoded]]) -> list[ImagePrediction]:
        readable = [pixels for _, pixels in batch if not isinstance(pixels, UserError)]
        probabilities = iter(
            self.compute_probabilities(np.stack(readable), flip) if readable else ()
        )
        return [
            ImagePrediction(name, error=getattr(decoded, "reason", str(decoded)))
            if isinstance(decoded, UserError)
            else ImagePrediction.from_probabilities(name, self.classes, next(probabilities))
            for name, decoded in batch
        ]

    def compute_probabilities(
        self, pixels: NDArray[np.uint8], flip: bool = False
    ) -> NDArray[np.float32]:
        """Map `pixels` (batch, size, size, channels) to probabilities (batch, class_count)."""
        return self.calibrate(self.compute_logits(pixels, flip))

    def compute_logits(self, pixels: NDArray[np.uint8], flip: bool = False) -> Tensor:
        """Map `pixels` (batch, size, size, channels) to logits (batch, class_count), on the CPU."""
        images = self.to_batch(pixels)
        with self.enter_inference_mode():
            logits: Tensor = self.classifier(images)
            if flip:
                logits = (logits + self.classifier(images.flip(3))) / 2
        return logits.cpu()

    def calibrate(self, logits: Tensor) -> NDArray[np.float32]:
        """Return the softmax of `logits` (batch, class_count) at the run's temperature."""
        return (logits.float() / self.temperature).softmax(1).cpu().numpy()

    def to_batch(self, pixels: NDArray[np.uint8]) -> Tensor:
        """Return `pixels` (batch, size, size, channels) on the device, with channels first."""
        return torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2)

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """Enter inference mode, and autocast to the predictor's precision."""
        with torch.inference_mode(), hardware.autocast(self.device, self.precision):
            yield

    def __repr__(self) -> str:
        return f"Predictor({len(self.classes)} classes, {self.spec.size} pixels, {self.device})"
