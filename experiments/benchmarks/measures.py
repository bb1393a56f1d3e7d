"""Time each speed measure on and off, with the other measures on, in one process.

The two variants alternate, and a figure is the median over the rounds.
"""

import argparse
import sys
import time
from functools import cache
from statistics import median

import numpy as np
import torch
from lightning import Callback, Trainer

from fieldguide.acceleration.apply import MEASURES
from fieldguide.acceleration.hardware import get_device_name
from fieldguide.cli.process import tune_process
from fieldguide.config.compose import compose_config, create_loader
from fieldguide.config.job import Job
from fieldguide.data.datamodule import ImageDataModule
from fieldguide.data.images.decode import Box
from fieldguide.data.prepare import prepare_dataset
from fieldguide.explanations.lime import LimeConfig, fit_lime
from fieldguide.inference.predictor import Predictor
from fieldguide.pipeline.assembly import build_task

CPU = torch.device("cpu")


@cache
def load_recipe(recipe):
    """Return the config and the data set of `recipe`. The head is not solved, to save time."""
    composed = compose_config(create_loader(), [f"experiment={recipe}"])
    config = Job.from_hydra(composed, composed.hydra).validate_config()
    if "head_init" in config.model:
        config.model["head_init"] = "random"
    return config, prepare_dataset(config.data)


class EpochTimer(Callback):
    def on_train_epoch_start(self, *_):
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, *_):
        self.seconds = time.perf_counter() - self.start_time


def time_training(recipe, step_count, measures):
    """Time the second of two epochs of `step_count` steps, with that fraction of validation."""
    config, dataset = load_recipe(recipe)
    config = config.model_copy(update={"accelerate": measures})
    task, timer = build_task(config, dataset, "32-true"), EpochTimer()
    datamodule = ImageDataModule(
        dataset, dataset.spec.size, config.data.batch_size, config.augment.steps
    )
    datamodule.memory_format = task.classifier.layout
    train_count, val_count = (len(dataset.split_indices[split]) for split in ("train", "val"))
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=2,
        limit_train_batches=step_count,
        limit_val_batches=round(step_count * val_count / train_count),
        num_sanity_val_steps=0,
        callbacks=[timer],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, datamodule)
    return timer.seconds


def time_lime(recipe, sample_count, measures):
    """Time the segmentation and the fit for one image."""
    config, dataset = load_recipe(recipe)
    predictor = Predictor(build_task(config, dataset, "32-true").classifier, CPU)
    if "masking" not in measures:
        del predictor.classifier.uses_masking  # A Predictor applies every measure.
    pixels, box = np.array(dataset.pixels[0]), Box(0, 0, dataset.spec.size, dataset.spec.size)
    start_time = time.perf_counter()
    fit_lime(predictor, pixels, box, [0], LimeConfig(samples=sample_count))
    return time.perf_counter() - start_time


CASES = [
    ("channels_last", time_training, "flowers/cnn", 16),
    ("folding", time_training, "cats_dogs/mobilenet", 6),
    ("masking", time_lime, "flowers/cnn", 1000),
    ("masking", time_lime, "cats_dogs/mobilenet", 1000),
    ("pooled_conv", time_training, "flower_color/cnn", 3),
    ("winograd", time_training, "leaves/cnn", 20),
    ("winograd", time_training, "benchmarks/resnet18", 1),
]
"""The measure, the timing function, the recipe, and the number of steps or samples."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=MEASURES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    print(f"{get_device_name(CPU)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Measure | Recipe | Work | Off, s | On, s | Saved |\n|---|---|---|--:|--:|--:|")
    for measure, function, recipe, count in CASES:
        if measure not in options.measures:
            continue
        variants = [name for name in MEASURES if name != measure], list(MEASURES)
        rounds = [[function(recipe, count, v) for v in variants] for _ in range(options.rounds)]
        print(f"  {measure}, {recipe}: {np.round(rounds, 2).tolist()}", file=sys.stderr)
        off, on = map(median, zip(*rounds, strict=True))
        work = f"{function.__name__.removeprefix('time_')}, {count}"
        cells = f"`{measure}` | `{recipe}` | {work} | {off:.2f} | {on:.2f} | {1 - on / off:.0%}"
        print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
