"""A 3×3 convolution with a quarter of the multiplications: Winograd's F(4×4, 3×3).

Tiles of 6×6 inputs and the filters are transformed so that the convolution becomes 36 matrix
products. In float32 the result differs from the direct one by about 2 parts in a million.
"""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, pad


def _build_2d_transform(*rows: list[float]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32)
    return torch.kron(matrix, matrix)


_INPUT_TRANSFORM = _build_2d_transform(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_FILTER_TRANSFORM = _build_2d_transform(
    [6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]
)
_FILTER_TRANSFORM /= 24**2
_OUTPUT_TRANSFORM = _build_2d_transform(
    [1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]
)


_BIAS_INDEX = 7
"""Of the 36 products, the one that is added to every output of its tile unscaled."""
_MIN_CHANNEL_PRODUCT = 32 * 32
_MIN_MAP_SIZE = 7


def enable_winograd(network: nn.Module) -> None:
    """Make the wide 3×3 convolutions of `network` use `winograd_conv2d` in float32 CPU training."""
    for conv in network.modules():
        if (
            isinstance(conv, nn.Conv2d)
            and (conv.kernel_size, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1))
            and (conv.groups, conv.padding_mode) == (1, "zeros")
            and conv.padding[0] == conv.padding[1]
            and conv.in_channels * conv.out_channels >= _MIN_CHANNEL_PRODUCT
        ):
            # Unlike a subclass, this also applies to a convolution with a folded batch norm.
            vars(conv)["_conv_forward"] = partial(_dispatch_conv2d, padding=int(conv.padding[0]))


def _dispatch_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """On small maps, in inference or in bfloat16, the transforms cost more than they save."""
    is_faster = (
        torch.is_grad_enabled()
        and weight.requires_grad
        and (images.is_cpu and images.dtype == torch.float32)
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        and images.shape[-2] == images.shape[-1] >= _MIN_MAP_SIZE
    )
    return (winograd_conv2d if is_faster else conv2d)(images, weight, bias, padding=padding)


def winograd_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """As `conv2d` with stride 1, for square `images` (N, C, S, S) and a `weight` (K, C, 3, 3).

    The result has the channels-last memory format.
    """
    filters = _FILTER_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    output: Tensor = _Winograd.apply(images, filters.view(36, -1, len(weight)), bias, padding)
    return output


class _Winograd(torch.autograd.Function):
    """Autograd would copy the maps at each reshaping, and again for a ReLU that works in place."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, filters: Tensor, bias: Tensor | None, padding: int
    ) -> Tensor:
        image_count, channels, size, _ = images.shape
        output_size = size + 2 * padding - 2
        end_padding = padding + -output_size % 4
        padded = _pad_maps(images.permute(0, 2, 3, 1), padding, end_padding)
        inputs = (_INPUT_TRANSFORM @ _view_tiles(padded, 6).reshape(36, -1)).view(36, -1, channels)
        ctx.save_for_backward(inputs, filters)
        ctx.padded_shape, ctx.interior = padded.shape, slice(padding, padding + size)
        products = inputs.bmm(filters)
        if bias is not None:
            products[_BIAS_INDEX] += bias
        shape = image_count, filters.shape[2], *(output_size + -output_size % 4,) * 2
        maps = torch.empty(shape, dtype=images.dtype, memory_format=torch.channels_last)
        tiles = _view_tiles(maps.permute(0, 2, 3, 1), 4)
        tiles.copy_((_OUTPUT_TRANSFORM @ products.view(36, -1)).view(tiles.shape))
        return maps if end_padding == padding else maps[..., :output_size, :output_size].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, filters = ctx.saved_tensors
        maps = _pad_maps(grad_output.permute(0, 2, 3, 1), 0, -grad_output.shape[2] % 4)
        output_tiles = _view_tiles(maps, 4).reshape(16, -1)
        products = (_OUTPUT_TRANSFORM.T @ output_tiles).view(36, -1, maps.shape[3])
        padded = grad_output.new_zeros(ctx.padded_shape)
        tiles = _view_tiles(padded, 6)
        grad_tiles = (_INPUT_TRANSFORM.T @ products.bmm(filters.mT).view(36, -1)).view(tiles.shape)
        # Within each of these four parts, tiles do not overlap.
        for part in product((slice(0, 4), slice(4, 6)), repeat=2):
            tiles[part].add_(grad_tiles[part])
        grad_bias = products[_BIAS_INDEX].sum(0) if ctx.needs_input_grad[2] else None
        grad_images = padded[:, ctx.interior, ctx.interior].permute(0, 3, 1, 2)
        return grad_images, inputs.mT.bmm(products), grad_bias, None


def _pad_maps(maps: Tensor, start: int, end: int) -> Tensor:
    return pad(maps, (0, 0, start, end, start, end)) if start or end else maps


def _view_tiles(maps: Tensor, size: int) -> Tensor:
    """View `maps` (N, H, W, C) as (size, size, N, rows of tiles, columns of tiles, C)."""
    return maps.unfold(1, size, 4).unfold(2, size, 4).permute(4, 5, 0, 1, 2, 3)
