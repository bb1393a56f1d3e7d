"""A first convolution and its max pooling, with a sparse backward pass.

Pooling passes a gradient to one position in four. Each filter's gradient is the weighted sum of the
patches at those positions, which `embedding_bag` computes without a map of mostly zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, embedding_bag, max_pool2d, pad

from fieldguide.models.stack import run_sequentially

_MAX_PATCH_VALUES = 27


def run_with_pooled_conv(layers: Sequence[Any], images: Tensor) -> Tensor:
    """As `run_sequentially`, for the `layers` of a LayerStack and `images` (N, C, H, W)."""
    if not (
        list(map(type, layers[:2])) == [nn.Conv2d, nn.MaxPool2d]
        and layers[0].training
        and layers[0].weight[0].numel() <= _MAX_PATCH_VALUES
        and images.is_cpu
        and not (images.requires_grad or torch.is_autocast_enabled("cpu"))
        # Hooks, such as those of pruning, run only if the layers themselves are called.
        and not any(layer._forward_pre_hooks or layer._forward_hooks for layer in layers[:2])
    ):
        return run_sequentially(layers, images)
    conv, pool, *remaining_layers = layers
    if padding := conv.padding[0]:
        images = pad(images, (padding,) * 4)
    maps = _PooledConv.apply(images, conv.weight, conv.bias, conv.stride[0], pool.kernel_size)
    return run_sequentially(remaining_layers, maps)


class _PooledConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, pool_size: int
    ) -> Any:
        maps = conv2d(images, weight, bias, stride)
        pooled, max_indices = max_pool2d(maps, pool_size, return_indices=True)
        ctx.save_for_backward(images, max_indices)
        ctx.kernel_size, ctx.stride = weight.shape[-1], stride
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        images, max_indices = ctx.saved_tensors
        (image_count, filter_count), size = grad_output.shape[:2], ctx.kernel_size
        windows = images.unfold(2, size, ctx.stride).unfold(3, size, ctx.stride)
        patches = windows.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(0, 2)
        offsets = torch.arange(0, len(patches), len(patches) // image_count, dtype=torch.int32)
        indices = max_indices.to(torch.int32, memory_format=torch.contiguous_format)
        indices = indices.add_(offsets.view(-1, 1, 1, 1)).view(image_count * filter_count, -1)
        weights = grad_output.reshape(indices.shape)
        sums = embedding_bag(indices, patches, per_sample_weights=weights, mode="sum")
        grad_weight = sums.view(image_count, filter_count, size, size, -1).sum(0)
        grad_bias = grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return None, grad_weight.permute(0, 3, 1, 2), grad_bias, None, None
