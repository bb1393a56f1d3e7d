"""The optional abilities of a network. A user's module gains one by defining its members."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn


@runtime_checkable
class HasEncoder(Protocol):
    """A network whose output is `head(encode(images))`, where `head` is a submodule.

    If only the head has trainable parameters, the features of each image are cached.
    """

    def encode(self, images: Tensor) -> Tensor:
        """Map normalized images (N, C, H, W) to features (N, D)."""
        ...


@runtime_checkable
class HasFeatureMaps(Protocol):
    def compute_feature_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return Grad-CAM's maps, each (N, C, H, W) or (N, tokens, C), and the logits from them."""
        ...


@runtime_checkable
class HasNormalization(Protocol):
    def get_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and the standard deviation of each channel, for pixels from 0 to 1."""
        ...


@runtime_checkable
class HasParameterGroups(Protocol):
    def get_lr_scales(self) -> dict[nn.Module, float]:
        """Return the factor on the learning rate for each submodule that does not train at 1."""
        ...


@runtime_checkable
class HasEpochSchedule(Protocol):
    def set_epoch(self, epoch: int) -> None:
        """Prepare for the training epoch `epoch`, counted from 0, for example by unfreezing."""
        ...


@runtime_checkable
class HasPortableConfig(Protocol):
    def get_portable_config(self) -> dict[str, Any]:
        """Return the arguments to replace so that a saved model builds without a download."""
        ...
