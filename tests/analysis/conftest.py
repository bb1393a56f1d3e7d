import hashlib
from itertools import count

import numpy as np
import pytest

from fieldguide.data.config import DataConfig
from fieldguide.metrics.intervals import compute_accuracy_interval
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import EpochRecord, Predictions, RunMetadata, RunMetrics, SplitRow


def write_run(
    path,
    *,
    model="cnn",
    data="leaves",
    seed=0,
    overrides=None,
    has_arguments=True,
    classes=("a", "b", "c"),
    images=90,
    accuracy=0.8,
    val=0.7,
    epochs=4,
    image_suffix="",
    file_name="{}.png",
    groups=None,
    test_indices=None,
    choices=None,
    code_digest=None,
    test_extras=None,
    format=2,
    failure=None,
    finished=True,
):
    """Write a run whose predictions are correct with probability `accuracy`.

    `image_suffix` changes one image. `groups` has the group id of each image, and the images of a
    group are all correct or all incorrect. `test_indices` replaces the random test set.
    """
    overrides = overrides or {}
    config = {
        "seed": seed,
        "out": str(path),
        "data": DataConfig(name=data, size=32 + len(model)).model_dump(),
        "model": {"_target_": f"models.{model}", "layers": [{"filters": 8}, {"filters": 16}]},
        "optimizer": {"_target_": "Adam", "lr": 0.001},
        "trainer": {"max_epochs": len(model)},
    }
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    arguments = {"model": model, "data": data, "seed": seed} | overrides
    metadata = RunMetadata(
        arguments=[f"{key}={value}" for key, value in arguments.items()] if has_arguments else [],
        choices={"data": data, "model": model, "optimizer": "adam"} | (choices or {}),
        input_digests=code_digest and {"code": code_digest},
    )
    run = RunDirectory(path)
    run.write_config(config)
    run.write_metadata(metadata)
    if failure:
        run.write_failure(failure, "Traceback")
    if failure or not finished:
        return run

    labels = np.minimum(np.arange(images) % (len(classes) + 1), len(classes) - 1)
    paths = [file_name.format(number) for number in range(images)]
    groups = np.arange(images) if groups is None else np.asarray(groups)
    shuffled = np.random.default_rng(config["data"]["split_seed"]).permutation(images)
    if folds := config["data"]["folds"]:
        test = np.sort(np.array_split(shuffled, folds)[config["data"]["fold"] or 0])
    else:
        test = np.sort(shuffled[: 0 if config["data"]["test_fraction"] == 0 else images // 2])
    test = test if test_indices is None else np.asarray(test_indices)
    tested = set(test.tolist())
    split = [
        SplitRow(path, classes[label], "test" if row in tested else "train", int(groups[row]))
        for row, (path, label) in enumerate(zip(paths, labels, strict=True))
    ]
    digests = [f"{data}{number}" for number in range(images)]
    digests[shuffled[0]] += image_suffix
    metadata.data_fingerprint = _compute_hash(([row[1:3] for row in split], digests))
    run.write_metadata(metadata)
    run.write_split(split)
    run.write_fingerprints(
        np.array([*map(_compute_hash, digests)], "S"), np.zeros((images, 1), np.uint8)
    )

    random = np.random.default_rng(int(_compute_hash((model, seed, overrides)), 16))
    _, group_indices = np.unique(groups[test], return_inverse=True)
    correct = random.random(len(test))[group_indices] < accuracy
    test_metrics = _create_metrics(len(test), correct.sum() / max(1, len(test)))
    if format > 1:
        test_metrics["group_count"] = len(set(group_indices))
        test_metrics["accuracy_interval"] = compute_accuracy_interval(correct, group_indices)
    predicted = np.where(correct, labels[test], (labels[test] + 1) % len(classes))
    probabilities = random.dirichlet(np.ones(len(classes)), len(test)) * 0.2
    probabilities[np.arange(len(test)), predicted] += 0.8
    run.write_predictions(
        Predictions(classes, [paths[row] for row in test], labels[test], probabilities)
    )
    curve = [(val or 0.5) * (1 - 0.6**n) + 0.02 * random.random() for n in range(1, epochs + 1)]
    run.write_history(
        EpochRecord(n, 1 - x, x, val and -np.log(x), val and x, 0.001, 1.0)
        for n, x in enumerate(curve, 1)
    )
    run.write_metrics(
        RunMetrics(
            format=format,
            classes=list(classes),
            parameters={"trainable": 790_500, "total": 790_500},
            seconds={"total": 30.0 + seed, "epochs": [1.0] * epochs},
            kept_epoch=epochs,
            baseline={"label": classes[-1], "accuracy": 0.5},
            calibration={"temperature": 1, "error_before": None, "error_after": None},
            train=_create_metrics(images - len(test), 0.99),
            val=_create_metrics(20 if val else 0, val),
            test=test_metrics | (test_extras or {}),
        )
    )
    return run


def _create_metrics(n, x):
    names = ("accuracy", "balanced_accuracy", "macro_f1")
    return {"n": n} | (dict.fromkeys(names, x) | {"loss": 1 - x} if n else {})


def _compute_hash(value):
    return hashlib.md5(repr(value).encode()).hexdigest()


@pytest.fixture
def add_run(tmp_path):
    """Write one more run below `tmp_path`."""
    numbers = count()
    return lambda **options: write_run(tmp_path / f"job{next(numbers)}", **options)
