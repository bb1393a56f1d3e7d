"""Batches sliced from the cached arrays, with no worker processes and no collation."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from fieldguide.data.config import DataConfig, Split
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.images.signatures import Indices
from fieldguide.data.prepare import prepare_dataset
from fieldguide.instantiate import StepConfig, call_with_user_arguments
from fieldguide.transforms import Augmentation

_MIN_EVALUATION_BATCH_SIZE = 16
_FEATURE_EVALUATION_BATCH_SIZE = 4096
_SAMPLES_PER_COPY = 1024
_MAX_GPU_MEMORY_FRACTION = 0.25


@dataclass
class Batch:
    """Unpacks as `inputs, targets = batch`, like the batch of any other DataLoader."""

    inputs: Tensor
    """Images (N, C, H, W) from 0 to 1, or the cached features (N, D) of a frozen encoder."""
    targets: Tensor
    """Class indices (N,), or probabilities (N, classes) after mixup or cutmix."""
    indices: Tensor | None = None
    """Of each sample in the data set, so that a prediction keeps its path."""

    def __getitem__(self, index: Any) -> Any:
        return (self.inputs, self.targets)[index]

    def __len__(self) -> int:
        return 2

    def pin_memory(self) -> Self:
        return replace(self, inputs=self.inputs.pin_memory(), targets=self.targets.pin_memory())

    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        """Return a batch on `device`. `indices` stay on the host."""
        inputs, targets = (each.to(device, non_blocking=device.type == "cuda") for each in self[:])
        return replace(self, inputs=inputs, targets=targets)


def to_channels_first(pixels: NDArray[np.uint8] | Tensor) -> Tensor:
    """Return a view (N, C, H, W) of `pixels` (N, H, W, C), in channels-last memory format."""
    return torch.as_tensor(pixels).permute(0, 3, 1, 2)


class ShardedBatchSampler(DistributedSampler[Any]):
    """Yields this process's indices of each batch. No sample is repeated to pad a shard.

    It is a DistributedSampler so that Lightning does not wrap it in one. The order depends only
    on `seed` and the epoch, and is that of `indices` if `seed` is None.
    """

    def __init__(
        self, indices: Indices, batch_size: int, seed: int | None, rank: int, world_size: int
    ) -> None:
        unused_dataset: Any = indices
        super().__init__(unused_dataset, world_size, rank, seed is not None, seed or 0)
        self.indices, self.starts = indices, list(range(0, len(indices), batch_size))
        # Batch norm cannot train on one image, so a last batch that small joins the previous one.
        if len(self.starts) > 1 and len(indices) - self.starts[-1] < min(
            batch_size, 2 * world_size
        ):
            self.starts.pop()

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Indices]:
        order = self.indices
        if self.shuffle:
            order = np.random.default_rng([self.seed, self.epoch]).permutation(order)
        for start, stop in zip(self.starts, [*self.starts[1:], None], strict=False):
            yield order[start:stop][self.rank :: self.num_replicas].copy()


@dataclass
class BatchDataset(Dataset[Batch]):
    """Maps an array of indices to a batch."""

    inputs: NDArray[Any] | Tensor
    """Pixels (N, H, W, C) or features (N, D): an array on the host, or a tensor on a device."""
    labels: Indices
    is_channels_last: bool = False

    def __getitem__(self, indices: Indices) -> Batch:
        index = torch.from_numpy(indices)
        if isinstance(self.inputs, Tensor):
            inputs = self.inputs[index.to(self.inputs.device, non_blocking=True)]
        else:
            inputs = torch.from_numpy(np.asarray(self.inputs[indices]))
        if inputs.ndim == 4:
            images = to_channels_first(inputs)
            inputs = (images if self.is_channels_last else images.contiguous()).float().div_(255)
        return Batch(inputs, torch.from_numpy(self.labels[indices]), index)


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` in parts, so that a mapped file is never entirely in the host's memory."""
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    result = torch.empty(array.shape, dtype=dtype, device=device)
    for start in range(0, len(array), _SAMPLES_PER_COPY):
        part = slice(start, start + _SAMPLES_PER_COPY)
        result[part] = torch.tensor(array[part])
    return result


