"""Runs a query on a read-only SQLite database. Called in a worker, which bounds time and memory."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_MAX_CELL_CHARACTERS = 2000  # Room for a CREATE TABLE statement.


@contextlib.contextmanager
def read_only(database: str) -> Iterator[sqlite3.Connection]:
    """Opens a database so that no statement can write to it, or to any other file."""
    with contextlib.closing(
        sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro", uri=True)
    ) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")  # Spider has invalid UTF-8.
        connection.execute("PRAGMA query_only = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # So that the memory limit covers big sorts.
        # mode=ro still allows ATTACH and VACUUM INTO to create files.
        refused = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
        connection.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_DENY if action in refused else sqlite3.SQLITE_OK
        )
        yield connection


def fingerprint(database: str, query: str, comparison: str, timeout: float) -> dict[str, Any]:
    """Returns `{"rows": digest}`, `{"error": message}` or `{"timeout": True}`.

    Two results have the same digest if they are equal as a "list", "bag" or "set" of rows. Hashing as rows
    arrive means that a result of any size can be compared.
    """

    def digest_rows(cursor: sqlite3.Cursor) -> str:
        total, seen = 0, set()
        for index, row in enumerate(cursor):
            key = (index if comparison == "list" else 0, *map(_canonical, row))
            digest = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest())
            if comparison == "set":
                if digest in seen:
                    continue
                seen.add(digest)
            total += digest
        return f"{len(cursor.description)}:{total:x}"

    return _run(database, query, timeout, digest_rows)


def first_rows(database: str, query: str, count: int, timeout: float) -> dict[str, Any]:
    """Like `fingerprint`, but "rows" holds the column names and then up to `count` rows, as short texts."""

    def as_text(cursor: sqlite3.Cursor) -> list[list[str]]:
        rows = [[column[0] for column in cursor.description], *cursor.fetchmany(count)]
        return [[_cell(value) for value in row] for row in rows]

    return _run(database, query, timeout, as_text)


def _run(database: str, query: str, timeout: float, read: Callable[[sqlite3.Cursor], Any]) -> dict[str, Any]:
    deadline = time.monotonic() + timeout
    try:
        with read_only(database) as connection:
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            cursor = connection.execute(query)
            if cursor.description is None:
                return {"error": "the statement is not a query"}
            return {"rows": read(cursor)}
    except (sqlite3.Error, ValueError) as error:
        return {"timeout": True} if time.monotonic() > deadline else {"error": str(error)}


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    text = "NULL" if value is None else str(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}..."


def _canonical(value: Any) -> Any:
    """Makes 2.0 equal 2, and hides the rounding that depends on the order of a sum."""
    if not isinstance(value, float):
        return value
    rounded = value if value.is_integer() else float(f"{value:.10g}")
    return int(rounded) if rounded.is_integer() else rounded
