"""Label each row with the config keys that distinguish it, and select rows by label."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from fieldguide.analysis.groups import RunGroup, group_by_key
from fieldguide.analysis.results import REPEAT_KEYS
from fieldguide.errors import UserError, suggest_name
from fieldguide.runs.directory import INCIDENTAL_KEYS

DATA_VERSION = "data version"
_NAME = "name"
_PREFERRED_KEYS = ("experiment", "data", "data.name", "data.path", "model", "task._target_")
# The other data keys select the images, so they are expected to change the fingerprint.
_PREPROCESSING_KEYS = ("size", "channels", "resize", "background", "batch_size", "fold")
_OVERRIDE = re.compile(r"[+~]*([\w.]+)(?:=(.*))?", re.DOTALL)

Label = dict[str, Any]
"""The config values that identify a row, by key."""


def format_value(value: Any) -> str:
    """Return a config `value` in the syntax of a Hydra override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(format_value, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_label(label: Label) -> str:
    """Return `label` as a selector, such as `model=cnn,optimizer.lr=0.01`."""
    return ",".join(v if k == _NAME else f"{k}={format_value(v)}" for k, v in label.items())


def abbreviate_value(key: str, value: Any) -> str:
    """Return the `value` of `key` as text, with long floats, paths and class paths shortened."""
    text = format_value(value)
    if isinstance(value, float) and len(text) > 8:
        return f"{value:.3g}"
    if key.endswith("_target_"):
        return text.rpartition(".")[2]
    return PurePath(text).name or text if key == "data.path" else text


def get_sort_key(value: Any) -> tuple[int, float, str]:
    """Return a key that orders a `value` of any type: None, then numbers, then text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return (0 if value is None else 2), 0, format_value(value)


def list_config_keys(groups: Sequence[RunGroup]) -> list[str]:
    """Return the keys that can label `groups`, from the most readable to the least."""
    choices = [key for group in groups for key in group.runs[0].metadata.choices]
    leaves = dict.fromkeys(key for group in groups for key in group.config)
    keys = dict.fromkeys([*_PREFERRED_KEYS, *choices, *sorted(leaves, key=lambda k: k.count("."))])
    return [key for key in keys if key not in (*REPEAT_KEYS, *INCIDENTAL_KEYS)]


def label_rows(groups: Sequence[RunGroup], column_key: str | None) -> dict[RunGroup, Label]:
    """Return a unique label for each of `groups`, sorted. Each includes `column_key`, if given."""
    keys = _find_distinguishing_keys(groups, [column_key] if column_key else [])
    labels = {group: {key: _get_value(group, key) for key in keys} for group in groups}
    duplicates = group_by_key(groups, lambda group: repr(labels[group]))
    if len(duplicates) < len(groups):  # Their folds differ, which no config key records.
        for same in duplicates:
            for number, group in enumerate(same, 1):
                version = _get_value(group, DATA_VERSION)
                labels[group][DATA_VERSION] = f"{version} ({number})" if same[1:] else version
    return dict(sorted(labels.items(), key=lambda item: [*map(get_sort_key, item[1].values())]))


def rename_rows(
    labels: dict[RunGroup, Label], names: Mapping[str, str], column_key: str | None
) -> dict[RunGroup, Label]:
    """Return `labels` with all keys but `column_key` replaced by one name.

    `names` maps selectors to names. The selected rows come first, in its order, and rows with the
    same name keep the keys that distinguish them.
    """
    renamed: dict[RunGroup, str] = {}
    for selector, name in names.items():
        selected = select_rows(labels, selector)
        keys = [key for key in labels[selected[0]] if key != column_key]
        varying = [key for key in keys if _is_varying(labels[group][key] for group in selected)]
        for group in selected:
            suffix = format_label({key: labels[group][key] for key in varying})
            renamed[group] = f"{name} ({suffix})" if suffix else str(name)
    for group, label in labels.items():
        renamed.setdefault(group, format_label({k: v for k, v in label.items() if k != column_key}))
    result = {
        group: {_NAME: name} | ({column_key: labels[group][column_key]} if column_key else {})
        for group, name in renamed.items()
    }
    for first, *others in group_by_key(result, lambda group: repr(result[group])):
        if others:
            raise UserError(f"Two rows are named '{renamed[first]}'. Give each its own name.")
    return result


def select_rows(labels: Mapping[RunGroup, Label], selector: str) -> list[RunGroup]:
    """Return the rows that match `model=cnn,optimizer.lr=0.01`, `cnn,0.01` or a run directory."""
    selector = str(selector)  # Python callers may pass a number or a path
    for terms in ([selector], re.split(r",(?![^\[]*\])", selector)):
        if found := [g for g in labels if all(_match_term(g, labels[g], t.strip()) for t in terms)]:
            return found
    root = Path(selector).expanduser().resolve()
    found = [
        g for g in labels if any(r.directory.path.resolve().is_relative_to(root) for r in g.runs)
    ]
    if selector and found:
        return found
    rows = [format_label(label) for label in labels.values()]
    hint = suggest_name(selector, rows) or f" Give its config values, such as '{rows[0]}'."
    raise UserError(f"No row matches '{selector}'.{hint}")


def _get_value(group: RunGroup, key: str) -> Any:
    """Return the option of a config group, a leaf value, or a whole section on one line."""
    if key == DATA_VERSION:
        return group.data_version[:8] or None
    for values in group.runs[0].metadata.choices, group.config:
        if key in values:
            return values[key]
    section = [(k[len(key) + 1 :], v) for k, v in group.config.items() if k.startswith(f"{key}.")]
    return " ".join(f"{k}={format_value(v)}" for k, v in section) or _get_overrides(group).get(key)


def _find_distinguishing_keys(groups: Sequence[RunGroup], required: list[str]) -> list[str]:
    """Return each overridden key that varies, and as few others as make the labels unique."""
    overridden = dict.fromkeys(key for group in groups for key in _get_overrides(group))
    varying = [key for key in overridden if _is_varying(_get_value(g, key) for g in groups)]
    keys = [*(key for key in _PREFERRED_KEYS if key in varying), *varying, *required]
    ties = group_by_key(groups, lambda group: repr([_get_value(group, key) for key in keys]))
    while key := _find_tiebreaker(ties := [tie for tie in ties if len(tie) > 1]):
        keys.append(key)
        ties = [part for tie in ties for part in _split_tie(tie, key)]
    by_data = group_by_key((group for group in groups if group.data_version), _get_data_config)
    if any(_is_varying(group.data_version for group in same) for same in by_data):
        keys.append(DATA_VERSION)
    if set(keys) <= {*required, DATA_VERSION} and "model" not in keys:
        keys.insert(0, "experiment" if _get_value(groups[0], "experiment") else "model")
    return list(dict.fromkeys(keys))


def _find_tiebreaker(ties: list[list[RunGroup]]) -> str | None:
    """Return a config group that splits any of `ties`, or else the key that splits the most."""
    groups = [group for tie in ties for group in tie]
    gains = {
        key: gain
        for key in list_config_keys(groups)
        if (gain := sum(len(_split_tie(tie, key)) - 1 for tie in ties))
    }
    readable = (k for k in gains if k in _PREFERRED_KEYS or k in groups[0].runs[0].metadata.choices)
    return next(readable, None) or max(gains, key=gains.__getitem__, default=None)


def _split_tie(tie: list[RunGroup], key: str) -> list[list[RunGroup]]:
    return group_by_key(tie, lambda g: repr(g.runs[0].metadata.choices.get(key, g.config.get(key))))


def _get_overrides(group: RunGroup) -> dict[str, str | None]:
    matches = filter(None, map(_OVERRIDE.fullmatch, group.runs[0].metadata.arguments))
    return {
        match[1]: match[2]
        for match in matches
        if (match[2] is not None or match[0].startswith("~")) and match[1] not in REPEAT_KEYS
        if match[1].partition(".")[0] not in (*INCIDENTAL_KEYS, "hydra")
    }


def _get_data_config(group: RunGroup) -> frozenset[tuple[str, Any]]:
    items = (item for item in group.config.items() if item[0].startswith("data."))
    return frozenset((k, v) for k, v in items if k.removeprefix("data.") not in _PREPROCESSING_KEYS)


def _is_varying(values: Iterable[Any]) -> bool:
    return len(set(map(repr, values))) > 1


def _match_term(group: RunGroup, label: Label, term: str) -> bool:
    if any(_match_value(key, value, term) for key, value in label.items()):
        return True
    key, separator, expected = term.partition("=")
    return bool(separator) and _match_value(key, label.get(key, _get_value(group, key)), expected)


def _match_value(key: str, value: Any, expected: str) -> bool:
    with suppress(ValueError):
        if value == float(expected):
            return True
    aliases = (abbreviate_value(each, value) for each in (key, "data.path"))
    return expected in (format_value(value), *aliases)
