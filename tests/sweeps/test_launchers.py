import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hooks import spied, spy_on
from tiny import TINY_CNN, read_predictions_csv, run_command

import fieldguide
from fieldguide.runs.directory import find_runs

SWEEP = (*TINY_CNN, "trainer.max_epochs=30", "seed=0,1")
# Sums are bit-identical only with the same number of threads.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def read_results(directory):
    rows = fieldguide.table(directory).rows
    rows_without_timing = [
        {key: cell for key, cell in row.items() if "second" not in key} for row in rows
    ]
    return rows_without_timing, [read_predictions_csv(run) for run in find_runs(directory)]


@pytest.fixture(scope="module")
def serial_results(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("serial_results")
    process = run_command("train", "-m", shapes, *SWEEP, f"out={out}", env=os.environ | ONE_THREAD)
    assert process.returncode == 0, process.stderr
    return read_results(out)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_serial_table(launcher, serial_results, shapes, tmp_path):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    arguments = (shapes, *SWEEP, f"hydra/launcher={launcher}", "out=sweep")
    process = run_command("train", "-m", *arguments, cwd=tmp_path, env=os.environ | ONE_THREAD)
    assert process.returncode == 0, process.stderr
    assert read_results(tmp_path / "sweep") == serial_results
    assert list(tmp_path.iterdir()) == [tmp_path / "sweep"]


@pytest.mark.slow
def test_joblib_divides_the_cores(shapes, tmp_path):
    joblib = pytest.importorskip("joblib")
    unlimited = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    arguments = (shapes, *SWEEP, "trainer.max_epochs=1", "hydra/launcher=joblib")
    assert run_command("train", "-m", *arguments, f"out={tmp_path}", env=unlimited).returncode == 0
    threads = [run.read_metadata().environment["threads"] for run in find_runs(tmp_path)]
    assert len(threads) == 2
    assert max(threads) <= max(1, joblib.cpu_count() // 2)


@pytest.mark.slow
def test_ray_gives_the_serial_table_after_losing_a_node(serial_results, shapes, tmp_path):
    pytest.importorskip("ray")
    # Ray probes external addresses at startup, so it runs in a loopback-only network namespace.
    namespace_command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.name == "posix" and os.geteuid():
        namespace_command.append("--map-root-user")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    if subprocess.run([*namespace_command, "true"], capture_output=True).returncode:
        pytest.skip("may not make a network namespace")
    script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), tmp_path, shapes, *SWEEP]
    process = subprocess.run(
        [*namespace_command, *script],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | ONE_THREAD,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Continuing the run" in process.stdout + process.stderr
    assert read_results(tmp_path) == serial_results


@pytest.mark.slow
def test_two_processes_partition_the_images_inside_a_sweep(shapes, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    recipe = (*TINY_CNN, "trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=6")
    swept = ("optimizer.lr=0.02,1e30", spy_on(tmp_path))
    sweep = fieldguide.train(shapes, *recipe, *swept, multirun=True, out=tmp_path / "sweep")
    (run,), (failed,) = sweep.runs, sweep.failures
    assert failed.failure.startswith("The loss became NaN")
    metrics = run.metrics()
    assert metrics.val.n % 2, "an odd number would be padded by a DistributedSampler"
    for split in ("train", "val"):
        records = [record for record in spied(tmp_path, split) if record["epoch"] == 5]
        seen = Counter(row for record in records for row in record["rows"])
        assert {record["rank"] for record in records} == {0, 1}
        assert (len(seen), set(seen.values())) == (getattr(metrics, split).n, {1})
    assert run.read_history()[metrics.kept_epoch - 1].val_accuracy == pytest.approx(
        metrics.val.accuracy
    )
    assert len({prediction.path for prediction in run.read_predictions()}) == metrics.test.n == 9
    assert metrics.test.accuracy > 0.85
    assert len(list(run.path.glob("events*"))) == 2  # the curves and the result
    assert "distributed" not in "".join(capfd.readouterr()).lower()


def test_two_devices_under_a_launcher_are_refused_before_any_job(shapes, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    arguments = (*SWEEP, "trainer.devices=2", "hydra/launcher=joblib")
    with pytest.raises(fieldguide.UserError, match="omit the launcher"):
        fieldguide.train(shapes, *arguments, multirun=True, out=tmp_path)
    assert not list(find_runs(tmp_path))
