"""Runs a query on a read-only SQLite database. Called in a worker, which bounds time and memory."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gfcr_jax.rewards._sql_rows import Table, matches, tie_groups

_MAX_CELL_CHARACTERS = 2000  # Room for a CREATE TABLE statement.


@contextlib.contextmanager
def read_only(
    database: str, on_read: Callable[[str, str], object] = lambda *_: None
) -> Iterator[sqlite3.Connection]:
    """Opens a database so that no statement can write to it, or to any other file.

    `on_read` gets each table and column that a statement reads. The column of `count(*)` is "".
    """

    def authorize(action: int, table: Any, column: Any, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            on_read(table.lower(), column)
        # mode=ro still allows ATTACH and VACUUM INTO to create files.
        refused = action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK

    with contextlib.closing(
        sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro", uri=True)
    ) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")  # Spider has invalid UTF-8.
        connection.execute("PRAGMA query_only = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # So that the memory limit covers big sorts.
        connection.set_authorizer(authorize)
        yield connection


def fingerprint(database: str, query: str, comparison: str, timeout: float) -> dict[str, Any]:
    """Returns `{"rows": summary}`, `{"error": message}` or `{"timeout": True}`.

    The summary has the fields of `_sql.Result`. Hashing as rows arrive means that a result of any size can
    be compared as a "list", "bag" or "set" of rows.
    """
    reads: set[tuple[str, str]] = set()

    def summarize(cursor: sqlite3.Cursor) -> dict[str, Any]:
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
        return {
            "width": len(cursor.description),
            "height": count,
            "digest": digest,
            "digest_in_any_order": any_order,
            "is_empty": count <= 1 and not has_value,
            "zeros_from": sorted(reads) if count == 1 and not has_nonzero else None,
        }

    return _run(database, query, timeout, summarize, lambda table, column: reads.add((table, column)))


def same_rearranged(
    database: str,
    query: str,
    gold: str,
    comparison: str,
    ties: tuple[str, str, int] | None,
    timeout: float,
) -> dict[str, Any]:
    """Like `fingerprint`, but "rows" says whether some order of the query's columns gives the gold's rows.

    Args:
        database: The file's path.
        query: The completion's query. It returns as many rows and columns as the gold.
        gold: The gold query.
        comparison: "list", "bag" or "set".
        ties: From `_sql_text.tie_breaks`, to let rows that the gold's ORDER BY ties fall either way.
        timeout: Seconds for all of it.
    """

    def compare(cursor: sqlite3.Cursor) -> bool:
        def table(rows: sqlite3.Cursor) -> Table:
            return list(set(_rows(rows)) if comparison == "set" else _rows(rows))

        execute, rows = cursor.connection.execute, table(cursor)
        if ties:
            rising, falling, offset = ties
            groups = tie_groups(_rows(execute(rising)), _rows(execute(falling)), offset, len(rows))
        elif comparison == "list":
            groups = [(1, [row]) for row in table(execute(gold))]
        else:
            groups = [(len(rows), table(execute(gold)))]
        return matches(rows, groups)

    return _run(database, query, timeout, compare)


def first_rows(database: str, query: str, count: int, timeout: float) -> dict[str, Any]:
    """Like `fingerprint`, but "rows" holds the column names and then up to `count` rows, as short texts."""

    def as_text(cursor: sqlite3.Cursor) -> list[list[str]]:
        rows = [[column[0] for column in cursor.description], *cursor.fetchmany(count)]
        return [[_cell(value) for value in row] for row in rows]

    return _run(database, query, timeout, as_text)


def _run(
    database: str,
    query: str,
    timeout: float,
    read: Callable[[sqlite3.Cursor], Any],
    on_read: Callable[[str, str], object] = lambda *_: None,
) -> dict[str, Any]:
    deadline = time.monotonic() + timeout
    try:
        with read_only(database, on_read) as connection:
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            cursor = connection.execute(query)
            if cursor.description is None:
                return {"error": "the statement is not a query"}
            return {"rows": read(cursor)}
    except (sqlite3.Error, ValueError) as error:
        return {"timeout": True} if time.monotonic() > deadline else {"error": str(error)}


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
