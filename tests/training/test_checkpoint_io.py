import io
from pathlib import Path

import pytest
import torch

from fieldguide.training.checkpoint_io import AtomicCheckpointIO


@pytest.mark.parametrize("cause", [KeyboardInterrupt, OSError])
def test_what_stops_a_save_is_what_is_raised(cause, tmp_path, monkeypatch):
    class Stopped(io.BytesIO):
        def write(self, data):
            if len(data) > 10_000:
                raise cause
            return super().write(data)

    monkeypatch.setattr(Path, "open", lambda *_: Stopped())
    with pytest.raises(cause):
        AtomicCheckpointIO().save_checkpoint({"w": torch.zeros(10_000)}, tmp_path / "a.ckpt")
    assert not list(tmp_path.iterdir())
