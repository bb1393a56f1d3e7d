"""Logits for many variants of one image, each with different superpixels masked.

The receptive field of a position in an early feature map covers only k superpixels, so across all
variants it takes at most 2^k values. Early stages therefore run on a few masks that contain every
case of every position, and each variant's feature map is gathered from theirs. This is exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fieldguide.acceleration.stages import Stage, split_into_stages
from fieldguide.models.classifier import Classifier, get_logits
from fieldguide.models.stack import run_sequentially

BoolArray = NDArray[np.bool_]

_MAX_TABLE_VALUES = 2**26
_MAX_PATTERNS_PER_MASK = 0.6


@dataclass(frozen=True)
class _CoveringArray:
    """Masks (patterns, superpixels) that contain every case of every receptive field."""

    patterns: BoolArray
    fields: BoolArray
    """The distinct receptive fields, of shape (fields, superpixels)."""
    field_indices: Tensor
    """The receptive field of each position in the feature map."""

    def find_patterns(self, masks: BoolArray) -> Tensor:
        """Return the index (masks, fields) of a pattern that equals each mask in each field."""
        bit_values = torch.from_numpy(self.fields << self.fields.cumsum(1) >> 1).T.double()
        cases, requested = (
            (torch.tensor(rows).double() @ bit_values).long() for rows in (self.patterns, masks)
        )
        indices = torch.arange(len(cases))[:, None].expand_as(cases)
        index_by_case = torch.zeros_like(cases).scatter_reduce_(0, cases, indices, "amax")
        return index_by_case.gather(0, requested)


@dataclass(frozen=True)
class _LookupTable:
    """The output (patterns, C, H, W) of the first `depth` stages for each pattern of `cover`."""

    depth: int
    cover: _CoveringArray
    maps: Tensor

    def gather_maps(self, masks: BoolArray, batch_size: int) -> Iterator[Tensor]:
        _, channels, height, width = self.maps.shape
        vectors = self.maps.permute(0, 2, 3, 1).reshape(-1, channels)
        positions = torch.arange(height * width)
        for offsets in (self.cover.find_patterns(masks) * len(positions)).split(batch_size):
            indices = offsets[:, self.cover.field_indices].add_(positions).flatten()
            gathered = vectors.index_select(0, indices.to(vectors.device))
            yield gathered.view(-1, height, width, channels).permute(0, 3, 1, 2)


def compute_masked_logits(
    classifier: Classifier,
    images: Tensor,
    segments: NDArray[np.int64],
    masks: BoolArray,
    batch_size: int,
) -> Tensor:
    """Classify the variants of an image. The caller sets inference mode and autocast.

    Args:
        classifier: In evaluation mode. Without the measure `masking`, it runs on every variant.
        images: Of shape (2, C, H, W): the image with all superpixels masked, and the original.
        segments: The superpixel index (H, W) of each pixel, or -1 for padding.
        masks: Of shape (variants, superpixels), true where the original is visible.
        batch_size: The number of variants in one forward pass.

    Returns:
        Logits (variants, classes).
    """
    network, count = classifier.network, masks.shape[1]
    stages = split_into_stages(network) if hasattr(classifier, "uses_masking") else [network]

    def run_stages(table: _LookupTable, rows: BoolArray, depth: int) -> Tensor:
        batches = table.gather_maps(rows, batch_size)
        inputs = (batch.contiguous(memory_format=classifier.layout) for batch in batches)
        outputs = [run_sequentially(stages[table.depth : depth], each) for each in inputs]
        return torch.cat(list(map(get_logits, outputs)) if depth == len(stages) else outputs)

    uniform_patterns = np.array([[False], [True]]).repeat(count, 1)
    # The last field is empty. It is for padding, which has the index -1 and is never masked.
    fields = np.eye(count + 1, count, dtype=bool)
    cover = _CoveringArray(uniform_patterns, fields, torch.tensor(segments.ravel()))
    images = classifier.normalize(images)
    table = input_table = _LookupTable(0, cover, images)
    nan_table = _LookupTable(0, cover, torch.stack([images[0] * torch.nan, images[1]]))
    probes = nan_table.gather_maps(~np.eye(count, dtype=bool), batch_size)
    bit_count = int(np.log2(len(masks) * _MAX_PATTERNS_PER_MASK))
    for depth, cover in _plan_tables(stages[:-1], probes, count, bit_count):
        table = _LookupTable(depth, cover, run_stages(table, cover.patterns, depth))
    # A layer that does not propagate NaN makes the receptive fields appear too small.
    expected = run_stages(input_table, masks[-2:], table.depth).float()
    error = run_stages(table, masks[-2:], table.depth) - expected
    tolerance = 1e-2 if torch.is_autocast_enabled(images.device.type) else 1e-4
    is_exact = error.norm() <= expected.norm() * tolerance
    return run_stages(table if is_exact else input_table, masks, len(stages))


def _plan_tables(
    stages: Sequence[Stage], probes: Iterator[Tensor], superpixel_count: int, bit_count: int
) -> list[tuple[int, _CoveringArray]]:
    """Return each table's depth and patterns. A probe is the image with NaN in one superpixel."""
    nan_masks: list[list[Tensor]] = [[] for _ in stages]
    sizes = {}
    for maps in probes:
        image_count = len(maps)
        for index, stage in enumerate(stages[: len(nan_masks)]):
            maps = stage(maps)
            if not (isinstance(maps, Tensor) and maps.ndim == 4 and len(maps) == image_count):
                del nan_masks[index:]
                break
            sizes[index] = maps[0].numel()
            nan_masks[index].append(is_nan := maps.sum(1).isnan().flatten(1).cpu())
            # The largest receptive field has about twice the mean number of superpixels.
            if is_nan.float().mean() * superpixel_count > bit_count / 2:
                del nan_masks[index + 1 :]
                break

    # Of the stages with equal receptive fields, take the one with the smallest output.
    candidates: list[tuple[int, Tensor]] = []
    for index, dependencies in enumerate(map(torch.cat, nan_masks)):
        if not candidates or not torch.equal(dependencies, candidates[-1][1]):
            candidates.append((index, dependencies))
        elif sizes[index] <= sizes[candidates[-1][0]]:
            candidates[-1] = index, dependencies
    deepest_by_pattern_count = {
        len(cover.patterns): (index + 1, cover)
        for index, dependencies in candidates
        if (cover := _find_covering_array(dependencies.numpy(), bit_count))
        and len(cover.patterns) * sizes[index] <= _MAX_TABLE_VALUES
    }
    return sorted(deepest_by_pattern_count.values(), key=lambda step: step[0])


