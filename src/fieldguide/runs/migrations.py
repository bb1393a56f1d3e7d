"""Convert what earlier releases stored to the current form. Files are never rewritten."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from fieldguide.data.audit import Audit

_ADDED_KEYS = {
    "accelerate": True,
    "task": {"_target_": "fieldguide.ClassificationTask"},
    "loss": {"_target_": "fieldguide.tasks.losses.CrossEntropyLoss"},
    "metrics": {},
    "callbacks": {},
}
"""The values with which the keys that format 1 lacks do what it did."""
ADDED_CHOICES = {"loss": "cross_entropy", "callbacks": "none", "logger": "tensorboard"}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` as the same command composes it now, so that the two compare equal."""
    config = config | {k: copy(value) for k, value in _ADDED_KEYS.items() if k not in config}
    if isinstance(data := config.get("data"), dict):
        config["data"] = {**data, "group_by": data.get("group_by", "auto")}
    model = config.get("model")
    if isinstance(model, dict) and model.get("_target_") == "fieldguide.models.Backbone":
        config["model"] = {**model, "head_init": model.get("head_init", "solved")}
    return config


def list_format_1_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `config` with each `data.group_by` that matches format 1, which had no such key."""
    return [config | {"data": config["data"] | {"group_by": value}} for value in ("auto", "none")]


def infer_format_1_groups(paths: Sequence[str], audit: Audit) -> list[int]:
    """Return a group index for each path. Format 1 recorded duplicates, but no other groups."""
    first_paths = {member.path: members[0].path for members in audit.copies for member in members}
    indices: dict[str, int] = {}
    return [indices.setdefault(first_paths.get(path, path), i) for i, path in enumerate(paths)]


def is_format_1_pruning(cause: str) -> bool:
    """Return whether the failure `cause` is a pruning, which format 1 recorded only as text."""
    return cause.startswith("Pruned")
