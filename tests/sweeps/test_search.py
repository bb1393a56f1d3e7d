import shutil

import pytest
from tiny import TINY_CNN

import fieldguide

optuna = pytest.importorskip("optuna")

SEARCH = (
    *TINY_CNN,
    "trainer.callbacks=[{_target_:hooks.StopAt}]",
    "trainer.max_epochs=3",
    "optimizer.lr=tag(log,interval(1e-5,1e-1))",
    "data.batch_size=range(4,9,4)",
    "augment=none,flip",
    "hydra/sweeper=optuna",
    "hydra.sweeper.metric=loss",
    "hydra.sweeper.pruner.n_startup_trials=1",
    "hydra.sweeper.pruner.n_warmup_steps=0",
)


def run_search(shapes, out, trials):
    return fieldguide.train(
        shapes, *SEARCH, f"hydra.sweeper.n_trials={trials}", multirun=True, out=out
    )


def load_study(directory):
    backend = optuna.storages.journal.JournalFileBackend(str(directory / "optuna.journal"))
    return optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))


@pytest.mark.slow
def test_a_search_prunes_and_resumes_to_the_same_trials(shapes, tmp_path, monkeypatch):
    uninterrupted = run_search(shapes, tmp_path / "uninterrupted", 6)
    trials = load_study(uninterrupted.path).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    assert not uninterrupted.failures
    statuses = [result.run.get_status() for result in uninterrupted.results]
    assert statuses == ["pruned" if t.state.name == "PRUNED" else "finished" for t in trials]
    assert len({trial.params["optimizer.lr"] for trial in trials}) == 6
    complete = [trial.value for trial in trials if trial.state.name == "COMPLETE"]
    assert complete == [run.metrics().val.loss for run in uninterrupted.runs]

    monkeypatch.setenv("STOP_AT_EPOCH", "1")
    with pytest.raises(KeyboardInterrupt):
        run_search(shapes, tmp_path / "interrupted", 6)
    monkeypatch.delenv("STOP_AT_EPOCH")
    run_search(shapes, tmp_path / "interrupted", 2)
    resumed = load_study(run_search(shapes, tmp_path / "interrupted", 6).path).trials
    assert [(t.params, t.state, t.value) for t in resumed] == [
        (t.params, t.state, t.value) for t in trials
    ]


@pytest.mark.slow
def test_failed_trials_are_retried_and_the_table_has_the_same_best_trial(shapes, tmp_path, capsys):
    space = ("optimizer.lr=interval(0.01,0.03)", "data.batch_size=4,8")
    fixed = (*TINY_CNN, "trainer.max_epochs=4", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3")
    data, out = tmp_path / "late", tmp_path / "search"
    assert len(fieldguide.train(data, *fixed, *space, multirun=True, out=out).failures) == 3
    shutil.copytree(shapes, data)
    again = fieldguide.train(data, *fixed, *reversed(space), multirun=True, out=out)
    assert (len(again.runs), len(again.table.rows), again.failures) == (3, 3, [])
    (best,) = (row for row in again.table.rows if row["best"])
    assert f"optimizer.lr={best['optimizer.lr']}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("hydra.sweeper.metric=test.accuracy", "validation metric"),
        ("seed=0,1", "over seed would optimize noise"),
        ("data.folds=3", "over data.fold would optimize noise"),
        ("hydra/sweeper=basic", "hydra/sweeper=optuna"),
    ],
)
def test_invalid_search_is_refused(extra, message, shapes, tmp_path):
    with pytest.raises(fieldguide.UserError, match=message):
        fieldguide.train(shapes, *SEARCH[:-3], extra, multirun=True, out=tmp_path)


def test_search_minimizes_a_user_metric_and_keeps_optuna_verbosity(shapes, tmp_path):
    verbosity = optuna.logging.get_verbosity()
    metric = (
        "+metrics.hamming._target_=torchmetrics.HammingDistance",
        "hydra.sweeper.metric=hamming",
    )
    overrides = (*SEARCH[:-3], *metric, "trainer.max_epochs=1", "hydra.sweeper.n_trials=2")
    sweep = fieldguide.train(shapes, *overrides, multirun=True, out=tmp_path)
    assert optuna.logging.get_verbosity() == verbosity
    assert load_study(tmp_path).direction is optuna.study.StudyDirection.MINIMIZE
    values = [trial.value for trial in load_study(tmp_path).trials]
    assert values == [run.metrics().val.hamming for run in sweep.runs]
