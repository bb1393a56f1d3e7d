"""Keeps a job from changing its host process, and brings back the errors of its workers."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback
from torch.multiprocessing.spawn import ProcessRaisedException

from fieldguide.errors import UserError
from fieldguide.instantiate import import_from_working_directory

_LOG_LEVELS = {
    **dict.fromkeys(("lightning.pytorch", "lightning.fabric"), logging.ERROR),
    **dict.fromkeys(("huggingface_hub", "timm"), logging.ERROR),
    "lightning.pytorch.profilers": logging.INFO,  # a profiler's report is a log message
}


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Silence the libraries, and restore the global state that a job would leave to the next."""
    environment = dict(os.environ)
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    levels = {name: logging.getLogger(name).level for name in _LOG_LEVELS}
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]), import_from_working_directory():
            _silence_libraries()
            if not torch.cuda.is_available():
                # Lightning sets it, and each optimizer step would then search for a driver.
                os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
            yield
    finally:
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        for key in os.environ.keys() - environment:
            del os.environ[key]
        os.environ.update(environment)


@contextmanager
def reraise_worker_errors() -> Iterator[None]:
    """Raise a DDP worker's UserError, which arrives only as the text of its traceback."""
    try:
        yield
    except ProcessRaisedException as error:
        pending, final_lines = [UserError], []
        while pending:
            pending += (error_type := pending.pop()).__subclasses__()
            name = f"\n{error_type.__module__}.{error_type.__name__}: "
            final_lines.append((str(error).rfind(name), name, error_type))
        position, name, error_type = max(final_lines, key=lambda line: line[0])
        if position < 0:
            raise
        raise error_type(str(error)[position + len(name) :].strip()) from error


class SilenceWorkers(Callback):
    """A process of DDP starts with the libraries' own log levels, and unpickles this first."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _silence_libraries, ()


def _silence_libraries() -> SilenceWorkers:
    for name, level in _LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    warnings.filterwarnings("ignore", module=r"(lightning|torchmetrics|huggingface_hub)\b")
    warnings.filterwarnings("ignore", "Glyph .* missing")
    return SilenceWorkers()
