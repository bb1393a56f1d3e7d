"""Grad-CAM: the regions of a late feature map that raise a class's score."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from torch import Tensor, nn

from fieldguide.errors import UserError
from fieldguide.inference.predictor import Predictor
from fieldguide.models.classifier import get_logits
from fieldguide.models.protocols import HasFeatureMaps

Heatmap = NDArray[np.float64]


def compute_grad_cam(
    predictor: Predictor, pixels: NDArray[np.uint8], labels: Sequence[int]
) -> list[Heatmap]:
    """Compute a heat map for each label. Raise UserError if the model has no feature map.

    Args:
        predictor: The model.
        pixels: Its input, of shape (size, size, channels).
        labels: Class indices.

    Returns:
        Arrays (size, size) with values from 0 to 1.
    """
    network, size = predictor.classifier.network, predictor.spec.size
    with torch.inference_mode(False), torch.enable_grad():
        image = predictor.classifier.normalize(predictor.to_batch(pixels[None])).requires_grad_()
        if isinstance(network, HasFeatureMaps):
            maps, logits = network.compute_feature_maps(image)
        else:
            maps, logits = _capture_last_feature_map(network, image)
        # Raising all logits together changes no probability, so it must not count.
        scores = logits[0] - logits.mean()
        gradients = [torch.autograd.grad(scores[n], maps, retain_graph=True) for n in labels]

    def compute_heatmap(features: Tensor, gradient: Tensor) -> Heatmap:
        weights = _to_channels_first(gradient[0], network).mean((1, 2), keepdim=True)
        cells = (weights * _to_channels_first(features[0].detach(), network)).sum(0).relu().cpu()
        locate_pixels = getattr(network, "locate_pixels", _locate_pixels_uniformly)
        grid = np.meshgrid(*(locate_pixels(size, count) for count in cells.shape), indexing="ij")
        return _scale_to_max(map_coordinates(cells.double().numpy(), grid, order=1, mode="nearest"))

    return [_scale_to_max(np.sum(list(map(compute_heatmap, maps, each)), 0)) for each in gradients]


def _scale_to_max(heatmap: Heatmap) -> Heatmap:
    return heatmap / (float(heatmap.max()) or 1)


def _capture_last_feature_map(network: nn.Module, image: Tensor) -> tuple[list[Tensor], Tensor]:
    maps: list[Tensor] = []

    def record_output(layer: nn.Module, _inputs: object, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] > 1
        if is_map and (maps or isinstance(layer, nn.Conv2d)):
            maps.append(output)

    with ExitStack() as hooks:
        for layer in network.modules():
            hooks.enter_context(layer.register_forward_hook(record_output))
        logits = get_logits(network(image))
    if not maps:
        raise UserError(
            "Grad-CAM needs the feature maps of a CNN or a vision transformer, and this model, "
            "like any MLP, has none. Use --method lime, which explains every model."
        )
    return maps[-1:], logits


def _to_channels_first(features: Tensor, network: nn.Module) -> Tensor:
    """Map one image's features (C, H, W), (H, W, C) or (tokens, C) to (C, H, W)."""
    encoder = getattr(network, "encoder", None)
    if features.ndim == 2:
        patches = features[getattr(encoder, "num_prefix_tokens", 0) :]
        if (size := math.isqrt(len(patches))) < 2:
            raise UserError("This backbone has no spatial feature map. Use --method lime.")
        return patches[-(size**2) :].T.reshape(-1, size, size)
    is_nhwc = features.shape[1] != features.shape[2] or getattr(encoder, "output_fmt", "") == "NHWC"
    return features.permute(2, 0, 1) if is_nhwc else features


def _locate_pixels_uniformly(image_size: int, map_size: int) -> NDArray[np.float64]:
    return (np.arange(image_size, dtype=np.float64) + 0.5) * map_size / image_size - 0.5
