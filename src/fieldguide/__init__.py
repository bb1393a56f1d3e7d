"""From a directory of images to a classifier, an explanation and a table."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldguide.errors import UserError

if TYPE_CHECKING:
    from fieldguide.analysis.tables import table
    from fieldguide.api import inspect, train
    from fieldguide.data.datamodule import ImageDataModule
    from fieldguide.explanations.explanation import explain
    from fieldguide.inference.evaluation import evaluate
    from fieldguide.inference.export import export
    from fieldguide.inference.prediction import predict
    from fieldguide.inference.predictor import load
    from fieldguide.reports.run_report import report
    from fieldguide.tasks.classification import ClassificationTask

__all__ = [
    "ClassificationTask",
    "ImageDataModule",
    "UserError",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "load",
    "predict",
    "report",
    "table",
    "train",
]

_MODULES = {
    "ClassificationTask": "tasks.classification",
    "ImageDataModule": "data.datamodule",
    "evaluate": "inference.evaluation",
    "explain": "explanations.explanation",
    "export": "inference.export",
    "inspect": "api",
    "load": "inference.predictor",
    "predict": "inference.prediction",
    "report": "reports.run_report",
    "table": "analysis.tables",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that only those that need torch pay for it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fieldguide' has no attribute '{name}'")
    return getattr(import_module(f"fieldguide.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
