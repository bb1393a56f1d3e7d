import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hooks import spied, spy_on
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from tiny import TINY_BACKBONE, read_predictions_csv

import fieldguide
from fieldguide.acceleration.apply import accelerate
from fieldguide.data.datamodule import to_channels_first
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.backbone import Head
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.reports.findings import find_suspected_label_errors
from fieldguide.tasks import linear_probe
from fieldguide.tasks.features import FeatureExtractor
from fieldguide.tasks.linear_probe import solve_head

ALL_FOR_TRAINING = ("data.val_fraction=0", "data.test_fraction=0")


@pytest.mark.parametrize("training_count", [100, 900])
def test_the_head_matches_the_better_of_scikit_learns(training_count):
    pixels, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    inputs = np.maximum(0, pixels / 16 @ rng.normal(size=(64, 200)) / 4).astype(np.float32)
    peers = (LogisticRegression(max_iter=500), LinearDiscriminantAnalysis("lsqr", "auto"))
    scores = []
    for _ in range(3):
        train, held_out_indices = np.split(rng.permutation(len(labels)), [training_count])
        head = Head(200, 10)
        solved = solve_head(
            head, torch.tensor(inputs[None, train]), torch.tensor(labels[train]), None
        )
        head.load_state_dict(solved.state)
        actual = np.mean(
            head(torch.tensor(inputs[held_out_indices])).argmax(1).numpy()
            == labels[held_out_indices]
        )
        fitted = (peer.fit(inputs[train], labels[train]) for peer in peers)
        scores.append(
            [
                actual,
                *(
                    peer.score(inputs[held_out_indices], labels[held_out_indices])
                    for peer in fitted
                ),
            ]
        )
    actual, *references = np.mean(scores, 0)
    assert actual >= max(references) - 0.005


def test_the_head_is_solved_from_one_image_for_each_class():
    head, inputs = Head(5, 3), torch.eye(3, 5)
    head.load_state_dict(solve_head(head, inputs[None], torch.arange(3), None).state)
    assert head(inputs).argmax(1).tolist() == [0, 1, 2]


def test_a_wrong_label_is_flagged_even_if_the_head_learns_it(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "disc" / "4.png").rename(data / "stripe" / "misfiled.png")
    run = fieldguide.train(data, *TINY_BACKBONE, *ALL_FOR_TRAINING, out=tmp_path / "run")
    suspected = find_suspected_label_errors({"held_out": run.read_predictions("held_out")})
    assert [(v.path, v.predicted) for v in suspected[:1]] == [("stripe/misfiled.png", "disc")]
    assert "stripe/misfiled.png" in run.report_file.read_text()


@pytest.mark.slow
def test_a_cached_head_is_the_one_that_a_job_would_solve(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    solved = []
    monkeypatch.setattr(
        linear_probe, "solve_head", lambda *a: (solved.append(1), solve_head(*a))[1]
    )
    weights = tmp_path / "encoder.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    local = (shapes, "model.backbone=test_resnet", f"model.weights_file={weights}", "data.size=32")
    swept = ("fit.class_weights=null,{disc:9}", "data.split_seed=0,1", "seed=0")
    fieldguide.train(*local, "seed=1", out=tmp_path / "first")
    sweep = fieldguide.train(*local, *swept, multirun=True, out=tmp_path / "sweep")
    assert len(solved) == 4  # the first run's head served one job
    for number, run in enumerate(sweep.runs):
        for file in tmp_path.glob("cache/features/*/*-head.npz"):
            file.write_bytes(file.read_bytes()[:-100])
        alone = fieldguide.train(*run.read_metadata().arguments, out=tmp_path / str(number))
        assert read_predictions_csv(alone) == read_predictions_csv(run)
        assert alone.read_predictions("held_out") == run.read_predictions("held_out")
    assert len(solved) == 8


def test_features_are_computed_once_for_each_image(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path / "cache"))
    data, weights = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "encoder.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    computed, compute = [], FeatureExtractor.compute_features
    monkeypatch.setattr(
        FeatureExtractor, "compute_features", lambda *a: (computed.extend(a[1]), compute(*a))[1]
    )

    def count_computed_images(name, *overrides):
        computed.clear()
        local = ("model.backbone=test_resnet", f"model.weights_file={weights}", "data.size=32")
        fieldguide.train(data, *local, *overrides, out=tmp_path / name)
        return len(computed)

    assert count_computed_images("first") == 60
    assert count_computed_images("other", "seed=1", "data.split_seed=1", "optimizer.lr=0.1") == 0
    (shard,) = Path(os.environ["FIELDGUIDE_CACHE"]).glob("features/*/*-shard.npz")
    damaged = bytearray(shard.read_bytes())
    damaged[-2000] ^= 1
    shard.write_bytes(damaged)
    assert count_computed_images("damaged") == 60
    assert read_predictions_csv(tmp_path / "damaged") == read_predictions_csv(tmp_path / "first")
    Image.effect_noise((40, 40), 50).save(data / "disc" / "0.png")
    assert count_computed_images("changed") == 1
    assert count_computed_images("larger", "data.size=48") == 60


