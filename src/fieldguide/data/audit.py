"""The record of what was found in a data set. It is stored with the run, as `audit.json`."""

from typing import Any, Literal

from pydantic import computed_field, model_validator

from fieldguide.data.config import Split
from fieldguide.data.findings import Finding, FindingCode
from fieldguide.data.sources.manifest import SkippedFile
from fieldguide.validation import StrictModel


class DuplicateRecord(StrictModel):
    """One file in a set of duplicates."""

    path: str
    label: str
    split: Split | None
    """None if the file was excluded to prevent a leak between splits."""


class GroupRule(StrictModel):
    """Where group ids are read from. `evaluate` applies a run's rules to new data."""

    kind: Literal["declared", "column", "directory", "prefix", "token", "pattern"]
    key: str = ""
    """A column's name, a directory's index in the path, or a regular expression."""


class Audit(StrictModel):
    """Excluded files, duplicates and findings. `Audit(notes=messages)` gives uncoded findings."""

    skipped: tuple[SkippedFile, ...] = ()
    """Every excluded file."""
    copies: tuple[tuple[DuplicateRecord, ...], ...] = ()
    """The sets of duplicates."""
    findings: tuple[Finding, ...] = ()
    group_rules: tuple[GroupRule, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _convert_notes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        uncoded = [Finding(FindingCode.UNKNOWN, note) for note in fields.pop("notes", ())]
        return {"findings": uncoded, **fields}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notes(self) -> tuple[str, ...]:
        """The message of each finding."""
        return tuple(finding.message for finding in self.findings)

    @property
    def conflicts(self) -> tuple[tuple[DuplicateRecord, ...], ...]:
        """The sets of duplicates that have more than one label."""
        return tuple(files for files in self.copies if len({file.label for file in files}) > 1)
