"""One job, from a config and its data to a finished run directory."""

import math
import platform
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from fieldguide.acceleration.hardware import get_device_name
from fieldguide.config.schema import RunConfig
from fieldguide.data.datamodule import ImageDataModule
from fieldguide.data.dataset import PreparedDataset
from fieldguide.errors import UserError
from fieldguide.instantiate import instantiate_target
from fieldguide.pipeline.assembly import build_task, check_task
from fieldguide.pipeline.results import (
    count_parameters,
    log_confusion_matrix,
    save_and_score,
    write_data_files,
    write_held_out_predictions,
)
from fieldguide.reports.run_report import write_report
from fieldguide.runs.directory import RunDirectory
from fieldguide.runs.records import RunMetrics, Seconds
from fieldguide.tasks.encoder_setup import prepare_encoder
from fieldguide.training.callbacks import EpochSeed, TensorBoardExtras
from fieldguide.training.checkpoint import ResumeCheckpoint, migrate_checkpoint
from fieldguide.training.isolation import reraise_worker_errors
from fieldguide.training.loggers import close_loggers, log_hyperparameters, log_results
from fieldguide.training.lr_finder import find_learning_rate
from fieldguide.training.trainer import Hardware, build_trainer, resolve_max_epochs

_RECORDED_PACKAGES = ("fieldguide", "torch", "torchvision", "lightning", "timm", "pillow", "numpy")
_MAX_LOG_INTERVAL = 50


