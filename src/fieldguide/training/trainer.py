"""Lightning's Trainer, from the `trainer` section of the config."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from fieldguide.acceleration.hardware import choose_device, choose_precision
from fieldguide.errors import UserError, suggest_name
from fieldguide.instantiate import instantiate_target
from fieldguide.terminal import console
from fieldguide.training.checkpoint_io import AtomicCheckpointIO
from fieldguide.training.isolation import SilenceWorkers

# Lightning accepts any value for these, and fails later or trains nothing.
_MIN_COUNTS = {
    **dict.fromkeys(("max_epochs", "max_steps", "num_sanity_val_steps"), -1),
    **dict.fromkeys(("min_epochs", "min_steps", "log_every_n_steps"), 0),
    **dict.fromkeys(("accumulate_grad_batches", "check_val_every_n_epoch"), 1),
}
_UNSUPPORTED = {
    "overfit_batches": ((0,), "Use trainer.limit_train_batches, or a smaller data set."),
    "limit_test_batches": ((None, 1.0), "A run is scored on all of its test images."),
    "limit_predict_batches": ((None, 1.0), "A run is scored on all of its images."),
    "enable_checkpointing": ((None, True), "A run reads its final weights from resume.ckpt."),
    "barebones": ((False,), "A run needs its logged metrics and its checkpoint."),
    "num_nodes": ((1,), "A job runs on one node."),
    "strategy": (("auto", "ddp", "ddp_spawn"), "Use auto or ddp."),
}
"""By argument: the values that are supported, and the reason or the alternative."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    process_count: int

    @classmethod
    def from_config(cls, arguments: Mapping[str, Any]) -> Self:
        """Resolve `accelerator`, `devices` and `precision` in the Trainer's `arguments`."""
        devices = arguments.get("devices", 1)
        is_list = isinstance(devices, list)
        first = devices[0] if is_list and devices else 0
        device = choose_device(arguments.get("accelerator", "auto"), first)
        if devices in ("auto", -1):
            devices = torch.cuda.device_count() if device.type == "cuda" else 1
        count = len(devices) if is_list else devices
        if not isinstance(count, int) or count < 1:
            raise UserError(f"trainer.devices is a number, a list or auto, not {devices!r}.")
        return cls(device, choose_precision(device, str(arguments.get("precision", "auto"))), count)

    def for_one_process(self) -> Self:
        return replace(self, process_count=1)


def resolve_max_epochs(arguments: Mapping[str, Any], training_count: int) -> dict[str, Any]:
    """Replace `max_epochs: auto` by a number, which is higher for a small `training_count`."""
    if arguments.get("max_epochs") != "auto":
        return dict(arguments)
    return {**arguments, "max_epochs": min(150, max(30, 30_000 // training_count))}


def build_trainer(
    arguments: Mapping[str, Any],
    hardware: Hardware,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Trainer:
    """Return a Trainer, or raise a UserError that names the argument at fault.

    Args:
        arguments: Those of Lightning's Trainer. A value with a `_target_` is instantiated.
        hardware: Replaces `accelerator` and `precision`.
        callbacks: Added to those in `arguments`.
        loggers: Added to those in `arguments`, unless its `logger` is false.
    """
    _check_arguments(arguments)
    given = {key: _instantiate_value(value, f"trainer.{key}") for key, value in arguments.items()}
    callbacks = [*_wrap_in_list(given.get("callbacks")), *callbacks, SilenceWorkers()]
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    device = hardware.device
    options: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "enable_progress_bar": has_bar or console.is_terminal or console.is_jupyter,
        "devices": [device.index] if device.type == "cuda" else 1,
        **given,
        "accelerator": device.type,
        "precision": hardware.precision,
        "callbacks": callbacks,
        "logger": given.get("logger") is not False
        and [*loggers, *_wrap_in_list(given.get("logger"))],
        # A scheduler such as Slurm runs whole jobs here, not the ranks of one.
        "plugins": [
            AtomicCheckpointIO(),
            LightningEnvironment(),
            *_wrap_in_list(given.get("plugins")),
        ],
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_model_summary": False,  # The pipeline prints it before the features are computed.
    }
    # Plain `ddp` would run the whole command line again in each process.
    is_distributed = hardware.process_count > 1
    options["strategy"] = "ddp_spawn_find_unused_parameters_true" if is_distributed else "auto"
    try:
        return Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Bad trainer argument: {error}") from error


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    known = inspect.signature(Trainer).parameters
    for key, value in arguments.items():
        if key not in known:
            raise UserError(
                f"Lightning's Trainer has no argument '{key}'.{suggest_name(key, known)}"
            )
        if key in _MIN_COUNTS and not (value is None or _is_count(value, _MIN_COUNTS[key])):
            raise UserError(f"trainer.{key} is an integer from {_MIN_COUNTS[key]}, not {value!r}.")
        if key in ("max_epochs", "max_steps", "limit_train_batches") and value == 0:
            raise UserError(f"Nothing would be trained: set trainer.{key} to 1 or more.")
        supported, advice = _UNSUPPORTED.get(key, ([value], ""))
        # To Lightning, a limit of 1 is one batch, and 1.0 is all of them.
        if value not in supported or (key.startswith("limit") and advice and repr(value) == "1"):
            raise UserError(f"trainer.{key}={value} is not supported by fieldguide train. {advice}")


def _is_count(value: Any, minimum: int) -> bool:
    return isinstance(value, int) and value >= minimum


def _instantiate_value(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_instantiate_value(item, key) for item in value]
    has_target = isinstance(value, dict) and "_target_" in value
    return instantiate_target(value, key) if has_target else value


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, True) else [value]
