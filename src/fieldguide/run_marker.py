"""Recognition of run directories, for the layers below `fieldguide.runs`."""

import json
from pathlib import Path


def is_run_directory(path: Path) -> bool:
    """Return whether `path` is a fieldguide run. Other tools write a `run.json` too."""
    if not (path / "run.json").is_file():
        return False
    # A run whose run.json is damaged must be reported, not skipped.
    if all((path / name).is_file() for name in ("audit.json", "fingerprints.npz")):
        return True
    try:
        metadata = json.loads((path / "run.json").read_bytes())
        return isinstance(metadata["arguments"], list) and isinstance(metadata["choices"], dict)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False
