"""The exception that stands for a user's mistake, and the one for a step that was asked to stop."""

import math
from collections.abc import Sequence


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the fix.

    The command line prints the message alone and exits with status 2.
    """


class Interrupted(Exception):
    """Decoding stopped early, because the run was asked to stop."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless the condition holds."""
    if not condition:
        raise UserError(message)


def is_positive_number(value: object) -> bool:
    """Whether it is finite and above zero. True does not count as a number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def require_shares(owner: str, **shares: float) -> None:
    """Checks that each named argument of `owner` is between 0 and 1."""
    for name, share in shares.items():
        require(0 <= share <= 1, f"{owner}: {name} must be between 0 and 1, not {share}.")


def require_column(owner: str, column: str, columns: Sequence[str]) -> None:
    """Checks that the data has the column that `owner` reads."""
    require(
        column in columns,
        f"{owner} reads the column {column!r}, but the data has only {', '.join(columns)}. Name one.",
    )