@pytest.mark.usefixtures("two_threads")
def test_features_computed_in_parallel_keep_their_order():
    network = {"_target_": "fieldguide.models.Backbone", "backbone": "test_resnet"}
    card = ModelCard(
        classes=("a", "b"), image=ImageSpec(size=32), network=network | {"pretrained": False}
    )
    classifier, rng = Classifier.from_card(card), np.random.default_rng(0)
    pixels, indices = rng.integers(0, 256, (120, 32, 32, 3), np.uint8), rng.permutation(120)[:110]
    accelerate(classifier.eval())
    dataset = SimpleNamespace(pixels=pixels, spec=card.image)
    found = FeatureExtractor(classifier, dataset, "32-true").compute_features(indices, float)
    expected = classifier.encode(to_channels_first(pixels[indices]))
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=1e-4)


def test_a_frozen_backbone_sees_fresh_augmentation_each_epoch(shapes, tmp_path):
    arguments = (*TINY_BACKBONE, "augment=standard", spy_on(tmp_path))
    run = fieldguide.train(shapes, *arguments, out=tmp_path / "run")
    train = spied(tmp_path, "train")
    assert {note["kind"] for note in train} == {"torch.float32 4"}
    assert len({total for note in train for total in note["sums"]}) == 3 * run.metrics().train.n
    assert {note["kind"] for note in spied(tmp_path, "val")} == {"torch.float32 2"}
    assert len({note["encoder"] for note in train}) == 1


def test_finetuning_trains_the_head_first_and_the_backbone_slower(shapes, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    backbone = ("model.backbone=test_resnet", f"model.weights_file={weights}", "data.size=32")
    arguments = ("model=finetune", *backbone, "trainer.max_epochs=3", spy_on(tmp_path))
    run = fieldguide.train(shapes, *arguments, out=tmp_path / "run")
    initial = spied(tmp_path, "train")[0]["encoder"]
    assert [note["encoder"] == initial for note in spied(tmp_path, "val")] == [True, False, False]
    groups = torch.load(run.checkpoint_file, weights_only=True)["optimizer_states"][0][
        "param_groups"
    ]
    head, _, encoder, _ = (group["initial_lr"] for group in groups)
    assert head * run.read_config()["model"]["lr_scale"] <= encoder < head / 4
    assert run.metrics().parameters.trainable == run.metrics().parameters.total


@pytest.mark.slow
def test_the_defaults_learn_from_a_real_label_file(shared_data, tmp_path):
    if not try_to_load_from_cache("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors"):
        pytest.skip("the default backbone has not been downloaded")
    run = fieldguide.train(shared_data / "flower_color" / "flower_labels.csv", out=tmp_path)
    assert run.metrics().test.accuracy >= 0.9
