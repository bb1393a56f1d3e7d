import pytest
from omegaconf import OmegaConf
from tiny import TINY_CNN

import fieldguide
from fieldguide import UserError
from fieldguide.config.compose import compose_config, create_loader, resolve_config
from fieldguide.config.user_config import BUNDLED

VALUES = """
trainer: {max_epochs: 7}
data: {size: 64}
optimizer: {lr: 0.5}
model: {backbone: test_resnet}
"""
KEYS = ("trainer.max_epochs", "data.size", "optimizer.lr", "model.backbone")
BUNDLED_TEXT = (BUNDLED / "conf" / "config.yaml").read_text()
ABSENT = "absent"


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def select_values(tmp_path):
    def select(text, overrides, *keys):
        (tmp_path / "conf" / "config.yaml").write_text(text)
        config = compose_config(create_loader(), overrides.split())
        return [OmegaConf.select(config, key, default=ABSENT) for key in keys]

    return select


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "defaults",
    [
        "",
        "defaults: []",
        "defaults: [_self_]",
        "defaults: [model: finetune]",
        "defaults: [_self_, override /model: finetune]",
        "defaults: [experiment: quick, _self_]",
        "defaults: [augment: none, optimizer: sgd, scheduler: none, model: pretrained, "
        "data: folder, experiment: null, _self_]",
    ],
)
def test_user_config_overrides_group_defaults(select_values, defaults):
    assert select_values(defaults + VALUES, "", *KEYS) == [7, 64, 0.5, "test_resnet"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.max_epochs=1 data.size=8 optimizer.lr=2 model.backbone=x", [1, 8, 2, "x"]),
        ("model=finetune optimizer=sgd", [7, 64, 0.5, "test_resnet"]),
        ("model=cnn", [7, 64, 0.5, ABSENT]),
        ("model=custom", [7, 64, 0.5, ABSENT]),
        ("experiment=demo", [8, 16, 0.5, ABSENT]),
        ("experiment=quick", [7, 160, 0.5, "mobilenetv3_large_100.ra_in1k"]),
    ],
)
def test_command_line_and_experiment_override_user_config(select_values, overrides, expected):
    assert select_values(VALUES, overrides, *KEYS) == expected


@pytest.mark.parametrize(
    ("text", "overrides", "key", "expected"),
    [
        ("augment: {steps: [erase]}", "model=cnn", "augment.steps", ["erase"]),
        ("augment: {steps: [erase]}", "augment=none", "augment.steps", []),
        ("augment: {steps: [erase]}", "experiment=demo", "augment.steps", []),
        ("data: {path: photos}", "data=leaves", "data.path", None),
        ("data: {path: photos}", "data=folder", "data.path", "photos"),
        ("data: {name: leaves}", "data=digits", "data.name", "digits"),
        ("optimizer: {betas: [0.8, 0.9]}", "optimizer=sgd", "optimizer.betas", ABSENT),
        ("model: {mirror: true}", "model=cnn", "model.mirror", True),
        ("model: {layers: [relu]}", "model=cnn", "model.layers", ["relu"]),
        ("model: {_target_: own.Net}", "", "model.backbone", ABSENT),
        ("model: {_target_: own.Net}", "model=custom", "model._target_", "own.Net"),
        ("model: {_target_: own.Net, width: 3}", "model=cnn", "model.width", ABSENT),
        (
            "defaults: [model: cnn]\nmodel: {layers: [relu]}",
            "model=mlp",
            "model.layers.0.dense",
            256,
        ),
        ("defaults: [optimizer: sgd]", "model=cnn", "hydra.runtime.choices.optimizer", "sgd"),
        ("defaults: [model: mlp]", "experiment=demo", "hydra.runtime.choices.model", "cnn"),
        ("defaults: [model: mlp]", "model=cnn", "hydra.runtime.choices.model", "cnn"),
        ("defaults: [override hydra/sweeper: optuna]", "", "hydra.sweeper.n_trials", 20),
        ("defaults: [override hydra/job_logging: disabled]", "", "hydra.job_logging.version", 1),
        ("hydra: {searchpath: ['pkg://json']}", "", "hydra.job.chdir", False),
        ("note: size ${data.size}", "model=mlp", "note", "size 32"),
    ],
)
def test_option_selection_with_user_config(select_values, text, overrides, key, expected):
    assert select_values(text, overrides, key) == [expected]


def test_defaults_list_can_include_other_files(select_values, tmp_path):
    (tmp_path / "conf" / "lab.yaml").write_text("seed: 4\ndata: {size: 20}")
    text = "defaults: [lab, model: cnn, _self_]\nseed: 5"
    assert select_values(text, "", "seed", "data.size") == [5, 20]


@pytest.mark.parametrize("text", ["", BUNDLED_TEXT], ids=["empty", "bundled"])
@pytest.mark.parametrize("overrides", [[], ["model=cnn"], ["experiment=leaves/cnn"]])
def test_user_config_without_changes_has_no_effect(text, overrides, tmp_path):
    expected = resolve_config(compose_config(create_loader(), overrides))
    (tmp_path / "conf" / "config.yaml").write_text(text)
    assert resolve_config(compose_config(create_loader(), overrides)) == expected


def test_edited_values_in_a_copy_of_the_bundled_config_apply(select_values):
    text = BUNDLED_TEXT.replace("max_epochs: 20", "max_epochs: 7")
    assert select_values(text, "", "trainer.max_epochs", "data.size") == [7, 168]


@pytest.mark.parametrize("text", ["model: cnn", "data:", "- seed", "defaults: cnn"])
def test_malformed_user_config_is_a_user_error(select_values, text):
    with pytest.raises(UserError, match=r"conf/config\.yaml"):
        select_values(text, "")


def test_sweep_jobs_follow_the_same_precedence(shapes, tmp_path):
    text = "trainer: {max_epochs: 1}\nmodel: {backbone: test_resnet}"
    (tmp_path / "conf" / "config.yaml").write_text(text)
    (run,) = fieldguide.train(shapes, *TINY_CNN, multirun=True, out=tmp_path / "sweep").runs
    assert len(run.read_history()) == 1
    assert "backbone" not in run.read_config()["model"]
