"""Words for what is wrong with a user's function, or with a value that it returned."""

import inspect
from typing import Any

import jax
import numpy as np

from gfcr_jax.errors import UserError, require


def describe(value: Any) -> str:
    """An array's dtype and shape, a tuple's parts, or the type of anything else.

    >>> describe((np.zeros((2, 3), np.int32), {}, None))
    '(int32[2,3], a dict, None)'
    """
    if isinstance(value, jax.Array | np.ndarray | np.generic):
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
