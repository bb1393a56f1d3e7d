"""The samples of a directory, label file or archive, before any image is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fieldguide.data.config import Split
from fieldguide.data.findings import Finding, FindingCode


class Sample(NamedTuple):
    """One labeled image file."""

    path: str
    """Relative to the manifest's root, with forward slashes."""
    label: str
    split: Split | None = None
    """The split that the user assigned, if any."""
    group: str | None = None


@dataclass(frozen=True, slots=True)
class SkippedFile:
    """A file that is excluded from the data set."""

    path: str
    reason: str


@dataclass
class ManifestBuilder:
    """Collects the results of reading directories and label files. Labels are as spelled there."""

    samples: list[Sample] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unused_columns: dict[str, dict[str, str]] = field(default_factory=dict)

    def add_finding(self, message: str, code: FindingCode = FindingCode.LAYOUT) -> None:
        """Record `message` for the user."""
        self.findings.append(Finding(code, message))

    def exclude_images(self, paths: Sequence[str], reason: str) -> None:
        """Record `paths` as skipped for `reason`, with one finding for all of them."""
        if paths:
            self.skipped += [SkippedFile(path, reason) for path in paths]
            subject = paths[0] if len(paths) == 1 else f"{len(paths):,} images ({paths[0]}, ...)"
            self.add_finding(f"Excluded {subject}: {reason}.", FindingCode.EXCLUDED_IMAGES)


@dataclass(frozen=True)
class DatasetManifest:
    """The result of `find_images`."""

    root: Path
    samples: tuple[Sample, ...]
    """Sorted by path, so that nothing depends on the order of the file system."""
    classes: tuple[str, ...]
    """In their final order and under their display names, as in `Sample.label`."""
    skipped: tuple[SkippedFile, ...] = ()
    findings: tuple[Finding, ...] = ()
    class_names: Mapping[str, str] = field(default_factory=dict)
    """The class of each label as the data spells it."""
    unused_columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The columns of label files that may hold group ids: each id by column name and path."""

    @property
    def notes(self) -> tuple[str, ...]:
        """The message of each finding."""
        return tuple(finding.message for finding in self.findings)