def _find_covering_array(dependencies: BoolArray, bit_count: int) -> _CoveringArray | None:
    """Return at most 2^bit_count patterns, for `dependencies` of shape (superpixels, positions).

    Each superpixel gets a bit vector, and is visible in pattern n if that vector has an odd number
    of bits in common with n. Superpixels with linearly independent vectors take all their cases.
    """
    packed = np.ascontiguousarray(np.packbits(dependencies, axis=0).T)
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first_positions, field_indices = np.unique(keys, return_index=True, return_inverse=True)
    fields = dependencies.T[first_positions]
    all_vectors = np.arange(2**bit_count)
    spans = np.tile(all_vectors == 0, (len(fields), 1))
    vectors = np.zeros(len(dependencies), np.int64)
    for superpixel in np.argsort(-(2.0 ** fields.sum(1) @ fields)):
        is_member = fields[:, superpixel]
        independent = np.flatnonzero(~spans[is_member].any(0))
        if not len(independent):
            return None
        vectors[superpixel] = independent[0]
        spans[is_member] |= spans[is_member][:, all_vectors ^ independent[0]]
    pattern_indices = all_vectors[: 2 ** int(vectors.max()).bit_length()]
    patterns = np.bitwise_count(pattern_indices[:, None] & vectors) % 2 == 1
    return _CoveringArray(patterns, fields, torch.from_numpy(field_indices))
