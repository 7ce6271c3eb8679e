"""The SQL reward: does the completion's query return the same rows as the gold query?"""

import functools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from gfcr_jax.errors import UserError
from gfcr_jax.reasoning import after_thinking
from gfcr_jax.rewards._fences import answer_text
from gfcr_jax.rewards._reward import (
    CORRECT,
    NO_ANSWER,
    WRONG,
    Grade,
    Reward,
    Row,
    RuleReward,
    UnusableRowError,
    Verdict,
    require_positive,
)
from gfcr_jax.rewards._sql_text import find_query, limits_rows, orders_rows, tie_breaks, tokens
from gfcr_jax.rewards._workers import WorkerCrashError, WorkerPool, WorkerTimeoutError

_POOL = WorkerPool("gfcr_jax.rewards._sqlite", memory_mb=1024)
_DATABASE_COLUMNS = ("db_path", "database_path", "database", "db", "db_file", "db_id")
_CANNOT_TELL = Verdict(
    None, Grade.UNSCORABLE, "the gold query finds nothing, so finding nothing does not show a query is right"
)


def sql(
    *, databases: str | os.PathLike[str] | None = None, timeout: float = 10.0, as_sets: bool = False
) -> Reward:
    """Returns a reward that is 1 if the completion's query gives the rows that the query in `answer` gives.

    Args:
        databases: One SQLite file for all rows, or the folder in which to look up each row's `db_id`.
            Not needed if rows have a `db_path`.
        timeout: Seconds that one query may take.
        as_sets: Ignore the order of rows and repeats among them, as BIRD does. By default repeats count,
            and order counts as far as the gold query's ORDER BY settles it.
    """
    require_positive("sql", timeout=timeout)
    return _Sql(Databases(databases), timeout, as_sets)


class Databases:
    """Finds each row's SQLite file."""

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self._location = Path(location or ".").expanduser().resolve()
        if not self._location.exists():
            raise UserError(f"There are no databases at {location}. Give a SQLite file, or a folder of them.")
        self._is_file = self._location.is_file()
        self._find = functools.cache(self._search)

    def check_columns(self, column_names: Collection[str]) -> None:
        """Raises UserError if rows with these columns cannot name a database."""
        if not self._is_file and not any(column in column_names for column in _DATABASE_COLUMNS):
            raise UserError(
                f"Running SQL needs a database, but the columns are: {', '.join(column_names)}. Add a "
                "`db_id` or `db_path` column, or give one file for all rows as `databases`."
            )

    def of(self, row: Row) -> str:
        """Returns the path of the row's database, or raises UnusableRowError."""
        name = next(
            (str(row[column]) for column in _DATABASE_COLUMNS if row.get(column) not in (None, "")), ""
        )
        if path := self._find(name):
            return path
        raise UnusableRowError(
            f"there is no SQLite database {name!r:.80} at {self._location}; set `databases` to where it is"
        )

    def _search(self, name: str) -> str | None:
        stems = (self._location / name / name, self._location / name)
        paths = [Path(f"{stem}{suffix}") for stem in stems for suffix in (".sqlite", ".db", ".sqlite3", "")]
        return next(
            (str(path) for path in ([self._location] if self._is_file else paths) if _is_sqlite(path)), None
        )


def _is_sqlite(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) in (b"SQLite format 3\0", b"")
    except (OSError, ValueError):
        return False


class Result(NamedTuple):
    """What is kept of the rows that a query returns."""

    width: int
    height: int
    digest: int
    digest_in_any_order: int  # The same however the rows, and the cells within each, are ordered.
    is_empty: bool  # No rows, or the one row of NULLs that an aggregate of no rows gives.
    zeros_from: list[tuple[str, str]] | None  # If it is one row of zeros, the tables and columns read.


