"""The operators of a stand-in. It runs in the sandbox.

In the tests' process they never forward a comparison with the tests' own data, which would show the program
the expected value and let it give the verdict.
"""

from __future__ import annotations

import operator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gfcr_jax.rewards._code.link import Link

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
# Each special method with two operands: its function, and whether the operands are swapped.
_BINARY = {
    f"__{prefix}{name}__": (getattr(operator, f"__{name}__"), prefix == "r")
    for name in (*_COMPARISONS, *_ARITHMETIC.split())
    for prefix in (("",) if name in _COMPARISONS else ("", "r", "i"))
}
_OTHERS = """call len iter next reversed contains getitem setitem delitem bool hash str repr format int float
    complex index bytes abs neg pos invert round floor ceil trunc enter exit aiter anext aenter aexit fspath
    get set set_name"""
SPECIAL_METHODS = frozenset({*_BINARY, *(f"__{name}__" for name in _OTHERS.split())})
_CONVERSIONS = ("__int__", "__float__", "__complex__", "__index__")
_SINGLE_STEPS = 1000  # An iterator that has given this many items is read ahead, in batches.


def special_method(link: Link, name: str, is_collection: bool) -> Callable[..., Any]:
    """Returns a stand-in's method of this name. `is_collection` says that its contents can be fetched."""

    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return link.request(name, self, arguments, tuple(keywords.items()))

    def forward(self: Any, *arguments: Any) -> Any:
        return link.request(name, self, *arguments)

    def binary(self: Any, other: Any) -> Any:
        if link.is_stand_in(other):
            if name == "__eq__" and link.request("equals_anything", self):
                raise AssertionError("the result claims to equal anything")
            return forward(self, other)
        function, swapped = _BINARY[name]
        if is_collection and not name.startswith("__i"):
            data = link.request("as_data", self)
            if not link.is_stand_in(data):
                return function(other, data) if swapped else function(data, other)
        # Subtraction is how floats are compared: `abs(result - expected) < 1e-6`.
        if name.strip("_") in _COMPARISONS or function is operator.sub:
            return NotImplemented
        # So is division, `abs(result / expected - 1) < 1e-6`, unless the tests are about this class.
        if function is operator.truediv and type(other) is not str and id(type(self)) not in link.subjects:
            return NotImplemented
        result = forward(self, other)
        is_trusted = id(self) in link.subjects or link.is_stand_in(result)
        return result if is_trusted else NotImplemented

    def contains(self: Any, item: Any) -> bool:
        if id(self) in link.subjects:
            return forward(self, item)
        return any(member is item or member == item for member in self)

    def leave(self: Any, kind: Any, error: Any, traceback: Any) -> Any:
        # The program must not read a failure's message, or swallow it and so skip the asserts.
        is_failure = isinstance(error, AssertionError)
        swallowed = forward(self, kind, AssertionError() if is_failure else error, None)
        if name == "__aexit__":
            return _awaited_and(swallowed, not is_failure and error is not link.last_raised)
        return swallowed and not is_failure and error is not link.last_raised

    numbers: dict[int, Any] = {}

    def convert(self: Any) -> Any:
        # Cached, so that the program cannot give a different number each time that a test reads it.
        if id(self) in link.subjects or id(self) not in numbers:
            numbers[id(self)] = forward(self)
        return numbers[id(self)]

    def step(self: Any) -> Any:
        taken, ahead = link.read_ahead.get(id(self), (0, []))
        if taken >= _SINGLE_STEPS and not ahead:
            ahead = list(link.request("take", self, taken // 8))[::-1]
        link.read_ahead[id(self)] = (taken + 1, ahead)
        return ahead.pop() if ahead else forward(self)

    if name == "__call__":
        return call
    if not link.holds_tests:
        return forward
    guarded: dict[str, Callable[..., Any]] = {"__contains__": contains, "__next__": step}
    guarded |= {"__exit__": leave, "__aexit__": leave}
    guarded |= dict.fromkeys(_CONVERSIONS, convert)
    return binary if name in _BINARY else guarded.get(name, forward)


async def _awaited_and(awaitable: Any, condition: bool) -> bool:
    return await awaitable and condition
