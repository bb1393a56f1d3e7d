import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fieldguide.cli.main import main

FILES = {
    "conf/config.yaml": "seed: 1\nnote: local",
    "conf/augment/local.yaml": "steps: [erase]",
    "conf/optimizer/adam.yaml": "lr: 0.1",
    "conf/separate.yaml": "defaults: [model: mlp]\ndata: {size: 12}",
    "conf/derived.yaml": "defaults: [config, override model: mlp, _self_]\nseed: 3",
    "experiments/mine.yaml": "seed: 7",
    "lab/optimizer/adam.yaml": "lr: 0.2",
    "lab/loss/lab_loss.yaml": "_target_: lab.Loss",
    "lab/config.yaml": "seed: 2",
}


@pytest.fixture(autouse=True)
def _user_files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read_output(capsys):
    def run_train(*arguments):
        assert main(["train", *arguments]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run_train


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("photos -p data.path", "photos"),
        ("-p seed", 1),
        ("-p seed -m seed=5,6", 5),
        ("-p seed +experiment=mine", 7),
        ("-p seed --config-dir lab", 2),
        ("-p optimizer.lr optimizer=adam", 0.1),
        ("-p optimizer.lr optimizer=adam --config-dir lab", 0.2),
        ("-p seed --config-name separate", 0),
        ("-p data.size --config-name separate.yaml", 12),
        ("-p seed --config-name derived", 3),
        ("-p note --config-name derived", "local"),
        ("-p data.size --config-name derived", 32),
        ("-p note model=mlp note=${hydra:runtime.choices.model}", "mlp"),
        ("-p loss loss._target_=own.Loss +loss.margin=1", {"_target_": "own.Loss", "margin": 1}),
        ("-p task task._target_=own.Task", {"_target_": "own.Task"}),
        ("-p callbacks callbacks=null", {}),
        ("-p trainer.max_epochs trainer.max_steps=9", -1),
        ("-p trainer.max_epochs trainer.max_steps=9 trainer.max_epochs=2", 2),
        ("-p trainer.max_epochs trainer.max_steps=-1 model=mlp", 30),
    ],
)
def test_cfg_prints_the_composed_value(arguments, expected, read_output):
    assert yaml.safe_load(read_output("--cfg", "job", *arguments.split())) == expected
    assert not Path("runs").exists()


def test_cfg_selects_sections_and_resolves_on_request(read_output):
    job, hydra, both = (yaml.safe_load(read_output("--cfg", c)) for c in ("job", "hydra", "all"))
    assert (list(hydra), set(both)) == (["hydra"], {*job, "hydra"})
    assert "hydra" not in job
    assert job["data"]["size"].startswith("${input_size:")
    assert yaml.safe_load(read_output("--cfg", "job", "--resolve"))["data"]["size"] == 168


def test_a_complete_config_gains_no_keys_from_default_options(read_output):
    text = read_output("--cfg", "job", "model=cnn", "optimizer=sgd", "scheduler=step")
    Path("conf/saved.yaml").write_text(text)
    assert yaml.safe_load(read_output("--cfg", "job", "-cn", "saved")) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config-name missing", "no missing.yaml"),
        ("--config-dir missing", "missing is not a directory"),
        ("--resolve", "need --cfg"),
        ("--cfg job model=cnnn", "Did you mean 'cnn'"),
        ("--info config data.sise=3", "Did you mean 'data.size'"),
        ("-sc install=dos", "bash, zsh or fish"),
    ],
)
def test_an_invalid_flag_is_a_user_error(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_info_prints_the_search_path_and_the_defaults(read_output, monkeypatch, caplog):
    # Hydra prints through the root logger. Both fixtures restore it.
    monkeypatch.setattr(logging.root, "handlers", [])
    caplog.set_level(logging.DEBUG)
    output = read_output("model=cnn", "--config-dir", "lab", "--info")
    assert output.index("/lab ") < output.index("file:///", output.index("| fieldguide"))
    assert "model: cnn" in output


def test_help_lists_bundled_and_user_options(read_output):
    groups = " ".join(read_output("--help", "--config-dir", "lab").partition("groups, ")[2].split())
    for expected in ("flip_rotate, local", "focal, lab_loss", "mine", "callbacks: ema", "scratch"):
        assert expected in groups


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fieldguide tr", "train"),
        ("fieldguide train photos -m augment=l", "augment=local"),
        ("fieldguide train exp", "experiment="),
        ("fieldguide train +experiment=mi", "+experiment=mine"),
        ("fieldguide inspect loss=focal seed=0,1 loss.g", "loss.gamma="),
        ("fieldguide train ./ph", ""),
        ("fieldguide train --c", ""),
        ("fieldguide predict mod", ""),
    ],
)
def test_completion_query(line, expected, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.strip() == expected


@pytest.mark.slow
def test_completion_in_bash(tmp_path):
    program = tmp_path / "fieldguide"
    program.write_text(f"#!{sys.executable}\nfrom fieldguide.cli.main import main\nmain()")
    program.chmod(0o755)
    script = """
        eval "$(fieldguide -sc install=bash)"
        COMP_LINE="fieldguide train photos loss=f" COMP_CWORD=3
        hydra_bash_completion
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert output.strip() == "loss=focal"
