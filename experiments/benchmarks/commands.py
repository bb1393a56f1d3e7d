"""Time whole processes: startup, prediction, a sweep, and training with empty caches."""

import csv
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
from contest import (
    FIELDGUIDE,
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

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images
from fieldguide.runs.directory import RunDirectory

QUICK = ("experiment=quick",)


def create_directory(temporary_directory):
    return Path(tempfile.mkdtemp(dir=temporary_directory))


def time_startup(options, temporary_directory):
    def create_first_step_timer(*overrides):
        arguments = (
            f"data={options.data or 'flowers'}",
            *overrides,
            format_probe_override("QuitAtFirstStep"),
        )
        run_training(options, create_directory(temporary_directory), *arguments)  # fills the caches
        return lambda _: Result(
            run_training(options, create_directory(temporary_directory), *arguments)[0]
        )

    # Interpreter shutdown is excluded, as it is from the time to the first step.
    import_command = sys.executable, "-c", "import torch, lightning, timm, os; os._exit(0)"
    contenders = {
        "importing torch, Lightning and timm": lambda _: Result(time_process(*import_command)[0]),
        "`--help`": lambda _: Result(time_process(*FIELDGUIDE, "--help")[0]),
        "first step of `model=cnn`": create_first_step_timer("model=cnn"),
        "first step of the default": create_first_step_timer(),
    }
    compare_contenders(options, "start-up", contenders)


def time_prediction(options, temporary_directory):
    def run_fieldguide(run, job, _seed):
        out, classes = (
            create_directory(temporary_directory) / "predictions.csv",
            RunDirectory.open(run).metrics().classes,
        )
        labels = {path: classes[label] for each in job["images"].values() for path, label in each}
        command = *FIELDGUIDE, "predict", run, *labels, "--out", out, "--device", options.device
        seconds, _ = time_process(*command)
        with out.open(encoding="utf-8-sig") as stream:
            is_correct = [labels[row["path"]] == row["predicted"] for row in csv.DictReader(stream)]
        return Result(seconds, fmean(is_correct))

    def run_timm(run, job, policy, _seed):
        command = sys.executable, PEERS / "timm_loop.py", run, options.device, policy
        seconds, output = time_process(*command, job=job)
        return Result(seconds, float(output))

    for name, overrides in {"quick": QUICK, "default": ()}.items():
        if name not in options.skip:
            run_training(
                options,
                run := create_directory(temporary_directory),
                f"data={options.data or 'cats_dogs'}",
                *overrides,
            )
            job = describe_job(run)
            contenders = {"fieldguide": partial(run_fieldguide, run, job)}
            for policy in get_native_policies(options):
                contenders[f"timm: {policy}"] = partial(run_timm, run, job, policy)
            compare_contenders(options, f"`predict`, {name}", contenders)


def time_sweep(options, temporary_directory):
    grid = "-m", "seed=range(5)", "optimizer.lr=0.0003,0.001,0.003,0.01"

    def run_sweep(*overrides):
        out, cache = create_directory(temporary_directory), create_directory(temporary_directory)
        data = f"data={options.data or 'flowers'}"
        seconds, _ = run_training(options, out, data, *QUICK, *grid, *overrides, cache=cache)
        files = list(out.glob("*/metrics.json"))
        job = median(np.diff(sorted(file.stat().st_mtime for file in files)))
        print(f"  from one job's end to the next: {job:.2f} s", file=sys.stderr)
        accuracies = (RunDirectory.open(file.parent).metrics().val.accuracy for file in files)
        return Result(seconds, fmean(accuracies))

    contenders = {
        "fieldguide": lambda _: run_sweep(),
        "uncached": lambda _: run_sweep(format_probe_override("ClearFeatureCache")),
    }
    compare_contenders(options, "20 jobs, quick", contenders)


def time_cold_training(options, temporary_directory):
    directory = find_images(DataConfig(name=options.data or "flowers")).root

    def run_fieldguide(name, overrides, seed):
        out = temporary_directory / f"{name}{seed}"
        seconds, _ = run_training(
            options,
            out,
            directory,
            f"{seed=}",
            *overrides,
            cache=create_directory(temporary_directory),
        )
        return Result(seconds, RunDirectory.open(out).metrics().test.accuracy)

    def run_fastai(policy, seed):
        job = describe_job(temporary_directory / f"quick{seed}")
        job["model"]["backbone"] = "resnet18.a1_in1k"
        job["data"] |= {"size": 224, "batch_size": 64}
        command = options.peers, PEERS / "fastai_recipe.py", policy, "fine_tune"
        seconds, output = time_process(*command, job=job)
        return Result(seconds, json.loads(output)[1])

    contenders = {
        "quick": partial(run_fieldguide, "quick", QUICK),
        "default": partial(run_fieldguide, "default", ()),
    }
    for policy in get_native_policies(options) if has_peer_package(options, "fastai") else ():
        contenders[f"fastai: {policy}"] = partial(run_fastai, policy)
    compare_contenders(options, "directory to model, cold", contenders)


BENCHMARKS = {
    "start": time_startup,
    "predict": time_prediction,
    "sweep": time_sweep,
    "cold": time_cold_training,
}


def main():
    variants = [f"{peer}: {policy}" for peer in ("timm", "fastai") for policy in POLICIES]
    parser = create_parser(__doc__, ("quick", "default", "uncached", *variants))
    parser.add_argument("benchmarks", nargs="*", default=BENCHMARKS, help=", ".join(BENCHMARKS))
    parser.add_argument("--data", metavar="NAME", help="another named set of photos")
    options = parser.parse_args()
    print_heading(options)
    for name in options.benchmarks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            BENCHMARKS[name](options, Path(temporary_directory))


if __name__ == "__main__":
    main()
