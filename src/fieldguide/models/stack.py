"""A network whose layers are listed in YAML: the `cnn` and the `mlp`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fieldguide.errors import UserError
from fieldguide.instantiate import StepConfig, call_with_user_arguments, parse_step
from fieldguide.models.layers import Dropout, Flatten, Logits

Shape = tuple[int, ...]
"""Channels, height and width, or the width of a vector."""


def _create_conv(
    shape: Shape,
    filters: PositiveInt,
    kernel: PositiveInt = 3,
    stride: PositiveInt = 1,
    padding: NonNegativeInt | Literal["same"] = 0,
    bias: bool = True,
) -> nn.Module:
    padding = kernel // 2 if padding == "same" else padding
    return nn.Conv2d(shape[0], filters, kernel, stride, padding, bias=bias)


def _create_dense(shape: Shape, units: PositiveInt, bias: bool = True) -> nn.Module:
    return nn.Linear(shape[0], units, bias)


def _create_batch_norm(shape: Shape, *, eps: float = 1e-5, momentum: float = 0.1) -> nn.Module:
    return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], eps, momentum)


def _create_max_pool(_shape: Shape, size: PositiveInt = 2) -> nn.Module:
    return nn.MaxPool2d(size)


def _create_avg_pool(_shape: Shape, size: PositiveInt = 2) -> nn.Module:
    return nn.AvgPool2d(size)


def _create_dropout(_shape: Shape, rate: Annotated[float, Field(ge=0, lt=1)] = 0.5) -> nn.Module:
    return Dropout(rate)


def _create_leaky_relu(_shape: Shape, slope: Annotated[float, Field(ge=0)] = 0.01) -> nn.Module:
    return nn.LeakyReLU(slope)


_LAYER_FACTORIES: dict[str, Callable[..., nn.Module]] = {
    "conv": validate_call(_create_conv),
    "dense": validate_call(_create_dense),
    "batch_norm": validate_call(_create_batch_norm),
    "max_pool": validate_call(_create_max_pool),
    "avg_pool": validate_call(_create_avg_pool),
    "global_pool": lambda _shape: nn.AdaptiveAvgPool2d(1),
    "dropout": validate_call(_create_dropout),
    "relu": lambda _shape: nn.ReLU(),
    "leaky_relu": validate_call(_create_leaky_relu),
    "gelu": lambda _shape: nn.GELU(),
    "silu": lambda _shape: nn.SiLU(),
    "tanh": lambda _shape: nn.Tanh(),
    "sigmoid": lambda _shape: nn.Sigmoid(),
}


class LayerStack(nn.Sequential):
    """The listed layers, flattened before the first dense one, then one logit for each class.

    Args:
        layers: The entries of `model.layers`, such as `{"conv": 32}` or `"relu"`.
        num_classes: The number of logits.
        in_channels: The number of channels of the input.
        image_size: The height and width of the input, in pixels.
        init: The weight initialization: torch's default, or Glorot uniform with zero biases.
        mirror: In evaluation mode, average the logits of the image and its horizontal flip.
    """

    supports_acceleration = True

    def __init__(
        self,
        layers: Sequence[StepConfig],
        num_classes: int,
        in_channels: int,
        image_size: int,
        init: Literal["torch", "glorot"] = "torch",
        mirror: bool = False,
    ) -> None:
        if init not in ("torch", "glorot"):
            raise UserError(f"model.init is torch or glorot, not '{init}'.")
        modules: list[nn.Module] = []
        example = torch.zeros(1, in_channels, image_size, image_size)
        for number, entry in enumerate(layers, 1):
            name, arguments, options = parse_step(entry, _LAYER_FACTORIES, "layer")
            if name == "dense" and example.ndim > 2:
                modules.append(Flatten())
                example = example.flatten(1)
            shape = tuple(example.shape[1:])
            factory, key = _LAYER_FACTORIES[name], f"layer {entry}"
            modules.append(call_with_user_arguments(key, factory, shape, *arguments, **options))
            try:
                example = modules[-1].eval()(example).detach()
            except (RuntimeError, ValueError, IndexError) as error:
                raise UserError(
                    f"Layer {number}, {entry}, does not fit its input of "
                    f"{'×'.join(map(str, shape))}. Raise data.size or change model.layers."
                ) from error
        if example.ndim > 2:
            modules.append(Flatten())
        super().__init__(
            *_move_pooling_before_activations(modules), Logits(example.numel(), num_classes)
        )
        self.mirror = mirror
        self.train()
        self.crop_size = _compute_crop_size(modules, image_size)
        self.run_layers = run_sequentially
        """A speed measure may replace it."""
        if init == "glorot":
            self.apply(_init_glorot)

    def forward(self, input: Tensor) -> Tensor:
        """Map normalized images (N, C, H, W) to logits (N, num_classes)."""
        if self.training or not self.mirror:
            return self._compute_logits(input)
        # The unflipped image comes last, since Grad-CAM reads the last feature map.
        return (self._compute_logits(input.flip(3)) + self._compute_logits(input)) / 2

    def get_stages(self) -> list[nn.Module]:
        """Return modules whose composition is this network in evaluation mode."""
        return [self] if self.mirror else list(self)

    def locate_pixels(self, image_size: int, map_size: int) -> NDArray[np.float64]:
        """Return the coordinates (image_size,) of one axis's pixels in a map of `map_size` cells.

        Convolutions without padding yield a map that does not reach the image's border.
        """
        coordinates, size = np.arange(image_size, dtype=np.float64), image_size
        for layer in self:
            if size > map_size and isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
                kernel, stride, padding = _get_window(layer)
                coordinates = (coordinates + padding - (kernel - 1) / 2) / stride
                size = (size + 2 * padding - kernel) // stride + 1
        return coordinates

    def _compute_logits(self, images: Tensor) -> Tensor:
        return self.run_layers(list(self), images[..., : self.crop_size, : self.crop_size])


def run_sequentially(layers: Sequence[Callable[[Tensor], Tensor]], values: Tensor) -> Tensor:
    """Apply each of `layers` to the output of the previous one, starting from `values`."""
    for layer in layers:
        values = layer(values)
    return values


def _get_window(layer: nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) -> list[int]:
    return [int(np.max(value)) for value in (layer.kernel_size, layer.stride, layer.padding)]


def _move_pooling_before_activations(modules: list[nn.Module]) -> list[nn.Module]:
    """A monotonic activation commutes with max pooling, and has fewer values after it."""
    ordered = list(modules)
    for index in range(len(ordered) - 1):
        first, second = ordered[index : index + 2]
        if isinstance(first, nn.ReLU | nn.LeakyReLU) and isinstance(second, nn.MaxPool2d):
            ordered[index : index + 2] = second, first
    return ordered


def _compute_crop_size(modules: list[nn.Module], size: int) -> int | None:
    """Return how many rows and columns reach the output. Pooling drops an odd row and column."""
    windows = []
    for module in modules:
        if isinstance(module, nn.Conv2d | nn.MaxPool2d) and module.padding in (0, (0, 0)):
            windows.append(_get_window(module))
        elif not isinstance(module, nn.ReLU | nn.LeakyReLU | Dropout):
            break
    for kernel, stride, _ in windows:
        size = (size - kernel) // stride + 1
    for kernel, stride, _ in reversed(windows):
        size = (size - 1) * stride + kernel
    return size if windows and isinstance(modules[0], nn.Conv2d) else None


def _init_glorot(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
