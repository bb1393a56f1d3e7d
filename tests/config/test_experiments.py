import pytest
from tiny import TINY_CNN

import fieldguide
from fieldguide.config.compose import compose_config, create_loader
from fieldguide.config.job import Job
from fieldguide.config.user_config import BUNDLED
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.pipeline.results import count_parameters
from fieldguide.transforms import Augmentation


def compose_run_config(*overrides):
    config = compose_config(create_loader(), list(overrides))
    return Job.from_hydra(config, config.hydra).validate_config()


@pytest.mark.parametrize(
    ("recipe", "class_count", "parameters", "optimizer", "steps"),
    [
        ("leaves/cnn", 100, 790_500, "Adam", 0),
        ("leaves/cnn_augmented", 100, 790_500, "Adam", 1),
        ("cats_dogs/cnn", 2, 2_967_650, "Adam", 0),
        ("cats_dogs/cnn_augmented", 2, 2_967_650, "Adam", 3),
        ("cats_dogs/cnn_scaled", 2, 2_967_650, "Adam", 3),
        ("flowers/cnn", 5, 1_644_557, "RMSprop", 0),
        ("flower_color/mlp", 10, 6_993_546, "Adam", 0),
        ("flower_color/cnn", 10, 8_130_122, "RMSprop", 0),
        ("flower_color/cnn_augmented", 10, 8_130_122, "RMSprop", 3),
    ],
)
def test_recipe_matches_the_published_network(recipe, class_count, parameters, optimizer, steps):
    run_config = compose_run_config(f"experiment={recipe}")
    spec = ImageSpec(size=run_config.data.size, channels=run_config.data.channels)
    card = ModelCard(
        classes=tuple(map(str, range(class_count))), image=spec, network=run_config.model
    )
    assert count_parameters(Classifier.from_card(card)).trainable == parameters
    assert run_config.optimizer["_target_"] == f"torch.optim.{optimizer}"
    assert (run_config.optimizer["eps"], run_config.model["init"]) == (1e-7, "glorot")
    assert (run_config.data.resize, run_config.fit.label_smoothing) == ("squash", 0)
    assert (
        len(
            Augmentation(
                run_config.augment.steps, (spec.channels, spec.size, spec.size), class_count
            ).steps
        )
        == steps
    )


def test_command_line_overrides_model_recipe():
    assert compose_run_config("model=cnn").augment.steps
    assert not compose_run_config("model=cnn", "augment=none").augment.steps
    assert compose_run_config("model=finetune", "optimizer=sgd").optimizer["lr"] == 0.02


def test_a_backbone_gets_the_size_of_its_weights():
    assert compose_run_config().data.size == 168
    assert compose_run_config("model.backbone=test_resnet.r160_in1k").data.size == 160


def test_user_configs_extend_and_override_bundled_configs(tmp_path, monkeypatch):
    files = {
        "conf/optimizer/adam.yaml": "_target_: torch.optim.Adam\nlr: 0.123",
        "conf/augment/mine.yaml": "steps: [erase]",
        "experiments/demo.yaml": "\ufeffseed: 7",
        "conf/config.yaml": "data: {split_seed: 3}",
        "experiments/study/wide.yaml": "# @package _global_\ndefaults: [/experiment/leaves/cnn]",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    run_config = compose_run_config("experiment=demo", "optimizer=adam", "augment=mine")
    assert (run_config.seed, run_config.optimizer["lr"], run_config.augment.steps) == (
        7,
        0.123,
        ["erase"],
    )
    assert run_config.data.split_seed == 3
    assert compose_run_config("experiment=study/wide").data.name == "leaves"


@pytest.mark.parametrize(
    "choice",
    [
        f"{file.parent.name}={file.stem}"
        for group in ("optimizer", "scheduler")
        for file in sorted((BUNDLED / "conf" / group).iterdir())
    ],
)
def test_each_optimizer_and_scheduler_reduces_the_loss(choice, shapes, tmp_path):
    run = fieldguide.train(shapes, *TINY_CNN, choice, "trainer.max_epochs=3", out=tmp_path)
    assert run.read_history()[-1].train_loss < run.read_history()[0].train_loss


@pytest.mark.parametrize("study", ["leaves", "cats_dogs", "flowers", "flower_color"])
def test_a_scratch_recipe_keeps_its_studys_split_and_has_no_backbone(study):
    scratch, published = (
        compose_run_config(f"experiment={study}/{name}") for name in ("scratch", "cnn")
    )
    ignored_keys = {"size", "resize", "batch_size"}
    assert scratch.data.model_dump(exclude=ignored_keys) == published.data.model_dump(
        exclude=ignored_keys
    )
    assert scratch.model["_target_"] == "fieldguide.models.LayerStack"
    assert compose_run_config(f"experiment={study}/best").data.name == study


def test_the_quick_recipe_changes_only_the_backbone_and_its_input():
    quick, default = compose_run_config("experiment=quick"), compose_run_config()
    assert quick.model == default.model | {"backbone": "mobilenetv3_large_100.ra_in1k"}
    assert (quick.data.size, quick.data.resize, quick.trainer) == (160, "crop", default.trainer)
