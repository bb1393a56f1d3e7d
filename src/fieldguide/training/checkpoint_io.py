"""How checkpoints reach the disk."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from fieldguide.files import write_atomically


class AtomicCheckpointIO(CheckpointIO):
    """Writes beside the target and renames; reads tensors and plain values, never code."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        with write_atomically(Path(path)) as partial, partial.open("wb") as stream:
            try:
                torch.save(checkpoint, stream)
            except RuntimeError as error:
                # Closing a half-written archive fails too, and hides Ctrl-C or a full disk.
                if isinstance(error.__context__, KeyboardInterrupt | OSError):
                    raise error.__context__ from None
                raise

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def is_checkpoint_intact(path: Path) -> bool:
    """Return whether `path` loads and matches its zip checksums, which torch does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return False
        AtomicCheckpointIO().load_checkpoint(path)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # Damage can make the zip and pickle readers raise nearly anything.
        return False
    return True
