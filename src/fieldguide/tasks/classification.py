"""The LightningModule that trains, validates, tests and predicts with every model."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from timm.optim import param_groups_weight_decay  # type: ignore[attr-defined]
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric

from fieldguide.data.datamodule import Batch
from fieldguide.errors import UserError
from fieldguide.instantiate import bind_accepted
from fieldguide.metrics.collection import EpochMetrics
from fieldguide.metrics.confusion import compute_per_class_accuracy
from fieldguide.models.classifier import Classifier, get_logits
from fieldguide.models.protocols import HasEpochSchedule, HasParameterGroups
from fieldguide.tasks.encoder_setup import EncoderSetup
from fieldguide.tasks.losses import CrossEntropyLoss

_MAX_LOGGED_CLASSES = 200
_OBJECT_ARGUMENTS = ("network", "loss", "metrics", "optimizer", "scheduler", "class_weights")
_DEFAULT_OPTIMIZER = partial(torch.optim.AdamW, lr=1e-3)


class ClassificationTask(LightningModule):
    """Single-label classification. Override `compute_loss` for a method of your own.

    A batch is a pair of float images (N, C, H, W) and targets. `train/loss` is the value of
    `compute_loss`. `val/loss` and `test/loss` are always the class-weighted cross-entropy, so that
    they compare across methods.

    Args:
        network: Maps images to logits (N, num_classes), or to a tuple that starts with them.
        num_classes: The number of classes.
        loss: Maps logits and targets to a scalar. One whose `requires_images` is true gets the
            images as a third argument. The default is cross-entropy.
        metrics: torchmetrics by name, or a list of them. Each gets the probabilities and the
            labels in validation and test, and is logged as `val/NAME` and `test/NAME`.
        optimizer: Maps parameter groups to an optimizer. The default is AdamW at 0.001.
        scheduler: Maps the optimizer to a scheduler. An unbound `total_steps` or `T_max` is set
            to the length of the training. ReduceLROnPlateau follows `val/loss`.
        scheduler_interval: Whether the scheduler advances after each `step` or each `epoch`.
        class_weights: Of shape (num_classes,), for the default loss and a solved head.
    """

    accepts_features = False
    """Set it in a subclass that needs no images, to train on a frozen encoder's cached features."""

    def __init__(
        self,
        network: nn.Module,
        num_classes: int,
        loss: Callable[..., Tensor] | None = None,
        metrics: Mapping[str, Metric] | Iterable[Metric] | None = None,
        optimizer: Callable[[Any], Optimizer] = _DEFAULT_OPTIMIZER,
        scheduler: Callable[..., LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] = "epoch",
        class_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=_OBJECT_ARGUMENTS, logger=False)
        self.classifier = network if isinstance(network, Classifier) else Classifier(network)
        self.num_classes = num_classes
        self.loss = CrossEntropyLoss(class_weights) if loss is None else loss
        self.evaluation_loss = CrossEntropyLoss(class_weights)
        self.optimizer_factory, self.scheduler_factory = optimizer, scheduler
        self.scheduler_interval = scheduler_interval
        self.learning_rate: float | None = None
        """Replaces the optimizer's, as a learning-rate finder does. Groups keep their ratios."""
        given: Any = metrics or {}
        named = dict(
            given.items() if hasattr(given, "items") else ((m._get_name(), m) for m in given)
        )
        self.train_metrics = EpochMetrics(num_classes)
        self.val_metrics = EpochMetrics(num_classes, named)
        self.test_metrics = EpochMetrics(num_classes, named)
        self._plateau: ReduceLROnPlateau | None = None
        self._plateau_state: dict[str, Any] | None = None
        self._epoch_val_loss: float | None = None

    @property
    def network(self) -> nn.Module:
        return self.classifier.network

    @property
    def class_weights(self) -> Tensor | None:
        return self.evaluation_loss.weight

    @property
    def uses_cached_features(self) -> bool:
        """Whether batches may hold features (N, D) in place of images."""
        is_supported = self.accepts_features or type(self) is ClassificationTask
        requires_images = getattr(self.loss, "requires_images", False)
        return is_supported and not requires_images and self.classifier.has_frozen_encoder

    def forward(self, inputs: Tensor) -> Any:
        """Return the network's output for images (N, C, H, W) from 0 to 1."""
        return self.classifier.compute_outputs(inputs)

    def compute_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """Return the scalar training loss.

        Args:
            outputs: What the network returned for `batch.inputs`.
            batch: Its `targets` are class indices (N,), or probabilities (N, classes) after mixup.
        """
        images = [batch.inputs] if getattr(self.loss, "requires_images", False) else []
        return self.loss(get_logits(outputs), batch.targets, *images)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = batch if isinstance(batch, Batch) else Batch(*batch[:2])
        outputs = self(batch.inputs)
        loss = self.compute_loss(outputs, batch)
        labels = batch.targets if batch.targets.ndim == 1 else batch.targets.argmax(1)
        self.train_metrics.update(loss, get_logits(outputs).detach(), labels)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate_batch(batch, self.val_metrics)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate_batch(batch, self.test_metrics)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return uncalibrated logits (N, classes). `batch` may be the images alone."""
        return get_logits(self(batch if isinstance(batch, Tensor) else batch[0]))

    def setup(self, stage: str) -> None:
        # Spawned processes share the memory of the initial states, which a reset replaces.
        for metrics in (self.train_metrics, self.val_metrics, self.test_metrics):
            metrics.reset()

    def on_train_epoch_start(self) -> None:
        if self.classifier.has_frozen_encoder:
            # Frozen weights do not freeze the statistics of batch norm.
            self.classifier.eval().head.train()
        if isinstance(self.network, HasEpochSchedule):
            self.network.set_epoch(self.current_epoch)
        self._epoch_val_loss = None
        self.log("learning_rate", float(self.trainer.optimizers[0].param_groups[0]["lr"]))

    def on_train_epoch_end(self) -> None:
        self._log_epoch("train", self.train_metrics)
        # Lightning would step it after the checkpoint is saved, and a resumed run would differ.
        if self._plateau is not None and self._epoch_val_loss is not None:
            self._plateau.step(self._epoch_val_loss)

    def on_validation_epoch_end(self) -> None:
        self._epoch_val_loss = float(self._log_epoch("val", self.val_metrics)["loss"])

    def on_test_epoch_end(self) -> None:
        self._log_epoch("test", self.test_metrics)

    def configure_callbacks(self) -> list[Callback]:
        return [EncoderSetup()] if self.classifier.has_encoder else []

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.create_optimizer()
        if self.scheduler_factory is None:
            return optimizer
        scheduler = self.create_scheduler(optimizer, self._count_scheduler_steps())
        if isinstance(scheduler, ReduceLROnPlateau):
            self._plateau = scheduler
            scheduler.load_state_dict(self._plateau_state or scheduler.state_dict())
            return optimizer
        config: Any = {"scheduler": scheduler, "interval": self.scheduler_interval}
        return [optimizer], [config]

    def create_optimizer(self) -> Optimizer:
        """Return an optimizer of every trainable parameter. Biases and norms get no decay."""
        network = self.network
        scales = network.get_lr_scales() if isinstance(network, HasParameterGroups) else {}
        owners = {parameter: module for module in scales for parameter in module.parameters()}
        exempt = [f"classifier.network.{n}" for n in getattr(network, "no_weight_decay", set)()]
        by_decay = param_groups_weight_decay(self, no_weight_decay_list=exempt)
        groups, group_scales = [], []
        for owner in (None, *scales):
            for group in reversed(by_decay):
                if parameters := [p for p in group["params"] if owners.get(p) is owner]:
                    decay = {} if group["weight_decay"] else {"weight_decay": 0}
                    groups.append({"params": parameters, **decay})
                    group_scales.append(1 if owner is None else scales[owner])
        optimizer = self.optimizer_factory(groups)
        for group, scale in zip(optimizer.param_groups, group_scales, strict=False):
            group["lr"] = (self.learning_rate or group["lr"]) * scale
        return optimizer

    def create_scheduler(self, optimizer: Optimizer, step_count: int | None) -> LRScheduler:
        """Return the scheduler for `step_count` of its steps, or None of them if unlimited."""
        assert self.scheduler_factory is not None
        factory = bind_accepted(self.scheduler_factory, total_steps=step_count, T_max=step_count)
        bound = inspect.signature(factory).parameters
        if any(key in bound and bound[key].default is None for key in ("total_steps", "T_max")):
            raise UserError(
                "The scheduler needs the length of the training, and trainer.max_epochs=-1 sets "
                "none. Set trainer.max_steps, or scheduler=none, step or plateau."
            )
        return factory(optimizer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["learning_rate"] = self.learning_rate
        checkpoint["plateau"] = self._plateau and self._plateau.state_dict()
        # Any other argument of a subclass would make the file unloadable with `weights_only`.
        arguments = checkpoint.get("hyper_parameters", {})
        checkpoint["hyper_parameters"] = {k: v for k, v in arguments.items() if _is_plain(v)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.learning_rate, self._plateau_state = checkpoint["learning_rate"], checkpoint["plateau"]
        if checkpoint.get("omits_frozen_state"):
            for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
                checkpoint[key] = self.get_frozen_state() | checkpoint[key]

    def get_frozen_state(self) -> dict[str, Tensor]:
        """Return the part of the state dict that training cannot change: a frozen encoder's."""
        if not self.classifier.has_frozen_encoder:
            return {}
        state = self.network.state_dict(prefix="classifier.network.")
        return {k: v for k, v in state.items() if not k.startswith("classifier.network.head.")}

    def _evaluate_batch(self, batch: Any, metrics: EpochMetrics) -> None:
        if len(labels := batch[1]):  # Under DDP, the last shard may be empty.
            logits = get_logits(self(batch[0]))
            metrics.update(self.evaluation_loss(logits, labels), logits, labels)

    def _log_epoch(self, split: str, metrics: EpochMetrics) -> dict[str, Tensor]:
        values = metrics.compute()
        self.log_dict({f"{split}/{name}": value for name, value in values.items()}, prog_bar=True)
        if metrics.confusion is not None and self.num_classes <= _MAX_LOGGED_CLASSES:
            datamodule = getattr(self.trainer, "datamodule", None)
            names = getattr(datamodule, "classes", range(self.num_classes))
            accuracies = compute_per_class_accuracy(metrics.confusion.compute().cpu().numpy())
            for name, accuracy in zip(names, accuracies.tolist(), strict=False):
                if not math.isnan(accuracy):
                    self.log(f"{split}_accuracy_per_class/{name}", accuracy)
        metrics.reset()
        return values

    def _count_scheduler_steps(self) -> int | None:
        trainer = self.trainer
        if trainer.max_epochs == -1 and trainer.max_steps == -1:
            return None
        step_count = int(trainer.estimated_stepping_batches)
        if self.scheduler_interval == "step":
            return step_count
        if trainer.max_steps == -1:
            return trainer.max_epochs
        trainer.fit_loop.setup_data()
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        return math.ceil(step_count / steps_per_epoch)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))
