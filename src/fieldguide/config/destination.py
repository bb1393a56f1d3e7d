"""Selects the output path of a run, a sweep or an inspection report."""

import os
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from pydantic import ValidationError

from fieldguide.config.job import resolve_user_path
from fieldguide.data.config import DataConfig
from fieldguide.data.sources.discovery import find_images, is_label_file
from fieldguide.errors import UserError
from fieldguide.files import get_data_root


def resolve_output_path(config: DictConfig, default: str = "", suffix: str = "") -> Path:
    """Return the absolute output path, which is never inside the data.

    Args:
        config: The composed config. Its `out` is the path, if it is set.
        default: The path otherwise. If it is empty, the path is a new one under runs/.
        suffix: Ends the name of such a new path.
    """
    if (requested := default if config.out is None else str(config.out)) != "":
        output_path = resolve_user_path(requested, Path.cwd())
        check_outside_data(config.data, output_path)
        return output_path
    runs = Path.cwd().resolve() / "runs"
    if enclosing := _find_data_directories(config.data).intersection([runs, *runs.parents]):
        runs = min(enclosing).parent / "runs"
    # A timestamp alone is not unique: jobs on a cluster start in the same second.
    return runs / f"{datetime.now():%Y-%m-%d_%H-%M-%S}-{secrets.token_hex(2)}{suffix}"


def check_outside_data(data: Mapping[str, Any], path: Path) -> None:
    """Raise UserError if `path` is in a directory of the images of the config section `data`."""
    if enclosing := _find_data_directories(data).intersection([path, *path.parents]):
        raise UserError(f"out={path} is inside the data. Choose a path outside {min(enclosing)}.")


def _find_data_directories(data: Mapping[str, Any]) -> set[Path]:
    if data["path"] is None:
        return {(get_data_root() / str(data["name"])).resolve()} if data["name"] else set()
    path = resolve_user_path(str(data["path"]), Path.cwd())
    if not path.is_file():
        return {path}
    if not is_label_file(path):
        return set()
    try:
        manifest = find_images(DataConfig(path=str(path), columns=data["columns"]), 1)
    except (UserError, ValidationError):
        return set()  # the job will report it
    # runs/ may be beside a label file, unless the images are in that directory too.
    parents = {sample.path.rpartition("/")[0] for sample in manifest.samples}
    directories = {(manifest.root / parent).resolve() for parent in parents}
    common = Path(os.path.commonpath(directories))
    return directories if path.is_relative_to(common) else {common}
