"""The GPU's path. The meta device stands in where it can: reading a value from it raises."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from tiny import TINY_CNN

import fieldguide
from fieldguide.data import datamodule
from fieldguide.data.datamodule import Batch, BatchDataset, copy_to_device
from fieldguide.models import LayerStack
from fieldguide.transforms import Augmentation

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("shape", [(2500, 4, 4, 3), (2500, 6)])
def test_batches_from_a_device_copy_equal_those_from_the_host(shape):
    rng = np.random.default_rng(0)
    inputs, labels = rng.integers(0, 256, shape, np.uint8), rng.integers(0, 3, 2500)
    indices = rng.permutation(2500)[:50]
    actual = BatchDataset(copy_to_device(inputs, torch.device("cpu")), labels)[indices]
    expected = BatchDataset(inputs, labels)[indices]
    torch.testing.assert_close(actual[:], expected[:], check_stride=True)


@pytest.mark.parametrize("steps", [["flip", "rotate"], ["resized_crop", "color_jitter"]])
def test_a_training_step_reads_no_value_back(steps, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # not for meta devices
    network = LayerStack([{"conv": 4}, "max_pool", "batch_norm", "relu"], 2, 3, 32)
    task = fieldguide.ClassificationTask(network, 2).to("meta")
    pixels = copy_to_device(np.zeros((4, 32, 32, 3), np.uint8), task.device)
    batch = BatchDataset(pixels, np.zeros(4, np.int64))[np.arange(4)].to(task.device)
    task.training_step(Batch(*Augmentation(steps, (3, 32, 32), 2)(*batch)), 0).backward()
    assert all(weight.grad.is_meta for weight in task.parameters())


@needs_gpu
@pytest.mark.parametrize("memory_fraction", [0, 0.25])
def test_cuda_is_chosen_and_no_step_waits(memory_fraction, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(datamodule, "_MAX_GPU_MEMORY_FRACTION", memory_fraction)
    watch = "trainer.callbacks=[{_target_:hooks.NoWaiting}]"
    run = fieldguide.train(
        shapes, *TINY_CNN, "augment=strong", "trainer.max_epochs=12", watch, out=tmp_path
    )
    assert run.read_metadata().environment["device"] == torch.cuda.get_device_name()
    assert run.metrics().train.accuracy > 0.9
