"""Normalization and sorting of names, and recognition of split names."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from fieldguide.data.config import Split

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "eval", "evaluation"), "test"),
}
_FILLER = r"(?:[\W_\d]|data|sets?|images?|imgs?|photos|files|split|labels?|annotations|seg)*"
_SPLIT_WORD = "|".join(sorted(_SPLIT_WORDS, key=len, reverse=True))
_SPLIT_NAME = re.compile(f"{_FILLER}({_SPLIT_WORD}){_FILLER}")
_SPLIT_IN_NAME = re.compile(f"(?<![a-z])({_SPLIT_WORD})(?![a-z])")


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def normalize_whitespace(name: str) -> str:
    """Return `name` in NFC form with single spaces, and with bytes that are not UTF-8 escaped."""
    return " ".join(normalize_unicode(name).encode(errors="backslashreplace").decode().split())


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spaces or Unicode form."""
    return normalize_whitespace(name).casefold()


def normalize_group_id(value: str) -> str:
    """Return `value`, a `normalize_name` key, without leading zeros if it is a number."""
    return (value.lstrip("0") or "0") if value.isdecimal() else value


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key for `name` by which `2` sorts before `10`."""
    parts = re.split(r"(\d{1,100})", normalize_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> Split | None:
    """Return the split that a `name` such as `Training set` denotes. None for `train station`."""
    match = _SPLIT_NAME.fullmatch(normalize_name(name))
    return _SPLIT_WORDS[match[1]] if match else None


def find_split_names(names: Iterable[str]) -> dict[str, Split]:
    """Return the split of each of the sibling `names` that has one, as `a_train`, `a_test` do."""
    splits: dict[str, Split] = {}
    templates: dict[str, dict[str, Split]] = {}
    for name in names:
        if split := parse_split_name(name):
            splits[name] = split
        elif match := _SPLIT_IN_NAME.search(normalize_name(name)):
            template = templates.setdefault(_SPLIT_IN_NAME.sub("", normalize_name(name)), {})
            template[name] = _SPLIT_WORDS[match[1]]
    for template in templates.values():
        if len(set(template.values())) > 1:
            splits |= template
    # `eval` is the test split, unless it has a sibling `test` and no sibling `val`.
    if any("test" in normalize_name(name) for name in splits) and "val" not in splits.values():
        splits |= {name: "val" for name in splits if "eval" in normalize_name(name)}
    return splits


def find_split_in_path(path: str) -> Split | None:
    """Return the split that the first directory with a split name in `path` denotes, if any."""
    return next(filter(None, map(parse_split_name, path.split("/")[:-1])), None)


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, quoted and separated by commas."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:max_count]) + (", ..." if len(quoted) > max_count else "")
