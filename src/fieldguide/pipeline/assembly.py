"""Builds a job's task from its config, and tries it, so that a mistake shows before any work."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.model_summary.model_summary import ModelSummary
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import Metric

from fieldguide.acceleration.apply import accelerate
from fieldguide.config.schema import RunConfig
from fieldguide.data.dataset import PreparedDataset
from fieldguide.errors import UserError, suggest_name
from fieldguide.instantiate import call_with_user_arguments, create_factory, instantiate_target
from fieldguide.metrics.collection import update_user_metric
from fieldguide.models.classifier import Classifier, ModelCard, get_logits
from fieldguide.tasks.classification import ClassificationTask
from fieldguide.terminal import stderr_console
from fieldguide.training.class_weights import compute_class_weights

_RESERVED_METRIC_NAMES = {"n", "loss", "accuracy", "group_count", "accuracy_interval"}


def build_task(config: RunConfig, dataset: PreparedDataset, precision: str) -> ClassificationTask:
    """Return the task that `config` describes, with its initial weights, on the CPU."""
    torch.manual_seed(config.seed)
    card = ModelCard(
        classes=dataset.classes, image=dataset.spec, network=config.model, precision=precision
    )
    classifier, num_classes = Classifier.from_card(card).train(), len(dataset.classes)
    accelerate(classifier, config.accelerate)
    weights = compute_class_weights(config.fit.class_weights, dataset)
    scheduler = dict(config.scheduler)
    if (interval := scheduler.pop("interval", "epoch")) not in ("step", "epoch"):
        raise UserError(f"scheduler.interval is step or epoch, not '{interval}'.")
    task = call_with_user_arguments(
        "task",
        create_factory(config.task, "task"),
        network=classifier,
        num_classes=num_classes,
        loss=_build_loss(config, dataset, weights),
        metrics={name: _build_metric(name, c, num_classes) for name, c in config.metrics.items()},
        optimizer=_create_optimizer_factory(config),
        scheduler=create_factory(scheduler, "scheduler") if scheduler.get("_target_") else None,
        scheduler_interval=interval,
        class_weights=weights,
    )
    if not isinstance(task, ClassificationTask):
        raise UserError("task._target_ must name a subclass of fieldguide.ClassificationTask.")
    return task


def check_task(task: ClassificationTask, config: RunConfig, has_validation: bool) -> None:
    """Raise UserError if the model, the optimizer, the scheduler or the monitor cannot work."""
    classifier, spec = task.classifier, task.classifier.card.image
    shape = spec.channels, spec.size, spec.size
    # A Backbone has tried its encoder, which takes long.
    if not hasattr(task.network, "describe_encoder") or type(task) is not ClassificationTask:
        images = torch.rand(2, *shape, generator=torch.Generator())
        task.eval()
        with _report_failure(f"The model fails on images of {'×'.join(map(str, shape))}"):
            logits, task_logits = classifier(images), get_logits(task(images))
        task.train()
        if logits.shape != (2, task.num_classes):
            raise UserError(
                f"The model gives {tuple(logits.shape[1:])} outputs for {task.num_classes} "
                "classes. Give it a num_classes argument, and return a logit for each class."
            )
        if type(task).forward is not ClassificationTask.forward and not logits.allclose(
            task_logits
        ):
            raise UserError(
                "The task's forward changes the logits, but only the model is saved and predicts. "
                "Move that computation into the module of model._target_."
            )
    optimizer = call_with_user_arguments("optimizer", task.create_optimizer)
    scheduler = None
    if task.scheduler_factory:
        is_unlimited = config.trainer.get("max_epochs") == config.trainer.get("max_steps", -1) == -1
        step_count = None if is_unlimited else 100
        scheduler = call_with_user_arguments(
            "scheduler", task.create_scheduler, optimizer, step_count
        )
        with _report_failure(f"Bad scheduler {config.scheduler}"):
            scheduler.step(*[1.0] * isinstance(scheduler, ReduceLROnPlateau))  # type: ignore[arg-type]
    if not has_validation and (config.fit.patience or isinstance(scheduler, ReduceLROnPlateau)):
        raise UserError(
            "fit.patience and scheduler=plateau need validation. Raise data.val_fraction."
        )
    if (monitor := config.fit.monitor) not in (known := ["loss", "accuracy", *config.metrics]):
        raise UserError(
            f"fit.monitor={monitor} is none of {', '.join(known)}.{suggest_name(monitor, known)}"
        )


def summarize_model(classifier: Classifier) -> str:
    """Return Lightning's table of layers. An encoder, which takes long, is not run for it."""
    module, spec = LightningModule(), classifier.card.image
    for name, child in classifier.network.named_children():
        module.add_module(name, child)
    if not classifier.has_encoder:
        vars(module)["forward"] = classifier.forward
        module.example_input_array = torch.zeros(2, spec.channels, spec.size, spec.size)
    with torch.random.fork_rng([]):
        return str(ModelSummary(module))


def _build_loss(config: RunConfig, dataset: PreparedDataset, weights: torch.Tensor | None) -> Any:
    smoothing, num_classes = config.fit.label_smoothing, len(dataset.classes)
    offered = {"weight": weights, "label_smoothing": smoothing, "num_classes": num_classes}
    factory = create_factory(config.loss, "loss", **offered)
    if weights is not None and factory.keywords.get("weight") is not weights:
        raise UserError("fit.class_weights needs a loss with an unset argument `weight`.")
    if smoothing and "label_smoothing" not in factory.keywords:
        stderr_console.print(f"The loss has no label_smoothing, so fit's {smoothing} is not used.")
    loss = call_with_user_arguments("loss", factory)
    if hasattr(loss, "check_dataset"):
        loss.check_dataset(dataset)
    return loss


def _build_metric(name: str, config: dict[str, Any], num_classes: int) -> Metric:
    key = f"metrics.{name}"
    metric = instantiate_target(config, key, num_classes=num_classes, task="multiclass")
    if name in _RESERVED_METRIC_NAMES or not isinstance(metric, Metric):
        raise UserError(f"{key} must be a torchmetrics Metric, with no built-in metric's name.")
    with _report_failure(f"{key} does not give one number for {num_classes} classes"):
        probe = metric.clone()
        update_user_metric(probe, torch.eye(num_classes), torch.arange(num_classes))
        float(probe.compute())
    return metric


def _create_optimizer_factory(config: RunConfig) -> Any:
    if not isinstance(lr := config.optimizer.get("lr"), int | float) or lr < 0:
        raise UserError(f"optimizer.lr must be a number of at least 0, not {lr!r}.")
    # Lightning cannot clip the gradients of a fused optimizer in mixed precision.
    is_fused = not config.trainer.get("gradient_clip_val")
    return create_factory(config.optimizer, "optimizer", fused=is_fused)


@contextmanager
def _report_failure(context: str) -> Iterator[None]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise UserError(f"{context}: {error}") from error
