"""Keeps a second run out of a folder."""

import os
import secrets
import socket

import filelock
from etils import epath

from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import bucket_of, writing


class FolderLock:
    """A lock that the kernel releases however the process ends.

    Buckets and some network file systems have no locks, and a marker file would outlive a killed run.
    There, the newest run writes its name with `claim`, and the older run fails its next `check`.
    """

    def __init__(self, folder: epath.Path):
        self._folder, self._path = folder, folder / ".lock"
        self._owner = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(4)})"
        self._lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        if bucket_of(folder):
            return
        self._path.open("a").close()  # so that an unwritable file is not mistaken for missing locks
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            owner = self._path.read_bytes().decode(errors="replace") or "another process"
            raise UserError(
                f"{folder} is in use by a run in {owner}. Stop that run, or use another workdir."
            ) from None
        except OSError:
            pass  # this file system has no locks

    def claim(self) -> None:
        with writing(self._path):
            self._path.write_text(self._owner)

    def check(self) -> None:
        if not self._lock.is_locked:
            with writing(self._path):
                owner = self._path.read_text()
            require(
                owner == self._owner,
                f"Another run, {owner}, has taken over {self._folder}, so this one stops without saving. "
                "Give each run its own workdir.",
            )

    def close(self) -> None:
        self._lock.release()
