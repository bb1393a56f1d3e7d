"""The parameters of decoding and resizing."""

from fieldguide.data.config import Resize
from fieldguide.validation import StrictModel

Range = tuple[float, float]

DECODER_VERSION = 2
"""The `decoder_version` of new runs, and of every signature."""


class ImageSpec(StrictModel):
    """How an image becomes a model's input. It is saved with the model."""

    size: int
    channels: int = 3
    resize: Resize = "squash"
    background: int = 255
    """The gray level under transparent pixels."""
    value_range: Range | None = None
    """The values of 12-bit and 16-bit images that become black and white."""
    float_range: Range | None = None
    """The same for float images. Without a range, an image is scaled by its own values."""
    decoder_version: int = 1
    """Version 2 applies RGB color profiles, and WhiteIsZero above 8 bits. Version 1 is the default
    because model cards of run format 1 lack this field."""
