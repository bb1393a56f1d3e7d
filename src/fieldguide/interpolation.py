"""Escaping of config text that OmegaConf must not interpolate, such as a path with `${x}`."""

import re
from collections.abc import Callable
from typing import Any

_INTERPOLATION_START = re.compile(r"(\\*)\$\{")


def escape_interpolation(text: str) -> str:
    """Return the string that OmegaConf resolves to `text`."""
    return _INTERPOLATION_START.sub(lambda match: match[1] * 2 + "\\${", text)


def unescape_interpolation(text: str) -> str:
    """Return the text that `escape_interpolation` was given."""
    return _INTERPOLATION_START.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)


def map_strings(node: Any, transform: Callable[[str], str]) -> Any:
    """Return the nested dicts and lists of `node`, with `transform` applied to each string."""
    if isinstance(node, dict):
        return {key: map_strings(value, transform) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [map_strings(value, transform) for value in node]
    return transform(node) if isinstance(node, str) else node
