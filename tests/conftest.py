import os
import shutil
from pathlib import Path

# Tests run in parallel, and threads that wait for a busy core are slower than none.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from tiny import TINY_BACKBONE, TINY_CNN, write_shapes

import fieldguide
from fieldguide.runs.directory import RunDirectory

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# Tests talk to loopback alone. Those that want pretrained weights skip unless they are cached.
os.environ["HF_HUB_OFFLINE"] = "1"
# For the modules that tests name through `_target_`, also in the processes that they start.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or writes the cache of whoever runs it."""
    os.environ["FIELDGUIDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("FIELDGUIDE_DATA", None)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small directory of three classes that any model learns in a few epochs."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def cnn_run(shapes, tmp_path_factory):
    """A finished run on `shapes`. Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "cnn"
    return fieldguide.train(shapes, *TINY_CNN, "trainer.max_epochs=6", out=out)


@pytest.fixture(scope="session")
def new_shapes(tmp_path_factory):
    """The classes of `shapes`, in images that no run has seen."""
    return write_shapes(tmp_path_factory.mktemp("data") / "new", per_class=4, seed=99)


@pytest.fixture(scope="session")
def run_of_kind(shapes, cnn_run, tmp_path_factory):
    recipes = {
        "mlp": ("model=mlp", "data.size=8", "data.channels=1", "data.resize=crop"),
        "pretrained": ("model=pretrained", *TINY_BACKBONE, "data.resize=pad"),
        "finetune": ("model=finetune", *TINY_BACKBONE, "model.backbone=test_vit"),
    }
    runs = {"cnn": cnn_run}

    def run(kind):
        if kind not in runs:
            out = tmp_path_factory.mktemp("runs") / kind
            runs[kind] = fieldguide.train(shapes, *recipes[kind], "trainer.max_epochs=1", out=out)
        return runs[kind]

    return run


@pytest.fixture
def run_copy(cnn_run, tmp_path):
    return RunDirectory(shutil.copytree(cnn_run, tmp_path / "copy"))
