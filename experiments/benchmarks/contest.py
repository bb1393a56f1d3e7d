"""Shared by the benchmarks: alternating contenders in subprocesses, and a table of medians."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import torch

from fieldguide.acceleration.hardware import choose_device, choose_precision, get_device_name
from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images
from fieldguide.runs.directory import RunDirectory

BENCHMARK_DIRECTORY = Path(__file__).parent
PEERS = BENCHMARK_DIRECTORY / "peers"
FIELDGUIDE = (sys.executable, "-m", "fieldguide")
POLICIES = "float32", "mixed_bfloat16"


class Result(NamedTuple):
    seconds: float
    accuracy: float | None = None


def create_parser(description, contenders):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", metavar="PYTHON", help="a Python that has Keras and fastai")
    names = {"nargs": "*", "default": [], "choices": contenders, "metavar": "CONTENDER"}
    parser.add_argument("--skip", **names, help="any of: %(choices)s")
    parser.add_argument("--once", **names, help="one round only")
    return parser


def has_peer_package(options, package):
    script = f"import importlib.util as u; exit(u.find_spec('{package}') is None)"
    is_installed = options.peers and subprocess.run([options.peers, "-c", script]).returncode == 0
    if not is_installed:
        print(f"No {package} in --peers: its rows are omitted.", file=sys.stderr)
    return is_installed


def get_native_policies(options):
    """Emulated bfloat16 is many times slower than float32, so it is not timed."""
    is_native = choose_precision(choose_device(options.device)) == "bf16-mixed"
    return POLICIES[: 1 + is_native]


def time_process(*command, job=None, cache=None):
    """Return the seconds that a whole process takes, and the last line that it prints."""
    paths = filter(None, (str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}  # for the probes
    environment |= {"FIELDGUIDE_CACHE": str(cache)} if cache else {}
    start_time = time.perf_counter()
    process = subprocess.run(
        command, input=json.dumps(job), env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start_time, process.stdout.rstrip().rpartition("\n")[2]


def run_training(options, out, *overrides, cache=None):
    common_overrides = f"trainer.accelerator={options.device}", f"out={out}"
    return time_process(*FIELDGUIDE, "train", *overrides, *common_overrides, cache=cache)


def format_probe_override(name):
    return f"trainer.callbacks=[{{_target_:probes.{name}}}]"


def describe_job(directory):
    """Return the config and the split with which a peer repeats the run in `directory`."""
    run = RunDirectory(directory)
    config, split = run.read_config(), run.read_split()
    # A probe may stop the run before it has metrics, or a model whose order of classes matters.
    classes = (
        run.metrics().classes
        if run.get_status() == "finished"
        else sorted({r.label for r in split})
    )
    root = find_images(DataConfig(**config["data"])).root
    images = {"train": [], "val": [], "test": []}
    for row in split:
        images[row.split].append((str(root / row.path), classes.index(row.label)))
    return {**config, "images": images, "classes": len(classes)}


def print_heading(options):
    device = choose_device(options.device)
    setting = f"{choose_precision(device)}, {torch.get_num_threads()} threads"
    print(f"\n{get_device_name(device)}, {setting}, torch {torch.__version__}\n")
    print("| Work | Done by | Rounds | Seconds | × the first | Accuracy, % |")
    print("|---|---|--:|--:|--:|--:|")


def _is_dominated(name, results):
    """Return whether `peer: setting` lost the first round to another setting by more than noise.

    One Keras epoch can take nearly twice as long as the next.
    """
    peer = name.partition(":")[0]
    best = min(
        each[0].seconds for other, each in results.items() if other.partition(":")[0] == peer
    )
    return results[name][0].seconds > 2 * best


def compare_contenders(options, task_name, contenders):
    """Each contender is a function from the round's number, which is its seed, to a Result."""
    results = {name: [] for name in contenders if name not in options.skip}
    for seed in range(options.rounds):
        for name, each in results.items():
            if not (seed and (name in options.once or _is_dominated(name, results))):
                each.append(contenders[name](seed))
                print(f"  {task_name}, {name}: {each[-1]}", file=sys.stderr)
    medians = [median(result.seconds for result in each) for each in results.values()]
    for (name, each), seconds in zip(results.items(), medians, strict=True):
        accuracies = [result.accuracy for result in each]
        accuracy = "" if None in accuracies else f"{100 * fmean(accuracies):.1f}"
        cells = (
            task_name,
            name,
            str(len(each)),
            f"{seconds:.2f}",
            f"{seconds / medians[0]:.2f}",
            accuracy,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
