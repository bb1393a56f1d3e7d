"""Converts command-line and keyword arguments to Hydra overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import ListConfig

from fieldguide.errors import UserError
from fieldguide.interpolation import escape_interpolation

Argument = str | os.PathLike[str]

_OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w.\-/@]*)=(.*)|~[A-Za-z_][\w./]*", re.DOTALL)
_PATH_KEYS = ("data.path", "out", "model.weights_file", "loss.teacher")
_TEXT_KEYS = re.compile(r"note|published|data\.group_by|data\.columns\.\w+|hydra\.(run|sweep)\.dir")
_OPTIONAL_GROUPS = ("augment", "scheduler", "callbacks")
_GROUPS = (*_OPTIONAL_GROUPS, "data", "model", "optimizer", "loss", "logger", "experiment")
# These sections accept keys that the config does not list. The pipeline validates them.
_OPEN_KEYS = re.compile(r"trainer\.\w+|data\.display_names(\..+)?")


def convert_to_overrides(arguments: Iterable[Argument], multirun: bool) -> list[str]:
    """Return a Hydra override for each argument, and the overrides that those imply.

    Args:
        arguments: `key=value` strings, and at most one path, which becomes `data.path`.
        multirun: Whether commas in that path separate the values of a sweep.
    """
    overrides = [_convert_argument(argument, multirun) for argument in arguments]
    values = {get_override_key(override): override.partition("=")[2] for override in overrides}
    paths = [o.partition("=")[2] for o in overrides if get_override_key(o) == "data.path"]
    if len(paths) > 1:
        raise UserError(
            f"Give DATA once, not {' and '.join(paths)}. Overrides have the form key=value; "
            "quote a path with spaces."
        )
    if "model._target_" in values and not {"model", "experiment"} & values.keys():
        overrides.insert(0, "model=custom")
    step_limits = set(values.get("trainer.max_steps", "").split(","))
    if not step_limits & {"", "-1", "null"} and "trainer.max_epochs" not in values:
        overrides.append("++trainer.max_epochs=-1")  # or the recipe's epochs would end it first
    return overrides


def get_override_key(override: str) -> str:
    """Return the key or group of `override`, without its `+` or `~` prefix."""
    return override.partition("=")[0].lstrip("+~")


def format_keyword_override(key: str, value: Any) -> str:
    """Return the override for the Python keyword argument `key=value`."""
    if key in _PATH_KEYS and isinstance(value, str | os.PathLike):
        return f"{key}={quote_value(os.fspath(value))}"
    if isinstance(value, list | tuple | range | ListConfig) and "." not in key:
        # No top-level key takes a list, so it is a sweep.
        return f"{key}={','.join(map(_format_literal, value))}"
    return f"{key}={_format_literal(value)}"


def quote_value(text: str) -> str:
    """Return `text` as a Hydra value that is not parsed, swept or interpolated."""
    return _add_quotes(escape_interpolation(text))


def _add_quotes(text: str) -> str:
    inner = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{inner}'"


def _format_literal(value: Any) -> str:
    if isinstance(value, list | tuple | ListConfig):
        return f"[{','.join(map(_format_literal, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{_format_literal(item)}" for k, item in value.items()) + "}"
    if isinstance(value, str):
        return value if re.fullmatch(r"[A-Za-z][\w./\-]*", value, re.ASCII) else quote_value(value)
    return "null" if value is None else str(value)


def _convert_argument(argument: Argument, multirun: bool) -> str:
    text = os.fspath(argument)
    if not isinstance(argument, str) or os.path.lexists(text):
        return f"data.path={quote_value(text)}"
    if (match := _OVERRIDE.fullmatch(text)) is None:
        return f"data.path={_quote_path(text, multirun)}"
    prefix, key, value = match.groups()
    if key is None or prefix == "~":
        return text
    if key in _GROUPS and not value.startswith("{"):
        if value == "null" and key not in _OPTIONAL_GROUPS:
            raise UserError(f"{key}= needs an option. Omit it for the default.")
        # Each group is in the defaults list already, where Hydra would refuse `+experiment=`.
        return f"{key}={'none' if value == 'null' else value}"
    if key == "data.group_by" and re.fullmatch(r"[\w,]+", value):
        return text  # a keyword, or a sweep over keywords
    if key in _PATH_KEYS or _TEXT_KEYS.fullmatch(key):
        return f"{key}={_quote_text(key, value, multirun)}"
    return f"++{key}={value}" if _OPEN_KEYS.fullmatch(key) else text


def _quote_text(key: str, value: str, multirun: bool) -> str:
    if value == "null" or re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL):
        return value
    if not value:
        raise UserError(f"{key}= needs a value.")
    if key.startswith("hydra.") or re.search(r"\$\{(hydra|now):", value):
        return _add_quotes(value)
    return _quote_path(value, multirun and key == "data.path")


def _quote_path(text: str, may_sweep: bool) -> str:
    is_swept = may_sweep and not os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    return ",".join(map(quote_value, text.split(",") if is_swept else [text]))