class ImageDataModule(LightningDataModule):
    """Decodes, caches and splits images as `fieldguide train` does, and serves `Batch` objects.

    Args:
        source: A directory, a label file or an archive. None for a named set, with `name=`.
        size: The height and width of the images, in pixels.
        batch_size: The number of images in a training batch, over all processes.
        augment: Entries as in `augment.steps`. A Trainer applies them to training batches.
        seed: Determines the batch order, never the split.
        data_config: Any other `data.*` key, such as `channels`, `folds` or `group_by`.
    """

    dataset: PreparedDataset
    """Set by `setup`."""

    def __init__(
        self,
        source: str | os.PathLike[str] | PreparedDataset | None = None,
        size: int = 64,
        batch_size: int = 32,
        augment: Sequence[StepConfig] = (),
        seed: int = 0,
        **data_config: Any,
    ) -> None:
        super().__init__()
        if isinstance(source, PreparedDataset):
            self.dataset = source
        elif source is not None:
            data_config["path"] = os.fspath(source)
        options = {"resize": "pad", **data_config, "size": size, "batch_size": batch_size}
        self.config = call_with_user_arguments("data config", DataConfig, **options)
        self.batch_size, self.augment, self.seed = batch_size, augment, seed
        self.augmentation: Augmentation | None = None
        self.is_channels_last = False
        self.features: NDArray[np.float32] | None = None
        """A frozen encoder's output for each sample. It replaces all but augmented images."""
        self._device_copies: dict[int, tuple[Any, Any]] = {}

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "dataset"):
            self.dataset = prepare_dataset(self.config)
        if self.augment and self.augmentation is None:
            spec = self.dataset.spec
            shape = spec.channels, spec.size, spec.size
            self.augmentation = Augmentation(self.augment, shape, self.num_classes)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their indices."""
        if not hasattr(self, "dataset"):
            self.setup()
        return self.dataset.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def train_dataloader(self) -> DataLoader[Batch]:
        indices, features = self.dataset.split_indices["train"], self.features
        sampler = ShardedBatchSampler(indices, self.batch_size, self.seed, *self._get_shard())
        return self._create_loader(None if self.augment else features, sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._create_step_loader("val", self.trainer and self.trainer.limit_val_batches)

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._create_step_loader("test", self.trainer and self.trainer.limit_test_batches)

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Return the test images, in order of path."""
        return self.create_evaluation_loader("test", *self._get_shard())

    def create_evaluation_loader(
        self, split: Split, rank: int = 0, world_size: int = 1
    ) -> DataLoader[Batch]:
        """Return the samples of `split` in order of path, without augmentation."""
        batch_size = max(self.batch_size, _MIN_EVALUATION_BATCH_SIZE)
        if self.features is not None:
            batch_size = _FEATURE_EVALUATION_BATCH_SIZE
        indices = self.dataset.split_indices[split]
        sampler = ShardedBatchSampler(indices, batch_size, None, rank, world_size)
        return self._create_loader(self.features, sampler)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.augmentation and self.trainer and self.trainer.training:
            batch.inputs, batch.targets = self.augmentation(batch.inputs, batch.targets)
        return batch

    def _create_step_loader(self, split: Split, batch_limit: Any) -> DataLoader[Batch]:
        if batch_limit is None or (isinstance(batch_limit, float) and batch_limit == 1):
            return self.create_evaluation_loader(split, *self._get_shard())
        # In order of path, the first batches would hold only the first classes.
        indices = np.random.default_rng(0).permutation(self.dataset.split_indices[split])
        sampler = ShardedBatchSampler(indices, self.batch_size, None, *self._get_shard())
        return self._create_loader(self.features, sampler)

    def _create_loader(
        self, features: NDArray[np.float32] | None, sampler: ShardedBatchSampler
    ) -> DataLoader[Batch]:
        inputs: Any = self.dataset.pixels if features is None else features
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if is_cuda := device.type == "cuda":
            if self._device_copies.get(inputs.ndim, (None,))[0] is not inputs:
                fits = (
                    inputs.nbytes <= torch.cuda.mem_get_info(device)[0] * _MAX_GPU_MEMORY_FRACTION
                )
                copy = copy_to_device(inputs, device) if fits else inputs
                self._device_copies[inputs.ndim] = inputs, copy
            inputs = self._device_copies[inputs.ndim][1]
        return DataLoader(
            BatchDataset(inputs, self.dataset.labels, self.is_channels_last),
            batch_size=None,
            sampler=sampler,
            pin_memory=is_cuda and not isinstance(inputs, Tensor),
            # With no generator of its own, a loader advances the one that dropout uses.
            generator=torch.Generator(),
        )

    def _get_shard(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def __getstate__(self) -> dict[str, Any]:
        """The processes of DDP map the cached pixels too, where pickle would give each a copy."""
        state = {**vars(self), "_device_copies": {}}
        if "dataset" in state and isinstance(pixels := self.dataset.pixels, np.memmap):
            state["dataset"] = replace(self.dataset, pixels=np.empty(0, np.uint8))
            state["_mapping"] = pixels.filename, pixels.shape
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        path, shape = state.pop("_mapping", (None, None))
        vars(self).update(state)
        if path:
            self.dataset = replace(self.dataset, pixels=np.memmap(path, np.uint8, "r", shape=shape))
