"""A user's own callbacks and modules, named through `_target_` in tests."""

import json
import os
from pathlib import Path

import torch
from lightning import Callback


class StopAt(Callback):
    """Raises KeyboardInterrupt in epoch STOP_AT_EPOCH, which leaves the config the same."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if os.environ.get("STOP_AT_EPOCH") == str(trainer.current_epoch) and batch_idx == 2:
            raise KeyboardInterrupt


class Spy(Callback):
    """Records the batches of each process."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self._record_batch(trainer, module, "train", batch)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self._record_batch(trainer, module, "val", batch)

    def _record_batch(self, trainer, module, split, batch):
        encoder = getattr(module.network, "encoder", None)
        checksum = encoder and sum(p.double().sum() for p in encoder.parameters()).item()
        record = {
            "split": split,
            "epoch": trainer.current_epoch,
            "rank": trainer.global_rank,
            "rows": batch.indices.tolist(),
            "sums": batch.inputs.flatten(1).double().sum(1).tolist(),
            "kind": f"{batch.inputs.dtype} {batch.inputs.ndim}",
            "encoder": checksum,
        }
        with (self.directory / f"spy{trainer.global_rank}.jsonl").open("a") as stream:
            print(json.dumps(record), file=stream)


def spy_on(directory):
    return f"trainer.callbacks=[{{_target_:hooks.Spy,directory:'{directory}'}}]"


def spied(directory, split):
    lines = [
        line for file in directory.glob("spy*.jsonl") for line in file.read_text().splitlines()
    ]
    return [record for record in map(json.loads, lines) if record["split"] == split]


class Viewing(torch.nn.Module):
    """Calls `view`, as most tutorials do, which fails on channels-last activations."""

    def __init__(self, num_classes, in_channels, image_size, width=4, greedy=False):
        super().__init__()
        self.conv = torch.nn.Conv2d(in_channels, width, 3, padding=1)
        self.out = torch.nn.Linear(width * image_size**2, num_classes)
        self.greedy = greedy

    def forward(self, images):
        if self.greedy and self.training:
            torch.empty(2**60, dtype=torch.uint8)
        return self.out(self.conv(images).relu().view(len(images), -1))


class NoWaiting(Callback):
    """The first step may wait, since it makes the optimizer's state."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")
