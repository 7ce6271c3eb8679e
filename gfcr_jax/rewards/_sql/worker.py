"""Runs a query on a read-only SQLite database, in a worker process that bounds its time and memory."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gfcr_jax.rewards._sql.rows import Table, matches, tie_groups
from gfcr_jax.rewards._sql.text import tie_breaks
from gfcr_jax.sandbox import TimeLimitError, WorkerCrashError, WorkerPool

_POOL = WorkerPool(__name__, memory_mb=1024)
_MAX_CELL_CHARACTERS = 2000  # Room for a CREATE TABLE statement.


class Result(NamedTuple):
    """What is kept of the rows that a query returns."""

    width: int
    height: int
    digest: int
    digest_in_any_order: int  # The same however the rows, and the cells within each, are ordered.
    is_empty: bool  # No rows, or the one row of NULLs that an aggregate of no rows gives.
    zeros_from: list[tuple[str, str]] | None  # If it is one row of zeros, the tables and columns read.


def in_worker(read: Callable[..., Any], database: str, query: str, *arguments: Any, timeout: float) -> Any:
    """Calls `run_query` in a worker. Raises TimeLimitError or WorkerCrashError if it fails."""
    # SQLite stops itself between steps. Killing the worker is for a single step that never ends.
    return _POOL.call("run_query", read, database, query, arguments, timeout, timeout=timeout + 0.5)


def preview_query(database: str, query: str, count: int, timeout: float) -> list[list[str]]:
    """Returns the column names and then up to `count` rows, as short texts. It fails as `in_worker` does."""
    return in_worker(_first_rows, database, query, count, timeout=timeout)


class _Connection(sqlite3.Connection):
    reads: set[tuple[str, str]]  # Each table and column that was read. The column of `count(*)` is "".

    def authorize(self, action: int, table: Any, column: Any, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            self.reads.add((table.lower(), column))
        # mode=ro still allows ATTACH and VACUUM INTO to create files.
        refused = action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


@contextlib.contextmanager
def read_only(database: str) -> Iterator[_Connection]:
    """Opens a database so that no statement can write to it, or to any other file."""
    address = f"{Path(database).resolve().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True, factory=_Connection)) as connection:
        connection.reads = set()
        connection.text_factory = lambda data: data.decode(errors="replace")  # Spider has invalid UTF-8.
        connection.execute("PRAGMA query_only = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # So that the memory limit covers big sorts.
        connection.set_authorizer(connection.authorize)
        yield connection


def run_query(read: Callable[..., Any], database: str, query: str, arguments: Any, timeout: float) -> Any:
    """Returns `read(cursor, *arguments)` for the query's cursor.

    A failure is returned and not raised, so that a wrong query does not cost a worker.
    """
    deadline = time.monotonic() + timeout
    try:
        with read_only(database) as connection:
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            cursor = connection.execute(query)
            if cursor.description is None:
                return WorkerCrashError("the statement is not a query")
            return read(cursor, *arguments)
    except (sqlite3.Error, ValueError) as error:
        return TimeLimitError(timeout) if time.monotonic() > deadline else WorkerCrashError(str(error))


def fingerprint(cursor: Any, comparison: str) -> Result:
    """Hashes the rows as they arrive, so that results of any size can be compared.

    `comparison` says whether they count as a "list", a "bag" or a "set".
    """
    digest = any_order = count = 0
    seen: set[int] = set()
    has_value = has_nonzero = False
    for row in _rows(cursor):
        hashed = _hash((count if comparison == "list" else 0, row))
        if comparison == "set":
            if hashed in seen:
                continue
            seen.add(hashed)
        count += 1
        digest += hashed
        any_order += _hash(sorted(map(repr, row)))
        has_value = has_value or any(value is not None for value in row)
        has_nonzero = has_nonzero or any(row)
    is_empty = count <= 1 and not has_value
    zeros_from = sorted(cursor.connection.reads) if count == 1 and not has_nonzero else None
    return Result(len(cursor.description), count, digest, any_order, is_empty, zeros_from)


def same_rearranged(cursor: sqlite3.Cursor, gold: str, comparison: str) -> bool:
    """Whether some order of the cursor's columns gives the gold query's rows, which are as many and as wide.

    In a "list", rows that the gold's ORDER BY ties may fall either way.
    """

    def table(rows: sqlite3.Cursor) -> Table:
        return list(set(_rows(rows)) if comparison == "set" else _rows(rows))

    execute, rows = cursor.connection.execute, table(cursor)
    if comparison != "list":
        groups = [(len(rows), table(execute(gold)))]
    elif ties := tie_breaks(gold, len(cursor.description)):
        rising, falling, offset = ties
        groups = tie_groups(_rows(execute(rising)), _rows(execute(falling)), offset, len(rows))
    else:
        groups = [(1, [row]) for row in table(execute(gold))]
    return matches(rows, groups)


def _first_rows(cursor: sqlite3.Cursor, count: int) -> list[list[str]]:
    rows = [[column[0] for column in cursor.description], *cursor.fetchmany(count)]
    return [[_cell(value) for value in row] for row in rows]


def _rows(cursor: sqlite3.Cursor) -> Iterator[tuple[Any, ...]]:
    return (tuple(map(_canonical, row)) for row in cursor)


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=16).digest())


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
