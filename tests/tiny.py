"""Data and models small enough to train in a test."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TINY_CNN = (
    "model=cnn",
    "model.layers=[{conv:8},relu,max_pool,batch_norm,{dropout:0.1},{conv:16},relu,global_pool]",
    "data.size=16",
    "data.batch_size=8",
    "optimizer.lr=0.02",
    "augment=flip",
)
TINY_BACKBONE = ("model.backbone=test_resnet", "model.pretrained=false", "data.size=32")
COLORS = {"disc": (220, 60, 50), "square": (60, 200, 70), "stripe": (60, 80, 230)}


def write_shapes(directory, per_class=20, seed=0):
    """Colored shapes on blotchy backgrounds, no two alike."""
    rng = np.random.default_rng(seed)
    for name, color in COLORS.items():
        (directory / name).mkdir(parents=True)
        for number in range(per_class):
            blotches = rng.integers(40, 160, (5, 6), dtype=np.uint8)
            image = Image.fromarray(blotches).resize((48, 40)).convert("RGB")
            x, y = rng.integers(2, 16, 2).tolist()
            draw = ImageDraw.Draw(image)
            shape = draw.ellipse if name == "disc" else draw.rectangle
            shape(
                (x, y, x + (30 if name == "stripe" else 20), y + (10 if name == "stripe" else 20)),
                color,
            )
            image.save(directory / name / f"{number}.png")
    return directory


def replace_classifier(run, classifier):
    """Save other weights in a finished run, with matching checksums."""
    from fieldguide.models.serialization import save_classifier

    metrics = run.metrics()
    save_classifier(classifier, run.model_file)
    run.write_metrics(metrics)


def read_predictions_csv(run):
    return (Path(run) / "predictions.csv").read_text()


def start_command(*arguments, **options):
    """The real command line in a process of its own."""
    command = [sys.executable, "-m", "fieldguide", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def run_command(*arguments, **options):
    process = start_command(*arguments, **options)
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
