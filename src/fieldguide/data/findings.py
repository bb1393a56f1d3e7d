"""Findings about a data set: a code for programs, and a message for the user."""

from dataclasses import dataclass
from enum import StrEnum, auto


class FindingCode(StrEnum):
    """What a finding is about. The values are stored in `audit.json`."""

    LAYOUT = auto()
    """How directories, label files and class names were interpreted."""
    EXCLUDED_IMAGES = auto()
    IGNORED_FILES = auto()
    VALUE_RANGE = auto()
    DUPLICATES = auto()
    CONFLICTING_LABELS = auto()
    GROUPS = auto()
    SPLITS = auto()
    UNKNOWN = auto()
    """A message that was stored without a code, as in run format 1."""


@dataclass(frozen=True)
class Finding:
    """One fact about a data set. Programs compare `code`, and never read `message`."""

    code: FindingCode
    message: str