class TrainingPipeline:
    """The constructor checks the whole config and writes nothing; `run_job` does the work."""

    def __init__(self, config: RunConfig, dataset: PreparedDataset, run: RunDirectory) -> None:
        self.config, self.dataset, self.run = config, dataset, run
        self.hardware = Hardware.from_config(config.trainer)
        batch_size, training_count = config.data.batch_size, len(dataset.split_indices["train"])
        self.datamodule = ImageDataModule(
            dataset, dataset.spec.size, batch_size, config.augment.steps, config.seed
        )
        self.datamodule.setup()
        self.task = build_task(config, dataset, self.hardware.precision)
        self.datamodule.is_channels_last = self.task.classifier.is_channels_last
        fit = config.fit
        self.checkpoint = ResumeCheckpoint(run.checkpoint_file, fit.keep, fit.monitor, fit.patience)

        arguments = {
            # With Lightning's interval, a short epoch would log none of its steps.
            "log_every_n_steps": min(_MAX_LOG_INTERVAL, math.ceil(training_count / batch_size)),
            "default_root_dir": str(run.path),
            **resolve_max_epochs(config.trainer, training_count),
        }
        if not len(dataset.split_indices["val"]):
            arguments["limit_val_batches"] = 0
        self.has_validation = arguments.get("limit_val_batches") != 0
        callbacks = [
            EpochSeed(config.seed),
            *(instantiate_target(c, f"callbacks.{n}") for n, c in config.callbacks.items() if c),
            *([instantiate_target(config.trial, "trial")] if config.trial else []),
        ]
        loggers = []
        if not arguments.get("fast_dev_run"):
            callbacks += [TensorBoardExtras(any(run.path.glob("events.out.*"))), self.checkpoint]
            offered = {"save_dir": str(run.path), "name": run.path.name}
            try:
                loggers = [instantiate_target(config.logger, "logger", **offered)]
            except ModuleNotFoundError as error:
                raise UserError(f"The logger needs a package that is missing: {error}") from error
        self.trainer = build_trainer(arguments, self.hardware, callbacks, loggers)
        check_task(self.task, config, self.has_validation)
        has_batch_norm = any(
            isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.training
            for module in self.task.modules()
        )
        minimum = self.hardware.process_count * (2 if has_batch_norm else 1)
        if min(batch_size, training_count) < minimum:
            raise UserError(f"This model needs a data.batch_size of at least {minimum} here.")

    def describe_environment(self) -> dict[str, Any]:
        """Return the hardware and the versions, for run.json."""
        return {
            "device": get_device_name(self.hardware.device),
            "processes": self.hardware.process_count,
            "threads": torch.get_num_threads(),
            "precision": self.hardware.precision,
            "platform": platform.platform(),
            "python": platform.python_version(),
            **{name: version(name) for name in _RECORDED_PACKAGES},
        }

    def run_fast_dev(self) -> None:
        """Run the few batches of `trainer.fast_dev_run`, and write nothing."""
        if self.task.classifier.has_encoder:
            # Solving the head and caching features would pass every image through the encoder.
            vars(self.task)["configure_callbacks"] = list
        with reraise_worker_errors():
            self.trainer.fit(self.task, self.datamodule)

    def run_job(self, hyperparameters: Mapping[str, Any], start_time: float) -> RunMetrics:
        """Train or resume, score, and write the run directory.

        Args:
            hyperparameters: What loggers show beside the metrics.
            start_time: The `time.perf_counter()` from which the run's total time counts.
        """
        log_hyperparameters(self.trainer, hyperparameters)
        try:
            metrics = self._train_and_score(start_time)
            step = self.checkpoint.global_step
            log_confusion_matrix(self.trainer, self.run, metrics, step)
            log_results(self.trainer, hyperparameters, metrics, step)
        except BaseException:
            close_loggers(self.trainer, exit_code=1)
            raise
        close_loggers(self.trainer, exit_code=0)
        write_report(self.run, metrics)
        self.run.write_metrics(metrics)
        return metrics

    def _train_and_score(self, start_time: float) -> RunMetrics:
        run, task, datamodule, checkpoint = self.run, self.task, self.datamodule, self.checkpoint
        write_data_files(run, self.dataset)
        if is_resuming := run.checkpoint_file.exists():
            migrate_checkpoint(run.checkpoint_file, task)
        # Once here, rather than in each process of DDP.
        task.to(self.hardware.device)
        held_out = prepare_encoder(task, datamodule, self.hardware.precision, solve=not is_resuming)
        if not is_resuming:
            write_held_out_predictions(run, self.dataset, held_out)
        if self.config.fit.find_lr and not is_resuming:
            task.learning_rate = find_learning_rate(
                task, datamodule, self.hardware, run.lr_plot_file
            )

        fit_start = time.perf_counter()
        with reraise_worker_errors():
            self.trainer.fit(
                task, datamodule, ckpt_path=run.checkpoint_file if is_resuming else None
            )
        fit_seconds = time.perf_counter() - fit_start

        # Evaluating in several processes would cost more in start-up than it saves.
        evaluator = self.trainer
        if self.hardware.process_count > 1:
            limit = {"limit_val_batches": self.trainer.limit_val_batches}
            evaluator = build_trainer(limit, self.hardware.for_one_process())
        checkpoint.restore_final_weights(task)
        if self.has_validation and not checkpoint.is_validated:
            (logged,) = evaluator.validate(task, datamodule, verbose=False)
            checkpoint.add_final_validation(task, logged)
        kept_epoch = checkpoint.restore_kept_weights(task)
        run.write_history(checkpoint.history)
        if len(self.dataset.split_indices["test"]):
            (logged,) = evaluator.test(task, datamodule, verbose=False)
            for logger in self.trainer.loggers if evaluator is not self.trainer else ():
                logger.log_metrics(dict(logged), checkpoint.global_step)
        results = save_and_score(run, task.to(self.hardware.device), datamodule)

        epoch_seconds = [record.seconds for record in checkpoint.history]
        # A resumed run also counts the epochs that were trained before it.
        total = time.perf_counter() - start_time + max(0, sum(epoch_seconds) - fit_seconds)
        return RunMetrics(
            classes=list(self.dataset.classes),
            parameters=count_parameters(task.classifier),
            seconds=Seconds(total=total, epochs=epoch_seconds),
            kept_epoch=kept_epoch,
            found_lr=task.learning_rate if self.config.fit.find_lr else None,
            **results,
        )
