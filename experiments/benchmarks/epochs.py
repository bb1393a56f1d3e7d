"""Time an epoch of the studies' recipes, and of fine-tuning, beside the same work in the peers.

Every contender trains on the same split. A figure is the median over rounds of the mean epoch,
validation included. The first epoch, which fills caches and compiles, is excluded. Each round has
its own seed, and accuracy is the mean on validation after the last epoch.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import timm
from contest import (
    PEERS,
    POLICIES,
    Result,
    compare_contenders,
    create_parser,
    describe_job,
    format_probe_override,
    get_native_policies,
    has_peer_package,
    print_heading,
    run_training,
    time_process,
)

STUDIES = (
    "leaves/cnn",
    "cats_dogs/cnn_scaled",
    "cats_dogs/mobilenet",
    "flowers/cnn",
    "flower_color/cnn",
)
FINE_TUNING = "benchmarks/resnet18"


def run_fieldguide(options, recipe, temporary_directory, seed):
    out = temporary_directory / str(seed)
    overrides = f"experiment={recipe}", f"{seed=}", f"trainer.max_epochs={options.epochs}"
    return parse_epoch_times(
        run_training(options, out, *overrides, *options.set, format_probe_override("EpochTimer"))[1]
    )


def run_peer(command, temporary_directory, seed):
    job = describe_job(temporary_directory / str(seed))
    if backbone := job["model"].get("backbone"):
        # Keras has no copy of timm's weights.
        job["weights"] = str(temporary_directory / "weights.npz")
        state = timm.create_model(backbone, pretrained=True, num_classes=0).state_dict()
        np.savez(job["weights"], *(value for value in state.values() if value.ndim))
    return parse_epoch_times(time_process(*command, job=job)[1])


def parse_epoch_times(output):
    seconds, accuracy = json.loads(output)
    return Result(fmean(seconds[1:]), accuracy)


def get_peer_commands(options, recipe):
    commands = {"plain Lightning": [sys.executable, PEERS / "plain_lightning.py"]}
    policies = get_native_policies(options)
    if recipe == FINE_TUNING:
        for policy in policies if has_peer_package(options, "fastai") else ():
            commands[f"fastai: {policy}"] = [options.peers, PEERS / "fastai_recipe.py", policy]
    elif options.device == "cpu" and has_peer_package(options, "keras"):
        for policy in policies:
            command = [options.peers, PEERS / "keras_recipe.py", policy]
            commands |= {f"Keras: {policy}": command, f"Keras: {policy}, XLA": [*command, "xla"]}
    return commands


def main():
    variants = [f"{peer}: {policy}" for peer in ("Keras", "fastai") for policy in POLICIES]
    xla_variants = [f"Keras: {policy}, XLA" for policy in POLICIES]
    parser = create_parser(__doc__, ("plain Lightning", *variants, *xla_variants))
    parser.add_argument("recipes", nargs="*", default=(*STUDIES, FINE_TUNING))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], metavar="OVERRIDE")
    options = parser.parse_args()
    print_heading(options)
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            contenders = {
                "fieldguide": partial(run_fieldguide, options, recipe, Path(temporary_directory))
            }
            for name, command in get_peer_commands(options, recipe).items():
                contenders[name] = partial(run_peer, command, Path(temporary_directory))
            compare_contenders(options, f"`{recipe}`", contenders)


if __name__ == "__main__":
    main()
