import errno

import numpy as np
import pytest

from fieldguide.cache_store import CacheStore
from fieldguide.errors import UserError

NAME = "0123456789abcdef"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDGUIDE_CACHE", str(tmp_path))
    return CacheStore("features", "key")


def test_arrays_round_trip_and_damage_is_a_cache_miss(store):
    with store.lock():
        store.write(NAME, values=np.arange(1000))
    assert (store.read(NAME)["values"] == np.arange(1000)).all()
    assert CacheStore("features", "other key").read(NAME) is None
    content = bytearray((store.path / f"{NAME}.npz").read_bytes())
    content[4000] ^= 1
    (store.path / f"{NAME}.npz").write_bytes(content)
    assert store.read(NAME) is None


def test_lock_removes_only_its_own_temporary_files(store):
    store.path.mkdir(parents=True)
    for name in (f".{NAME * 2}.partial", "notes.partial"):
        (store.path / name).touch()
    with store.lock():
        assert {file.name for file in store.path.iterdir()} == {"lock", "notes.partial"}


def test_full_disk_raises_user_error_and_leaves_no_file(store, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(UserError, match=r"No space left.*FIELDGUIDE_CACHE"), store.lock():
        store.write(NAME, values=np.arange(3))
    assert {file.name for file in store.path.iterdir()} <= {"lock"}
