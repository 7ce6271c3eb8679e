"""A run's JSONL log. Each line has a `step`, and the lines are in step order."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
from etils import epath

from gfcr_jax.storage import Row, bucket_of, logged_rows, make_durable, writing

_SECONDS_BETWEEN_UPLOADS = 2  # an object in a bucket takes one write a second


class StepLog:
    """Any process may read it; only the first writes. Appending takes constant time."""

    def __init__(self, path: epath.Path):
        self.path, self._bucket = path, bucket_of(path)
        self._waiting, self._next_upload = b"", 0.0

    def __iter__(self) -> Iterator[Row]:
        return (row for row, _ in logged_rows(self.path))

    def cut(self, last_step: int) -> None:
        """Removes the lines of later steps, which will be taken again, and any half line."""
        if jax.process_index():
            return
        size = max((end for row, end in logged_rows(self.path) if row["step"] <= last_step), default=0)
        with writing(self.path):
            if not self.path.exists():
                self.path.write_bytes(b"")
            else:
                self._truncate(size)

    def keep_later_lines(self, last_step: int) -> None:
        """Copies later steps' lines to NAME.discarded.jsonl, since a changed config would not repeat them."""
        rows = [] if jax.process_index() else [row for row in self if row["step"] > last_step]
        if rows:
            discarded = StepLog(self.path.with_suffix(".discarded.jsonl"))
            discarded.cut(sys.maxsize)
            discarded.add(rows)
            discarded.sync()

    def add(self, rows: Iterable[Row]) -> None:
        if jax.process_index() == 0:
            self._waiting += "".join(json.dumps(row) + "\n" for row in rows).encode()
            if not self._bucket or time.monotonic() >= self._next_upload:
                self._write()

    def sync(self) -> None:
        """Returns once every line is flushed to storage."""
        if jax.process_index() == 0:
            self._write()
            with writing(self.path):
                make_durable(self.path)

    def _write(self) -> None:
        lines, self._waiting = self._waiting, b""
        if not lines:
            return
        with writing(self.path):
            size = self.path.stat().length
            if self._bucket:  # a bucket cannot append, but can join two objects atomically
                tail = self.path.parent / f".{self.path.name}.tail"
                tail.write_bytes(lines)
                self._bucket.merge(str(self.path), [str(self.path), str(tail)])
                self._truncate(size + len(lines))  # a request whose answer got lost is sent again
                self._next_upload = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
                return
            try:
                with Path(self.path).open("ab") as file:
                    file.write(lines)
            except OSError:
                os.truncate(self.path, size)  # a full disk may have left a partial line
                raise

    def _truncate(self, size: int) -> None:
        if size < self.path.stat().length:
            if self._bucket:
                self.path.write_bytes(self.path.read_bytes()[:size])
            else:
                os.truncate(self.path, size)
