"""Keeps a second run out of a folder."""

import errno
import fcntl
import os
import secrets
import socket
from pathlib import Path

from etils import epath

from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import bucket_of, writing

_held: set[epath.Path] = set()  # a record lock does not exclude the process that holds it


class FolderLock:
    """A lock that the kernel releases however the process ends.

    Buckets and some network file systems have no locks, and a file that stood for one would outlive a
    killed run. There the run that started last `claim`s the folder, and the other fails its next `check`.
    """

    def __init__(self, folder: epath.Path):
        self._folder, self._path = folder, folder / ".lock"
        self._owner = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(4)})"
        self._descriptor: int | None = None
        require(self._path not in _held, self._refusal("this process"))
        if not bucket_of(folder):
            self._lock()
        _held.add(self._path)

    def claim(self) -> None:
        with writing(self._path):
            if self._descriptor is None:
                self._path.write_text(self._owner)
            else:  # closing any other descriptor of the file would release the lock
                os.ftruncate(self._descriptor, 0)
                os.pwrite(self._descriptor, self._owner.encode(), 0)

    def check(self) -> None:
        if self._descriptor is None:
            with writing(self._path):
                owner = self._path.read_text()
            require(
                owner == self._owner,
                f"Another run, {owner}, has taken over {self._folder}, so this one stops without saving. "
                "Give each run its own workdir.",
            )

    def close(self) -> None:
        _held.discard(self._path)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _lock(self) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # Unlike `flock`, this is not inherited by a reward's forked workers, which may outlive a kill.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EAGAIN, errno.EACCES):
                owner = Path(self._path).read_text(errors="replace")
                raise UserError(self._refusal(owner or "another process")) from None
        else:
            self._descriptor = descriptor

    def _refusal(self, owner: str) -> str:
        return f"{self._folder} is in use by a run in {owner}. Stop that run, or use another workdir."
