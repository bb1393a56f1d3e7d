"""Sends a run's hyperparameters and final metrics to Lightning's loggers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from fieldguide.runs.records import RunMetrics


def create_mlflow_logger(save_dir: str, tracking_uri: str | None = None, **options: Any) -> Any:
    """Return an MLFlowLogger, by default on `mlflow.db` beside the run directory `save_dir`."""
    local_store = f"sqlite:///{Path(save_dir).with_name('mlflow.db')}"
    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or local_store
    return MLFlowLogger(**{"run_name": Path(save_dir).name, **options}, tracking_uri=uri)


def log_hyperparameters(trainer: Trainer, hyperparameters: Mapping[str, Any]) -> None:
    """TensorBoard gets them with the results, or its HParams tab would have no metrics."""
    for logger in trainer.loggers:
        if not isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(dict(hyperparameters))


def log_results(
    trainer: Trainer, hyperparameters: Mapping[str, Any], metrics: RunMetrics, step: int
) -> None:
    """Log the saved model's metrics as `result/SPLIT_NAME`, at `step`."""
    results = {
        f"result/{split}_{name}": value
        for split in ("val", "test", "train")  # hyperparameters are to be chosen on the first
        for name, value in getattr(metrics, split).model_dump().items()
        if isinstance(value, float)
    }
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(dict(hyperparameters), results, step)
        else:
            logger.log_metrics(results, step)
        logger.finalize("success")


def close_loggers(trainer: Trainer, exit_code: int) -> None:
    """End a W&B run, or the next job of a sweep would continue it."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(exit_code)
