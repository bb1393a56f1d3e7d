import gc
import sys
from dataclasses import dataclass
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from tiny import TINY_CNN

import fieldguide
from fieldguide.cli import main as cli
from fieldguide.runs.records import RunStatus

ONE_EPOCH = (*TINY_CNN, "trainer.max_epochs=1")
CALLBACK_SOURCE = """
from pathlib import Path
from hydra.experimental.callback import Callback

class EventLog(Callback):
    def on_run_start(self, config, **kwargs):
        self.events = ["run_start"]
    def on_job_start(self, config, **kwargs):
        self.events.append("job_start")
        Path(config.hydra.runtime.output_dir, "started.txt").touch()
    def on_job_end(self, config, job_return, **kwargs):
        self.events.append(job_return.status.name)
    def on_run_end(self, config, **kwargs):
        Path("events.txt").write_text(" ".join(self.events))
"""


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_single_run_has_callbacks_interpolations_and_run_dir(shapes, tmp_path):
    Path("event_log.py").write_text(CALLBACK_SOURCE)
    Path("lab").mkdir()
    Path("lab/logged.yaml").write_text("hydra: {callbacks: {log: {_target_: event_log.EventLog}}}")
    overrides = (*ONE_EPOCH, "hydra.run.dir=out/${hydra.runtime.choices.model}")
    files = {"config_dir": "lab", "config_name": "logged"}
    run = fieldguide.train(shapes, *overrides, "note=${hydra:runtime.output_dir}", **files)
    assert run.read_config()["note"] == str(run.path) == str(tmp_path / "out" / "cnn")
    assert (run.path / "started.txt").exists()
    assert Path("events.txt").read_text() == "run_start job_start COMPLETED"
    expected_flags = [f"--config-dir={tmp_path / 'lab'}", "--config-name=logged"]
    assert run.read_metadata().arguments[-2:] == expected_flags

    with pytest.raises(fieldguide.UserError, match="missing"):
        fieldguide.train("missing", *overrides, out="failed", **files)
    assert Path("events.txt").read_text() == "run_start job_start FAILED"


def test_a_sweep_has_glob_interpolations_and_sweep_dir(shapes, tmp_path):
    overrides = (
        *ONE_EPOCH,
        "augment=glob(flip*)",
        "seed=${hydra:job.num}",
        "note=${hydra:runtime.output_dir}",
        "hydra.sweep.dir=out/2024_01",
    )
    sweep = fieldguide.train(shapes, *overrides, multirun=True)
    assert sweep.path == tmp_path / "out" / "2024_01"
    for index, (run, option) in enumerate(zip(sweep.runs, ("flip", "flip_rotate"), strict=True)):
        assert run.read_metadata().choices["augment"] == option
        assert (run.read_config()["seed"], run.read_config()["note"]) == (index, str(run.path))
    assert fieldguide.train(shapes, *overrides, multirun=True).runs == sweep.runs


def test_the_config_of_a_run_repeats_it(cnn_run):
    run = fieldguide.train(config_dir=cnn_run, out=cnn_run)
    assert run == cnn_run


@pytest.mark.parametrize("folds", [(), ("data.folds=3",)])
def test_fast_dev_run_succeeds_and_writes_nothing(folds, shapes, tmp_path, capsys):
    assert cli.main(["train", str(shapes), *TINY_CNN, *folds, "trainer.fast_dev_run=true"]) == 0
    assert capsys.readouterr().out == ""
    assert not list(tmp_path.iterdir())


def test_a_sweep_refuses_fast_dev_run(shapes, tmp_path):
    with pytest.raises(fieldguide.UserError, match=r"trainer\.fast_dev_run"):
        fieldguide.train(shapes, *TINY_CNN, "trainer.fast_dev_run=false,true", multirun=True)
    assert not list(tmp_path.iterdir())


def test_each_job_of_a_command_line_sweep_tunes_its_process(monkeypatch):
    calls = []
    monkeypatch.setattr(cli, "tune_process", lambda: calls.append(1))
    assert cli.main(["train", "-m", "missing", "model=mlp", "seed=0,1"]) == 1
    assert len(calls) == 3


@dataclass
class HostConfig:
    host_key: int = 1


def test_train_inside_a_hydra_program_leaves_its_state(shapes, tmp_path, monkeypatch):
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("host_key: 2\nhydra: {job: {name: host}}")
    monkeypatch.setattr(sys, "argv", ["host", "hydra/job_logging=none", "hydra/hydra_logging=none"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    OmegaConf.register_new_resolver("input_size", lambda: "host", replace=True)
    states, results = [], []

    def record_state():
        probe = OmegaConf.create({"job": "${hydra:job.name}", "size": "${input_size:}"})
        state = HydraConfig.get().runtime.output_dir, hydra.version.getbase(), list(sys.path)
        states.append((*state, probe.job, probe.size, gc.get_freeze_count() > 0))

    @hydra.main(version_base="1.2", config_path=str(tmp_path / "conf"), config_name="config")
    def run_host(config):
        ConfigStore.instance().store("config", HostConfig)
        gc.freeze()
        record_state()
        results.append(fieldguide.train(shapes, *ONE_EPOCH, multirun=True, out="sweep").runs[0])
        record_state()
        gc.unfreeze()
        assert "config.yaml" in ConfigStore.instance().repo

    run_host()
    assert states[0] == states[1]
    assert results[0].get_status() is RunStatus.FINISHED
