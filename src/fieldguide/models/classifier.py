"""A network with everything it needs to go from pixels to logits."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldguide.data.images.spec import ImageSpec
from fieldguide.errors import UserError
from fieldguide.instantiate import import_target, instantiate_target
from fieldguide.models.protocols import HasEncoder, HasNormalization
from fieldguide.validation import StrictModel


class ModelCard(StrictModel):
    """The metadata that is saved beside the weights."""

    classes: tuple[str, ...] = Field(min_length=1)
    image: ImageSpec
    network: dict[str, Any]
    """The `model` section of the config."""
    precision: str = "32-true"
    """The precision in which the run's metrics were computed."""
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """Calibrated probabilities are the softmax of the logits divided by this."""


class Classifier(nn.Module):
    """Normalizes images and runs a network. Training, scoring and prediction all go through it.

    Args:
        network: Maps images (N, C, H, W) to logits (N, classes), to a tuple that starts with
            them, or to a mapping with the key `logits`.
        pixel_range: The values of black and white, unless the network has its own normalization.
    """

    scale: Tensor
    shift: Tensor
    card: ModelCard
    """Set by `from_card`."""

    def __init__(self, network: nn.Module, pixel_range: tuple[float, float] = (0, 1)) -> None:
        super().__init__()
        self.network = network
        low, high = map(float, pixel_range)
        scale, shift = torch.tensor([high - low]), torch.tensor([low])
        if isinstance(network, HasNormalization):
            mean, std = map(torch.tensor, network.get_normalization())
            scale, shift = 1 / std, -mean * (1 / std)
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))
        self.has_encoder = isinstance(network, HasEncoder) and hasattr(network, "head")
        # A user's module may `view` its activations, or keep a batch's values on itself.
        self.supports_acceleration: bool = getattr(network, "supports_acceleration", False)
        self.is_channels_last = False

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        """Build the network that `card` describes, with initial weights."""
        config = dict(card.network)
        pixel_range = config.pop("pixel_range", (0, 1))
        try:
            low, high = map(float, pixel_range)
        except (TypeError, ValueError):
            raise UserError(
                f"model.pixel_range is a pair such as [-1,1], not {pixel_range}."
            ) from None
        classifier = cls(_build_network(config, card), (low, high))
        classifier.card = card
        return classifier

    @property
    def layout(self) -> torch.memory_format:
        """The memory format of the network's input. It is stored as a flag, to be picklable."""
        return torch.channels_last if self.is_channels_last else torch.contiguous_format

    @layout.setter
    def layout(self, layout: torch.memory_format) -> None:
        self.is_channels_last = layout == torch.channels_last

    @property
    def head(self) -> nn.Module:
        """The submodule that maps features to the output, if `has_encoder`."""
        return self.network.get_submodule("head")

    @property
    def has_frozen_encoder(self) -> bool:
        """Whether the features of an image stay the same throughout training."""
        if not self.has_encoder:
            return False
        trainable = {parameter for parameter in self.parameters() if parameter.requires_grad}
        return trainable <= set(self.head.parameters())

    def normalize(self, images: Tensor) -> Tensor:
        """Map images (N, C, H, W), uint8 or floats from 0 to 1, to the network's input.

        Three-channel statistics also expand a gray image to three channels.
        """
        if images.dtype == torch.uint8:
            images = images / 255
        if images.ndim != 4:
            return images
        channels = max(images.shape[1], len(self.scale))
        # Arithmetic is vectorized only along more than three elements.
        scale, shift = (
            each.expand(1, channels, 1, images.shape[3]).contiguous(memory_format=self.layout)
            for each in (self.scale, self.shift)
        )
        pixels = images.expand(-1, channels, -1, -1).contiguous(memory_format=self.layout)
        return torch.addcmul(shift, pixels, scale)

    def encode(self, images: Tensor) -> Tensor:
        """Map images (N, C, H, W) to features (N, D), if `has_encoder`."""
        network: Any = self.network
        features: Tensor = network.encode(self.normalize(images))
        return features

    def compute_outputs(self, inputs: Tensor) -> Any:
        """Return the network's whole output for images, or for features (N, D) from `encode`."""
        if self.has_encoder and inputs.ndim == 2:
            return self.head(inputs)
        return self.network(self.normalize(inputs))

    def forward(self, images: Tensor) -> Tensor:
        """Map images (N, C, H, W) to uncalibrated float32 logits (N, classes)."""
        return get_logits(self.compute_outputs(images))


def get_logits(outputs: Any) -> Tensor:
    """Return the float32 logits in a network's output: itself, its first item or its `logits`."""
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"]
    logits: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
    return logits.float()


def _build_network(config: dict[str, Any], card: ModelCard) -> nn.Module:
    sizes = {
        "num_classes": len(card.classes),
        "in_channels": card.image.channels,
        "image_size": card.image.size,
    }
    signature = inspect.signature(import_target(config.get("_target_"), "model"))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        # Factories such as torchvision's and timm's take it without naming it.
        config = {"num_classes": len(card.classes), **config}
    network = instantiate_target(config, "model", **sizes)
    if not isinstance(network, nn.Module):
        raise UserError(f"model._target_ must create a torch.nn.Module, not {type(network)}.")
    return network
