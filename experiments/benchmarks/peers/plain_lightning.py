"""A recipe as Lightning's tutorials write it: files decoded per sample by a worker for each core.

Reads the job from standard input. Prints each epoch's seconds and the last validation accuracy.
"""

import json
import os
import sys
import time

import lightning
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

LAYERS = {
    "conv": lambda conv, padding=0: nn.LazyConv2d(conv, 3, padding=padding),
    "dense": lambda dense: nn.Sequential(nn.Flatten(), nn.LazyLinear(dense)),
    "batch_norm": lambda batch_norm: nn.LazyBatchNorm2d(**batch_norm),
    "dropout": lambda dropout: nn.Dropout(dropout),
    "leaky_relu": lambda leaky_relu: nn.LeakyReLU(leaky_relu),
    "max_pool": lambda: nn.MaxPool2d(2),
    "relu": nn.ReLU,
}
FLIPS = {"horizontal": v2.RandomHorizontalFlip, "vertical": v2.RandomVerticalFlip}
STEPS = {
    "flip": lambda size, flip: FLIPS[flip](),
    "rotate": lambda size, rotate, **_: v2.RandomRotation(rotate),
    "resized_crop": lambda size, resized_crop: v2.RandomResizedCrop(size, *resized_crop.values()),
    "color_jitter": lambda size, color_jitter: v2.ColorJitter(**color_jitter),
}


def create_normalization(model):
    if "backbone" in model:
        return v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    low, high = model["pixel_range"]
    return v2.Normalize([-low / (high - low)], [1 / (high - low)])


def build_layer_stack(job):
    layers = [*job["model"]["layers"], {"dense": job["classes"]}]
    network = nn.Sequential(
        *(LAYERS[e]() if isinstance(e, str) else LAYERS[next(iter(e))](**e) for e in layers)
    )
    network(torch.zeros(2, job["data"]["channels"], *(job["data"]["size"],) * 2))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network


def build_backbone(job):
    network = timm.create_model(job["model"]["backbone"], True, num_classes=job["classes"])
    if not job["model"].get("lr_scale"):
        network.eval().requires_grad_(False).get_classifier().requires_grad_()
    return network


class ImageFileDataset(Dataset):
    def __init__(self, job, split):
        self.images, self.mode = job["images"][split], "RGB" if job["data"]["channels"] > 1 else "L"
        size = job["data"]["size"]
        steps = job["augment"]["steps"] if split == "train" else []
        self.transform = v2.Compose(
            [
                v2.Resize((size, size)),
                *(STEPS[next(iter(step))](size, **step) for step in steps),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                create_normalization(job["model"]),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        path, label = self.images[index]
        return self.transform(Image.open(path).convert(self.mode)), label


class Model(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.seconds = job, []
        self.network = (build_layer_stack if "layers" in job["model"] else build_backbone)(job)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        options = dict(self.job["optimizer"])
        optimizer_class = getattr(torch.optim, options.pop("_target_").rpartition(".")[2])
        return optimizer_class(self.parameters(), **options)

    def on_train_epoch_start(self):
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self):
        self.seconds.append(time.perf_counter() - self.start_time)


if __name__ == "__main__":
    job = json.load(sys.stdin)
    torch.manual_seed(job["seed"])
    loaders = (
        DataLoader(
            ImageFileDataset(job, split),
            job["data"]["batch_size"],
            shuffle=split == "train",
            num_workers=len(os.sched_getaffinity(0)),
            pin_memory=job["trainer"]["accelerator"] == "cuda",
            persistent_workers=True,
        )
        for split in ("train", "val")
    )
    trainer = lightning.Trainer(
        max_epochs=job["trainer"]["max_epochs"],
        accelerator=job["trainer"]["accelerator"],
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Model(job), *loaders)
    print(json.dumps([model.seconds, float(trainer.callback_metrics["accuracy"])]))
