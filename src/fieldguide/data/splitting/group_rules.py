"""Rules that read a group id for each image from its path or from a column of a label file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from fieldguide.data.audit import GroupRule
from fieldguide.data.sources.manifest import DatasetManifest
from fieldguide.data.sources.names import (
    normalize_group_id,
    normalize_name,
    normalize_unicode,
    parse_split_name,
)
from fieldguide.errors import UserError

GroupIds = list[str | None]
"""One for each sample. None puts the sample in a group of its own."""

DECLARED_RULE = GroupRule(kind="declared")
"""The groups that the layout itself declares: a group column, or `GROUP/CLASS/` directories."""
FILE_NAME_KINDS = ("prefix", "token")

_TOKEN, _SEPARATOR = r"[^\W_]+", r"[\W_]+"
_MAX_TOKENS = 6
_MIN_SCHEME_FRACTION = 0.05


def parse_group_rule(group_by: str) -> GroupRule:
    """Return the rule for a value of `data.group_by` other than `auto` and `none`."""
    if group_by == "directory":
        return GroupRule(kind="directory", key="-1")
    try:
        has_capture_group = re.compile(group_by).groups > 0
    except re.error as error:
        raise UserError(f"data.group_by={group_by} is no regular expression: {error}.") from error
    if not has_capture_group:
        raise UserError(
            f"data.group_by={group_by} must be auto, none, directory, or a regular expression with "
            "the id in parentheses, such as '(p[0-9]+)'. For a column, set data.columns.group."
        )
    return GroupRule(kind="pattern", key=group_by)


def describe_rule(rule: GroupRule) -> str:
    """Return a noun phrase for messages, such as `file name prefix`."""
    return {
        "declared": "group column",
        "column": f"column '{rule.key}'",
        "directory": "subdirectory",
        "prefix": "file name prefix",
        "token": "file name token",
        "pattern": f"pattern {rule.key}",
    }[rule.kind]


def get_stem(path: str) -> str:
    """Return the file name in `path`, without its suffix and letter case."""
    return normalize_unicode(path.rpartition("/")[2].rsplit(".", 1)[0]).casefold()


def _normalize_header(name: str) -> str:
    return re.sub(_SEPARATOR, "", normalize_name(name))


class GroupIdReader:
    """Applies rules to the samples of `manifest`."""

    def __init__(self, manifest: DatasetManifest) -> None:
        self.manifest = manifest

    def list_candidates(self) -> Iterator[GroupRule]:
        """Yield the rules that `auto` considers. Of equally good ones, the first is preferred."""
        yield from (GroupRule(kind="column", key=name) for name in self.manifest.unused_columns)
        depth = max(map(len, self._directories))
        # An index from the end still finds the id in data that is wrapped in another directory.
        for index in (*range(-1, -depth - 1, -1), *range(depth)):
            yield GroupRule(kind="directory", key=str(index))
        token_count = min(_MAX_TOKENS, max(map(len, map(re.compile(_TOKEN).findall, self.stems))))
        constant = self._build_constant_prefix_pattern()
        prefixes = (
            *(rf"([\W_]*{_TOKEN}(?:{_SEPARATOR}{_TOKEN}){{{n}}})" for n in range(token_count)),
            rf"(.*[^\W_]){_SEPARATOR}{_TOKEN}$",  # all but the last token
            # Names without separators, such as alice3 or P07S2, and mixed naming schemes.
            r"([^\W\d_]+)",
            rf"({constant}\D*\d+)",
            rf"({constant}\D*\d+\D+\d+)",
        )
        yield from (GroupRule(kind="prefix", key=pattern) for pattern in prefixes)
        for n in range(1, token_count):
            from_start = rf"[\W_]*(?:{_TOKEN}{_SEPARATOR}){{{n}}}({_TOKEN})"
            from_end = rf".*[\W_]({_TOKEN})(?:{_SEPARATOR}{_TOKEN}){{{n - 1}}}$"
            yield from (GroupRule(kind="token", key=key) for key in (from_start, from_end))

    def read_ids(self, rule: GroupRule) -> GroupIds:
        """Return each sample's id under `rule`, without letter case or leading zeros."""
        samples = self.manifest.samples
        if rule.kind == "declared":
            return [sample.group for sample in samples]
        if rule.kind == "column":
            columns = self.manifest.unused_columns
            names = (n for n in columns if _normalize_header(n) == _normalize_header(rule.key))
            column = columns.get(rule.key) or columns.get(next(names, rule.key), {})
            return [column.get(sample.path) for sample in samples]
        if rule.kind == "directory":
            index = int(rule.key)
            ids = [d[index] if -len(d) <= index < len(d) else None for d in self._directories]
        elif rule.kind in FILE_NAME_KINDS:
            ids = [match and match[1] for match in map(re.compile(rule.key).match, self.stems)]
        else:
            matches = map(re.compile(rule.key).search, (normalize_unicode(s.path) for s in samples))
            ids = [match and match[1] and normalize_name(match[1]) for match in matches]
        return [normalize_group_id(value) if value else None for value in ids]

    @cached_property
    def stems(self) -> list[str]:
        """Each sample's file name, as `get_stem` returns it."""
        return [get_stem(sample.path) for sample in self.manifest.samples]

    def _build_constant_prefix_pattern(self) -> str:
        """Match the start that a naming scheme's files share, where that contains a number.

        In `normal2-im-1427`, the id is then the first number that varies.
        """
        schemes = defaultdict(list)
        for stem in self.stems:
            schemes[re.split(r"\d", stem, maxsplit=1)[0]].append(stem)
        min_count = max(2, _MIN_SCHEME_FRACTION * len(self.stems))
        large_schemes = [stems for stems in schemes.values() if len(stems) >= min_count]
        starts = map(os.path.commonprefix, large_schemes)
        constants = sorted(match[0] for start in starts if (match := re.match(r".*\d\D+", start)))
        return f"(?:{'|'.join(map(re.escape, constants))})?" if constants else ""

    @cached_property
    def _directories(self) -> list[list[str]]:
        """The directories in each path, without those that name its split and its class."""
        keys = [(s.path.rpartition("/")[0], s.label) for s in self.manifest.samples]
        class_by_spelling = {
            normalize_name(raw): name for raw, name in self.manifest.class_names.items()
        }
        remaining = {}
        for parent, label in set(keys):
            names = [
                normalize_name(name)
                for name in parent.split("/")
                if name and not parse_split_name(name)
            ]
            if class_directories := [n for n in names if class_by_spelling.get(n) == label]:
                names.remove(class_directories[0])
            remaining[parent, label] = names
        return [remaining[key] for key in keys]
