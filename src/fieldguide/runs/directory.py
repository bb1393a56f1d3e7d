"""The run directory. This is the only code that knows the names of its files."""

import csv
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from fieldguide.checksums import compute_checksum, compute_text_checksum
from fieldguide.csv_files import read_csv, unescape_csv_formula, write_csv
from fieldguide.data.audit import Audit
from fieldguide.data.config import Split
from fieldguide.data.splitting.stored_split import StoredSplit
from fieldguide.errors import UserError
from fieldguide.files import write_atomically
from fieldguide.interpolation import escape_interpolation, map_strings, unescape_interpolation
from fieldguide.metrics.records import ClassMetrics
from fieldguide.run_marker import is_run_directory
from fieldguide.runs.migrations import (
    ADDED_CHOICES,
    infer_format_1_groups,
    is_format_1_pruning,
    list_format_1_configs,
    migrate_config,
)
from fieldguide.runs.records import (
    FORMAT,
    EpochRecord,
    PredictionRecord,
    Predictions,
    PredictionSplit,
    RunMetadata,
    RunMetrics,
    RunStatus,
    SplitRow,
    get_probability_columns,
)

LAUNCH_KEYS = ("out", "trial", "logger")
"""The config keys that say where and how a job was launched."""
INCIDENTAL_KEYS = (*LAUNCH_KEYS, "published")
"""Runs that differ only in these are the same run."""

_DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError),
    *(csv.Error, zipfile.BadZipFile, yaml.YAMLError, SafetensorError),
)
_CHECKSUMS_NAME = "checksums.json"
_PRUNED_NAME = "pruned"
# The other results are zip archives, which carry their own checksums.
_CHECKSUMMED_NAMES = (
    *("model.safetensors", "split.csv", "history.csv", "per_class.csv", "predictions.csv"),
    *("train_predictions.csv", "val_predictions.csv", "held_out_predictions.csv"),
)
_RESERVED_NAMES = {
    *_CHECKSUMMED_NAMES,
    *(_CHECKSUMS_NAME, "metrics.json", "run.json", "config.yaml", "audit.json", "failure.txt"),
    *("fingerprints.npz", "pictures.zip", "report.html", "resume.ckpt", "lr_finder.png"),
    *("hparams.yaml", _PRUNED_NAME),
}


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes the files of one run.

    Args:
        path: The directory, which need not exist.
    """

    path: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Return the finished run at `path`, or raise a UserError that says why there is none."""
        run = cls(Path(path).expanduser())
        if not run.exists():
            child = next(find_runs(run.path), None)
            hint = f"Name a run inside it, such as {child.path}" if child else "Train one first."
            raise UserError(f"{run.path} is not a run directory. {hint}")
        if run.get_status() != RunStatus.FINISHED:
            advice = run.read_failure() or "Repeat its command to resume it."
            raise UserError(f"The run in {run.path} did not finish. {advice}")
        return run

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "resume.ckpt"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def lr_plot_file(self) -> Path:
        return self.path / "lr_finder.png"

    @property
    def figures_directory(self) -> Path:
        return self.path / "figures"

    @property
    def explanations_directory(self) -> Path:
        return self.path / "explanations"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    def exists(self) -> bool:
        """Return whether this is a fieldguide run. Other tools write a `run.json` too."""
        return is_run_directory(self.path)

    def owns(self, name: str) -> bool:
        """Return whether the run format reserves the file name `name` in this run."""
        is_reserved = name.lower() in _RESERVED_NAMES or name.startswith("events.out.")
        return is_reserved and self.exists()

    def has_progress(self) -> bool:
        """Return whether training again would lose results or a checkpoint."""
        return self.exists() and (
            self.get_status() == RunStatus.FINISHED or self.checkpoint_file.exists()
        )

    def verify(self, path: Path) -> Path:
        """Return `path`, one of the run's files, or raise UserError if its checksum changed."""
        with report_damage(self):
            expected = self._read_checksums().get(path.name)
            if expected is not None and expected != compute_checksum(path):
                raise ValueError(f"{path.name} does not match its checksum")
        return path

    def verify_results(self) -> None:
        """Raise UserError if the weights or a result of this finished run is missing or damaged."""
        with report_damage(self):
            test_count, checksums = self.metrics().test.n, self._read_checksums()
            for name in checksums:
                self.verify(self.path / name)
            # Without checksums, as in format 1, only a missing or truncated file is detectable.
            if not checksums:
                safe_open(self.model_file, "numpy")
                if len(self.read_probabilities()) != test_count:
                    raise ValueError("predictions.csv is truncated")

    def get_status(self) -> RunStatus:
        """Return the status that the run's files record."""
        if (self.path / "metrics.json").is_file():
            return RunStatus.FINISHED
        if (cause := self.read_failure()) is None:
            return RunStatus.UNFINISHED
        is_pruned = (self.path / _PRUNED_NAME).exists() or is_format_1_pruning(cause)
        return RunStatus.PRUNED if is_pruned else RunStatus.FAILED

    def read_config(self) -> dict[str, Any]:
        """Return the stored config, migrated to the current keys."""
        with report_damage(self):
            loaded = yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader)
            return migrate_config(map_strings(loaded, unescape_interpolation))

    def read_equivalent_configs(self) -> list[dict[str, Any]]:
        """Return the configs that name this run: the stored one, then any that it also matches."""
        config = self.read_config()
        with report_damage(self):
            has_stored_split = self.has_progress() and self.read_metadata().initial_format == 1
            return [config, *(list_format_1_configs(config) if has_stored_split else ())]

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Store the resolved `config`, with any `${` in its strings escaped."""
        from omegaconf import OmegaConf

        self._write_text(
            self.config_file.name,
            OmegaConf.to_yaml(map_strings(dict(config), escape_interpolation)),
        )

    def read_metadata(self) -> RunMetadata:
        """Return the content of `run.json`, with the config groups that it predates."""
        metadata = RunMetadata.model_validate(self._read_json("run.json"))
        metadata.choices |= {k: v for k, v in ADDED_CHOICES.items() if k not in metadata.choices}
        return metadata

    def write_metadata(self, metadata: RunMetadata) -> None:
        self._write_json("run.json", metadata)

    def read_failure(self) -> str | None:
        """Return the cause of the failure, without its traceback, or None if there was none."""
        file = self.path / "failure.txt"
        return file.read_text("utf-8").split("\n\n")[0].strip() if file.is_file() else None

    def write_failure(self, cause: str, details: str = "", *, is_pruned: bool = False) -> None:
        """Record why the job stopped. With `is_pruned` its status is pruned, otherwise failed."""
        self.clear_failure()
        if is_pruned:
            self._write_text(_PRUNED_NAME, "")
        self._write_text("failure.txt", f"{cause}\n\n{details}")

    def clear_failure(self) -> None:
        for name in ("failure.txt", _PRUNED_NAME):
            (self.path / name).unlink(missing_ok=True)

    def metrics(self) -> RunMetrics:
        """Return the content of `metrics.json`. Raise UserError if it is damaged or too new."""
        with report_damage(self):
            fields = self._read_json("metrics.json")
            if fields.get("format") not in range(1, FORMAT + 1):
                raise UserError(
                    f"{self.path} has format {fields.get('format')}, and this version reads "
                    f"{FORMAT}. Upgrade fieldguide."
                )
            self.verify(self.path / "metrics.json")
            return RunMetrics.model_validate(fields)

    def write_metrics(self, metrics: RunMetrics) -> None:
        """Call this last: it marks the run as finished."""
        text = _format_json(metrics)
        files = (self.path / name for name in _CHECKSUMMED_NAMES)
        checksums = {file.name: compute_checksum(file) for file in files if file.exists()}
        checksums["metrics.json"] = compute_text_checksum(text.encode())
        self._write_text(_CHECKSUMS_NAME, json.dumps(checksums, indent=2) + "\n")
        self._write_text("metrics.json", text)

    def read_audit(self) -> Audit:
        return Audit.model_validate(self._read_json("audit.json"))

    def write_audit(self, audit: Audit) -> None:
        self._write_json("audit.json", audit)

    def read_split(self) -> list[SplitRow]:
        """Return the path, label, split and group of each image that the run used."""
        rows = list(read_csv(self.verify(self.path / "split.csv")))
        if rows and len(rows[0]) < len(SplitRow._fields):
            groups = infer_format_1_groups(
                [unescape_csv_formula(row[0]) for row in rows], self.read_audit()
            )
            rows = [[*row, str(group)] for row, group in zip(rows, groups, strict=True)]
        return [
            SplitRow(
                unescape_csv_formula(path),
                unescape_csv_formula(label),
                cast(Split, split),
                int(group),
            )
            for path, label, split, group in rows
        ]

    def write_split(self, rows: Iterable[SplitRow]) -> None:
        write_csv(self.path / "split.csv", SplitRow._fields, rows)

    def read_stored_split(self) -> StoredSplit | None:
        """Return the split to keep if this run started in format 1, and otherwise None."""
        with report_damage(self):
            if not self.has_progress() or self.read_metadata().initial_format > 1:
                return None
            rows = zip(self.read_split(), self.read_fingerprints()[0].tolist(), strict=True)
            return StoredSplit(
                samples={row.path: (row.label, digest, row.split) for row, digest in rows},
                excluded_paths={file.path for file in self.read_audit().skipped},
                is_fold=bool(self.read_config()["data"]["folds"]),
                is_finished=self.get_status() == RunStatus.FINISHED,
            )

    def read_history(self) -> list[EpochRecord]:
        """Return a record for each epoch."""
        return [
            EpochRecord(
                int(n),
                float(loss),
                float(acc),
                _parse_number(vl),
                _parse_number(va),
                float(lr),
                float(s),
            )
            for n, loss, acc, vl, va, lr, s in read_csv(self.verify(self.path / "history.csv"))
        ]

    def write_history(self, epochs: Iterable[EpochRecord]) -> None:
        write_csv(self.path / "history.csv", EpochRecord._fields, epochs)

    def read_per_class(self) -> list[ClassMetrics]:
        """Return the test metrics of each class."""
        return [
            ClassMetrics(unescape_csv_formula(label), int(support), *map(_parse_number, values))
            for label, support, *values in read_csv(self.verify(self.path / "per_class.csv"))
        ]

    def write_per_class(self, rows: Iterable[ClassMetrics]) -> None:
        write_csv(self.path / "per_class.csv", ("class", *ClassMetrics._fields[1:]), rows)

    def read_predictions(self, split: PredictionSplit = "test") -> list[PredictionRecord]:
        """Return the prediction for each image of `split`."""
        path = self.verify(self._get_predictions_file(split))
        return [
            PredictionRecord(
                unescape_csv_formula(row[0]),
                unescape_csv_formula(row[1]),
                unescape_csv_formula(row[2]),
                float(row[3]),
            )
            for row in read_csv(path, columns=len(PredictionRecord._fields))
        ]

    def write_prediction_records(
        self, split: PredictionSplit, records: Iterable[PredictionRecord]
    ) -> None:
        write_csv(self._get_predictions_file(split), PredictionRecord._fields, records)

    def read_probabilities(self) -> NDArray[np.float32]:
        """Return the test probabilities, of shape (test_count, class_count)."""
        path = self.verify(self._get_predictions_file("test"))
        rows = [row[len(PredictionRecord._fields) :] for row in read_csv(path)]
        return np.array(rows, dtype=np.float32)

    def write_predictions(self, test: Predictions) -> None:
        """Write `predictions.csv`, with a probability column for each class."""
        write_csv(
            self._get_predictions_file("test"),
            (*PredictionRecord._fields, *get_probability_columns(test.classes)),
            (
                (*record, row.tolist())
                for record, row in zip(test.to_records(), test.probabilities, strict=True)
            ),
        )

    def read_fingerprints(self) -> tuple[NDArray[np.bytes_], NDArray[np.uint8]]:
        """Return the digests (n,) and signatures (n, bytes) of the n images in `read_split`."""
        with np.load(self.path / "fingerprints.npz", allow_pickle=False) as arrays:
            return arrays["digests"], arrays["signatures"]

    def read_group_hashes(self) -> NDArray[np.bytes_]:
        """Return the hashed group ids of the training and validation images. Format 1 has none."""
        with np.load(self.path / "fingerprints.npz", allow_pickle=False) as arrays:
            return np.asarray(arrays.get("group_hashes", ()), np.bytes_)

    def write_fingerprints(
        self,
        digests: NDArray[np.bytes_],
        signatures: NDArray[np.uint8],
        group_hashes: Sequence[bytes] = (),
    ) -> None:
        hashes = np.array(group_hashes, np.bytes_)
        with (
            write_atomically(self.path / "fingerprints.npz") as temporary_path,
            temporary_path.open("wb") as stream,
        ):
            np.savez(stream, digests=digests, signatures=signatures, group_hashes=hashes)

    def read_thumbnails(self) -> dict[str, bytes]:
        """Return the encoded thumbnails that the report shows, by their path in the data."""
        with zipfile.ZipFile(self.path / "pictures.zip") as archive:
            paths = json.loads(archive.read("paths.json"))
            return {path: archive.read(str(index)) for index, path in enumerate(paths)}

    def write_thumbnails(self, thumbnails: Mapping[str, bytes]) -> None:
        with (
            write_atomically(self.path / "pictures.zip") as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            archive.writestr("paths.json", json.dumps(list(thumbnails)))
            for index, thumbnail in enumerate(thumbnails.values()):
                archive.writestr(str(index), thumbnail)

    def _get_predictions_file(self, split: PredictionSplit) -> Path:
        return self.path / ("predictions.csv" if split == "test" else f"{split}_predictions.csv")

    def _read_checksums(self) -> dict[str, str]:
        """Format 1 and unfinished runs have none."""
        if self.get_status() != RunStatus.FINISHED or not (self.path / _CHECKSUMS_NAME).exists():
            return {}
        return dict(self._read_json(_CHECKSUMS_NAME))

    def _read_json(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def _write_json(self, name: str, record: BaseModel) -> None:
        self._write_text(name, _format_json(record))

    def _write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text, "utf-8", errors="backslashreplace")


@contextmanager
def report_damage(run: RunDirectory) -> Iterator[None]:
    """Convert an error from parsing the files of `run` into a UserError that names the run."""
    try:
        yield
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The run in {run.path} is damaged ({cause}). Restore it or move it away."
        ) from error


def find_runs(directory: Path) -> Iterator[RunDirectory]:
    """Yield every run at or below `directory`, finished or not, in order of path."""
    seen = set()
    for parent, children, _ in os.walk(directory, followlinks=True):
        children.sort()
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        if (run := RunDirectory(Path(parent))).exists():
            children.clear()
            yield run


def _parse_number(cell: str) -> float | None:
    return float(cell) if cell else None


def _format_json(record: BaseModel) -> str:
    return json.dumps(record.model_dump(), indent=2) + "\n"
