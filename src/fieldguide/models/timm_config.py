"""Resolves a backbone name into a timm architecture, its arguments and its weights' location."""

import inspect
import json
from dataclasses import dataclass, field
from typing import Any

import timm
from pydantic import JsonValue, field_validator
from timm.models import build_model_with_cfg, parse_model_name, resolve_model_input_args

from fieldguide.errors import UserError, suggest_name
from fieldguide.models.error_summary import summarize_error
from fieldguide.models.hub_cache import fetch_hub_config, find_cached_weights
from fieldguide.validation import StrictModel

_LOADER_ARGUMENTS = {
    *inspect.signature(timm.create_model).parameters,
    *inspect.signature(build_model_with_cfg).parameters,
    *("features_only", "device", "dtype"),
}
"""Arguments that do not describe the network. Some, such as `checkpoint_path`, read files."""


class PretrainedConfig(StrictModel):
    """The fields of timm's `pretrained_cfg` that affect the output. None locates a file."""

    tag: str | None = None
    input_size: tuple[int, int, int]
    fixed_input_size: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]


class TimmConfig(StrictModel):
    """What the config.json of an `hf-hub:` or `local-dir:` backbone adds to its architecture."""

    model_args: dict[str, JsonValue]
    pretrained_cfg: PretrainedConfig

    @field_validator("model_args")
    @classmethod
    def _reject_loader_arguments(cls, model_args: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if rejected := _LOADER_ARGUMENTS.intersection(model_args):
            raise ValueError(f"model_args must not contain {', '.join(sorted(rejected))}")
        return model_args


@dataclass(frozen=True)
class BackboneSource:
    """A resolved `model.backbone`."""

    name: str
    architecture: str
    """A name in timm's registry, with its tag if `name` has one."""
    config: TimmConfig | None = field(hash=False)
    """None if the registry describes the network completely."""
    pretrained_cfg: dict[str, Any] = field(hash=False)
    """timm's complete record, with the location of the weights."""


def resolve_backbone(name: str, config: TimmConfig | None = None) -> BackboneSource:
    """Look up a backbone. Only an `hf-hub:` name that is not cached causes a network request.

    Args:
        name: A name in timm's registry, `hf-hub:OWNER/NAME` or `local-dir:DIRECTORY`.
        config: For a registry name, the config that a saved model stores.

    Returns:
        The source, which points to the cached weights if there are any.
    """
    if ":" in name:
        try:
            architecture, config, pretrained_cfg = _read_external_config(name)
        except Exception as error:  # timm does not validate the JSON, and HTTP errors vary
            raise UserError(
                f"Cannot read the config.json of model.backbone={name}: {summarize_error(error)}"
            ) from error
    else:
        known = timm.list_pretrained() if "." in name else timm.list_models()
        if not (name in known if "." in name else timm.is_model(name)):
            raise UserError(f"timm has no backbone '{name}'.{suggest_name(name, known)}")
        architecture = name
        pretrained_cfg = (
            config.pretrained_cfg.model_dump()
            if config
            else resolve_model_input_args(name)["pretrained_cfg"]
        )
    if cached_file := find_cached_weights(pretrained_cfg):
        # Only "hf" says that the hub's file, rather than the file at `url`, has a custom format.
        custom_load = pretrained_cfg.get("custom_load") == "hf"
        pretrained_cfg |= {"source": None, "file": str(cached_file), "custom_load": custom_load}
    return BackboneSource(name, architecture, config, pretrained_cfg)


def _read_external_config(name: str) -> tuple[str, TimmConfig, dict[str, Any]]:
    scheme, identifier = parse_model_name(name)
    location = {}
    if scheme == "hf-hub":
        config_file = fetch_hub_config(identifier)
        document = json.loads(config_file.read_bytes())
        name = f"local-dir:{config_file.parent}"
        location = {
            "source": scheme,
            "file": None,
            "hf_hub_id": identifier,
            "hf_hub_filename": document.get("pretrained_cfg", document).get("hf_hub_filename"),
        }
    resolved = resolve_model_input_args(name)
    pretrained_cfg = resolved["pretrained_cfg"] | location
    config = TimmConfig(
        model_args={key: v for key, v in resolved.items() if key not in _LOADER_ARGUMENTS},
        pretrained_cfg=PretrainedConfig(
            **{key: v for key, v in pretrained_cfg.items() if key in PretrainedConfig.model_fields}
        ),
    )
    return resolved["model_name"], config, pretrained_cfg
