"""Remembers the call that made a transform or an objective, for a run's `config.json`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Call(NamedTuple):
    function: str
    arguments: dict[str, Any]
    result: Any
    """As the function returned it, so that later edits by `dataclasses.replace` can be told."""


def recorded(factory: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes a function that returns a `Transform` or an `Objective` note its arguments in the result.

    A run's `config.json` then shows them by name. Without it, a part is known by its code and its inputs.

    >>> from gfcr_jax.core import Transform
    >>> @recorded
    ... def bonus(size=0.1):
    ...     return Transform(name="bonus")
    >>> bonus().made_by.arguments
    {'size': 0.1}
    """
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: Any = factory(*args, **kwargs)
        if any(result is each for each in (*args, *kwargs.values())):  # it was passed through
            return result
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return dataclasses.replace(result, made_by=Call(factory.__name__, bound.arguments, result))

    return make
