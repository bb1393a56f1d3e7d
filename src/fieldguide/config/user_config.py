"""Splits a user's primary config, so that it is composed after the config groups."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fieldguide.errors import UserError

_PACKAGE = Path(__file__).parents[1]
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]
"""The parent of conf/ and experiments/: inside the package in a wheel, or a checkout's root."""
USER_CONFIG = "_user_config_"
"""The name of the user's values in the defaults list."""
_OVERRIDE = "override "


def split_user_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Combine the user's primary config at `path` with the bundled config.yaml.

    Returns:
        The bundled config with USER_CONFIG in its defaults list, before the experiment, and the
        content of USER_CONFIG.
    """
    bundled_defaults, bundled = _read_config(BUNDLED / "conf" / "config.yaml")
    entries, values = _read_config(path)
    bundled_entries = {_get_group(entry): entry for entry in bundled_defaults}
    groups = {group for group in bundled_entries if group and not group.startswith("hydra/")}
    for name in groups.intersection(values):
        if not isinstance(values[name], dict):
            raise UserError(
                f"In {path}, `{name}:` must contain keys. To select an option, write "
                f"`defaults: [{name}: OPTION]`."
            )
    if entries[:1] == ["_self_"] and groups <= set(map(_get_group, entries)):
        # A copy of the bundled file: what was not edited must stay below the groups' values.
        values = _remove_equal_values(values, bundled)
        entries = [entry for entry in entries if entry not in bundled_defaults]
    if not entries and {*bundled, *groups} - {"hydra", "experiment"} <= values.keys():
        # A complete config, such as a run's: the default options must add no keys to it.
        entries = [{group: None} for group in sorted(groups)]
    if "_target_" in values.get("model", {}) and "model" not in map(_get_group, entries):
        entries = [*entries, {"model": "custom"}]  # as for model._target_ on the command line

    additions, overrides = [], []
    for entry in entries:
        group = _get_group(entry)
        if group is None or (group not in bundled_entries and not _is_override(entry)):
            additions.append(entry)
        elif group == "experiment" or (group in bundled_entries and group not in groups):
            # USER_CONFIG cannot override what the primary config lists after it.
            bundled_entries[group] = dict.fromkeys(bundled_entries[group], *entry.values())
        else:
            overrides.append({f"{_OVERRIDE}/{group}": next(iter(entry.values()))})
    defaults = list(bundled_entries.values())
    defaults.insert(list(bundled_entries).index("experiment"), USER_CONFIG)
    primary = {**bundled, "defaults": defaults}
    if isinstance(values.get("hydra"), dict) and "searchpath" in values["hydra"]:
        # Hydra accepts this key only in the primary config.
        primary["hydra"] = {**bundled["hydra"], "searchpath": values["hydra"].pop("searchpath")}
    return primary, {"defaults": [*additions, *overrides], **values}


def _read_config(path: Path) -> tuple[list[Any], dict[str, Any]]:
    """Return the defaults list and the values, over those of a config.yaml that the list names."""
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    if not isinstance(values, dict) or not isinstance(entries := values.pop("defaults", []), list):
        raise UserError(f"{path} must contain `key: value` lines, and `defaults` a list.")
    parent = path.with_name("config.yaml")
    if "config" in entries and parent != path and parent.is_file():
        parent_entries, parent_values = _read_config(parent)
        values = OmegaConf.to_container(OmegaConf.merge(parent_values, values))
        entries = [*(entry for entry in parent_entries if entry not in entries), *entries]
    return [entry for entry in entries if entry != "config"], values


def _get_group(entry: Any) -> str | None:
    """Return None for `_self_` and other names of single configs."""
    if not isinstance(entry, dict) or len(entry) != 1:
        return None
    return str(next(iter(entry))).rpartition(" ")[2].lstrip("/")


def _is_override(entry: dict[str, Any]) -> bool:
    return str(next(iter(entry))).startswith(_OVERRIDE)


def _remove_equal_values(values: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_equal_values(value, base[key])
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in values.items()
        if key not in base or value != base[key]
    }
