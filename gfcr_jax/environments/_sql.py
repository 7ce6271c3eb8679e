"""A tool that queries the row's SQLite database, read-only, in the SQL reward's workers."""

import os
from collections.abc import Callable
from typing import Any

from gfcr_jax.environments._protocol import ToolError
from gfcr_jax.rewards import Databases, preview_query
from gfcr_jax.sandbox import TimeLimitError, WorkerCrashError, one_core, require_limits


def sql_tool(
    databases: str | os.PathLike[str] | None = None, *, timeout: float = 10.0, max_rows: int = 20
) -> Callable[..., str]:
    """Returns a tool, `sql(query)`, that shows a query's first rows. It cannot write.

    Args:
        databases: As for `rewards.sql`: one SQLite file, or the folder in which to find each row's `db_id`.
        timeout: Seconds for one query.
        max_rows: The most rows to show.
    """
    require_limits("sql_tool", timeout=timeout, max_rows=max_rows)
    finder, shown = Databases(databases), int(max_rows)

    def database(row: dict[str, Any]) -> str:
        return finder.require(row, "The SQL tool")

    def sql(query: str, row: dict[str, Any]) -> str:
        """Runs one read-only SQLite query and returns its first rows. sqlite_master holds the schema.

        Args:
            query: A SELECT statement.
        """
        try:
            with one_core():
                names, *rows = preview_query(database(row), query, shown + 1, timeout)
        except TimeLimitError:
            raise TimeLimitError(timeout) from None  # The worker's own limit is a little longer.
        except WorkerCrashError as error:
            raise ToolError(f"Error: {error}") from None
        note = ["(more rows follow)"] if len(rows) > shown else [] if rows else ["(no rows)"]
        return "\n".join([*map(" | ".join, [names, *rows[:shown]]), *note])

    vars(sql)["check_setup"] = database
    return sql


vars(sql_tool)["builds_a_tool"] = True