class _Sql(RuleReward):
    can_vote = False

    def __init__(self, databases: Databases, timeout: float, as_sets: bool) -> None:
        self.__name__ = "sql"
        self._databases = databases
        self._timeout = timeout
        self._as_sets = as_sets
        # Every member of a group shares one gold result.
        self._run_gold = functools.lru_cache(maxsize=1 << 16)(self._run)

    def check_setup(self, column_names: Collection[str]) -> None:
        if "answer" not in column_names:
            raise UserError(
                f"The sql reward needs gold queries, but the columns are: {', '.join(column_names)}. "
                "Add an `answer` column, or name the column that holds them."
            )
        self._databases.check_columns(column_names)

    def row_check(self) -> Callable[[Row], object]:
        return self._database_and_gold

    def verify(self, row: Row, completion: str) -> Verdict:
        database, gold = self._database_and_gold(row)
        comparison = "set" if self._as_sets else "list" if orders_rows(gold) else "bag"
        try:
            expected = self._run_gold(database, gold, comparison)
        except (WorkerTimeoutError, WorkerCrashError) as error:
            raise UnusableRowError(f"the gold query failed: {error}") from None
        query = find_query(answer_text(after_thinking(completion)))
        if not query:
            return NO_ANSWER
        try:
            return self._compare(database, query, gold, comparison, expected)
        except WorkerTimeoutError as error:
            return Verdict(0.0, Grade.TIMEOUT, str(error))
        except WorkerCrashError as error:
            return Verdict(0.0, Grade.CRASH, str(error))

    def _compare(self, database: str, query: str, gold: str, comparison: str, expected: Result) -> Verdict:
        result = self._run(database, query, comparison)
        if (result.width, result.height) != (expected.width, expected.height):
            return WRONG
        if expected.is_empty and result.is_empty:
            # `SELECT 1 WHERE 0` finds nothing too, and so do most wrong queries.
            return CORRECT if tokens(query) == tokens(gold) else _CANNOT_TELL
        reads, gold_reads = result.zeros_from, expected.zeros_from
        if gold_reads and reads is not None and not _reads_some(reads, gold_reads):
            return WRONG
        if result.digest == expected.digest:
            return CORRECT
        is_ordered = comparison == "list"
        # A LIMIT that cuts through a tie may keep other rows than the gold's.
        may_differ = is_ordered and limits_rows(gold)
        if result.digest_in_any_order != expected.digest_in_any_order and not may_differ:
            return WRONG
        ties = tie_breaks(gold, expected.width) if is_ordered else None
        # It runs the query once and the gold twice.
        same = run_in_worker(
            "same_rearranged", database, query, gold, comparison, ties, timeout=3 * self._timeout
        )
        return CORRECT if same else WRONG

    def _database_and_gold(self, row: Row) -> tuple[str, str]:
        gold = str(row.get("answer") or "").strip()
        if not re.search(r"\b(?:select|values)\b", gold, re.IGNORECASE):
            raise UnusableRowError(f"the gold {gold!r:.60} is not a query")
        return self._databases.of(row), find_query(gold) if "```" in gold else gold

    def _run(self, database: str, query: str, comparison: str) -> Result:
        return Result(**run_in_worker("fingerprint", database, query, comparison, timeout=self._timeout))


def _reads_some(reads: list[tuple[str, str]], gold_reads: list[tuple[str, str]]) -> bool:
    """Whether a query reads one of the gold's columns, or one of its tables if the gold names no column."""
    columns = {(table, column) for table, column in gold_reads if column}
    if columns:
        return any((table, column) in columns for table, column in reads)
    return bool({table for table, _ in reads} & {table for table, _ in gold_reads})


def run_in_worker(function: str, *arguments: Any, timeout: float) -> Any:
    """Returns the rows from a function of `_sqlite`, or raises WorkerTimeoutError or WorkerCrashError."""
    # SQLite stops itself between steps. Killing the worker is for a single step that never ends.
    result = _POOL.call(function, *arguments, timeout, timeout=timeout + 0.5)
    if "timeout" in result:
        raise WorkerTimeoutError(f"no result within {timeout:g} s")
    if "error" in result:
        raise WorkerCrashError(result["error"])
    return result["rows"]
