"""The library's exceptions, and the checks that raise them."""

import inspect
import math
from collections.abc import Sequence
from typing import Any


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the fix.

    The command line prints the message alone and exits with status 2.
    """


class StepFailed(UserError):
    """Host code, such as a reward function, raised during `Algorithm.step`.

    Attributes:
        cause: What it raised.
        state: The state to continue from, since the step used up the one it was given. No weight has changed,
            unless it was `on_rollouts` that raised, after a whole step.
    """

    def __init__(self, cause: Exception, state: Any):
        super().__init__(str(cause) if isinstance(cause, UserError) else f"Host code raised {cause!r}.")
        self.cause, self.state = cause, state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.state)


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


def describe(value: Any) -> str:
    """An array's dtype and shape, a tuple's parts, or the type of anything else.

    >>> import numpy as np
    >>> describe((np.zeros((2, 3), np.int32), {}, None))
    '(int32[2,3], a dict, None)'
    """
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if value is None or isinstance(value, int | float | str):
        return f"{value!r:.40}"
    return f"a {type(value).__name__}"


def require_function(function: Any, name: str, arguments: tuple[str, ...]) -> None:
    """Checks that `function` can be called with so many positional arguments."""
    wanted = f"{name} must be a function of ({', '.join(arguments)})"
    require(callable(function), f"{wanted}, not {describe(function)}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{wanted}, but the call would fail: {error}.") from None
    except ValueError:  # a compiled function need not have a signature
        return
