import signal
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem


class FolderAsBucket(LocalFileSystem):
    """A local stand-in with the one operation that only a bucket has."""

    def merge(self, path, parts):
        Path(path).write_bytes(b"".join(Path(part).read_bytes() for part in parts))


@pytest.fixture
def bucket(monkeypatch):
    """Makes every path count as a bucket's, which cannot append, rename or lock."""
    for module in ("storage", "checkpoint._step_log", "checkpoint._folder_lock", "checkpoint._checkpoints"):
        stand_in = FolderAsBucket(auto_mkdir=True)
        monkeypatch.setattr(f"gfcr_jax.{module}.bucket_of", lambda path, fs=stand_in: fs)


@pytest.fixture(params=["disk", "bucket"])
def storage(request):
    if request.param == "bucket":
        request.getfixturevalue("bucket")
    return request.param


@pytest.fixture
def ctrl_c():
    """A background job ignores Ctrl-C, and so would its children."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
