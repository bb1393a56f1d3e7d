"""A job: the resolved config of one run, and the metadata of the command that requested it."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig
from pydantic import ValidationError

from fieldguide.config.arguments import get_override_key
from fieldguide.config.compose import get_task_overrides, resolve_config
from fieldguide.config.schema import RunConfig
from fieldguide.errors import UserError
from fieldguide.interpolation import unescape_interpolation
from fieldguide.runs.directory import INCIDENTAL_KEYS, LAUNCH_KEYS, RunDirectory
from fieldguide.runs.migrations import migrate_config
from fieldguide.runs.provenance import compute_input_digests
from fieldguide.runs.records import RunMetadata

_DEFAULT_HYPERPARAMETERS = ("seed", "model.backbone", "optimizer.lr", "trainer.max_epochs")


@dataclass(frozen=True)
class Job:
    """The input of `execute_job`.

    Args:
        config: The resolved config as plain values, without the `hydra` section.
        metadata: The arguments, the selected options and the digests of the user's code.
    """

    config: dict[str, Any]
    metadata: RunMetadata

    @classmethod
    def from_hydra(cls, composed: DictConfig, hydra: Any) -> Self:
        """Return the job of the config `composed`, whose `hydra` section is `hydra`."""
        config = migrate_config(resolve_config(composed))
        if isinstance(data := config.get("data"), dict) and data.get("path") is not None:
            # A canonical path gives one identity, and is valid on another node.
            data["path"] = str(resolve_user_path(str(data["path"]), Path(hydra.runtime.cwd)))
        choices = {
            group: str(option)
            for group, option in hydra.runtime.choices.items()
            if option is not None and not group.startswith("hydra/")
        }
        arguments = [
            _restore_argument(override)
            for override in get_task_overrides(hydra)
            if get_override_key(override).partition(".")[0] not in LAUNCH_KEYS
        ]
        for source in hydra.runtime.config_sources:
            if (source.provider, source.schema) == ("--config-dir", "file"):
                arguments.append(f"--config-dir={source.path}")
        if hydra.job.config_name != "config":
            arguments.append(f"--config-name={hydra.job.config_name}")
        digests = compute_input_digests(config)
        return cls(config, RunMetadata(arguments=arguments, choices=choices, input_digests=digests))

    def validate_config(self) -> RunConfig:
        """Return the typed config, or raise a UserError that names the first invalid key."""
        try:
            return RunConfig.model_validate({k: v for k, v in self.config.items() if k != "out"})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            if first["type"] == "extra_forbidden":
                raise UserError(f"There is no config key '{key}'. Check its spelling.") from error
            if first["type"] == "missing":
                raise UserError(f"The config is missing the key '{key}'.") from error
            hint = " Put it in quotes." if first["type"] == "string_type" else ""
            raise UserError(f"Invalid {key}={first['input']}: {first['msg']}.{hint}") from error

    def register_run(self, run: RunDirectory) -> None:
        """Mark `run` as this job's unfinished run, unless it has a config and metadata."""
        if not run.exists():
            run.write_metadata(self.metadata)
        if not run.config_file.exists():
            run.write_config(self.config)

    def compute_identity(self, with_inputs: bool = True) -> str:
        """Return a hash of the config and, `with_inputs`, of the user's code and local weights."""
        values = {key: value for key, value in self.config.items() if key not in INCIDENTAL_KEYS}
        if with_inputs and self.metadata.input_digests:
            values["input_digests"] = self.metadata.input_digests
        # The round trip converts all keys to strings, which can be sorted.
        text = json.dumps(json.loads(json.dumps(values)), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    def get_value(self, key: str) -> Any:
        """Return the selected option of the group `key`, or else the value at the dotted `key`."""
        if key in self.metadata.choices:
            return self.metadata.choices[key]
        node: Any = self.config
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        return node

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the scalars that loggers record. All jobs of a sweep have the same keys."""
        overridden = map(get_override_key, self.metadata.arguments)
        keys = [*self.metadata.choices, *_DEFAULT_HYPERPARAMETERS, *overridden]
        values = {key: self.get_value(key) for key in keys if not key.startswith("--")}
        return {
            key: value if isinstance(value, int | float) else "" if value is None else str(value)
            for key, value in values.items()
        }


def resolve_user_path(text: str, cwd: Path) -> Path:
    """Return `text` as an absolute path. `~` is expanded unless `cwd` contains that name."""
    literal = cwd / text
    return (literal if literal.exists() else cwd / os.path.expanduser(text)).resolve()  # noqa: PTH111


def _restore_argument(override: str) -> str:
    """Remove the quotes and prefixes that `convert_to_overrides` added."""
    if override.startswith("data.path='"):
        path = OverridesParser.create().parse_override(override).value()
        return f"data.path={unescape_interpolation(str(path))}"
    return re.sub(r"^\+\+(?=trainer\.)", "", override)
