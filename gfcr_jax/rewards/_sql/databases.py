"""Finds each row's SQLite file."""

import functools
import os
from collections.abc import Collection
from pathlib import Path

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._reward import Row, UnusableRowError

_DATABASE_COLUMNS = ("db_path", "database_path", "database", "db", "db_file", "db_id")


class Databases:
    """One SQLite file for all rows, or a folder in which each row names its own."""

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
        names = (str(row[column]) for column in _DATABASE_COLUMNS if row.get(column) not in (None, ""))
        name = next(names, "")
        if path := self._find(name):
            return path
        raise UnusableRowError(
            f"there is no SQLite database {name!r:.80} at {self._location}; set `databases` to where it is"
        )

    def require(self, row: Row, needed_by: str) -> str:
        """Like `of`, but raises UserError."""
        try:
            return self.of(row)
        except UnusableRowError as error:
            self.check_columns(row)
            raise UserError(f"{needed_by} cannot open a row's database: {error}.") from None

    def _search(self, name: str) -> str | None:
        stems = (self._location / name / name, self._location / name)
        paths = [Path(f"{stem}{suffix}") for stem in stems for suffix in (".sqlite", ".db", ".sqlite3", "")]
        candidates = [self._location] if self._is_file else paths
        return next((str(path) for path in candidates if _is_sqlite(path)), None)


def _is_sqlite(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) in (b"SQLite format 3\0", b"")
    except (OSError, ValueError):
        return False
