"""Pickles SymPy expressions, to pass them between our own processes."""

import copyreg
import io
import pickle
import sys
from typing import Any


class _Pickler(pickle.Pickler):
    """Copies SymPy expressions as they stand. Their own pickles evaluate them again on loading."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, sys.modules["sympy"].Basic) and value.args):
            return NotImplemented
        names = [*copyreg._slotnames(type(value)), *getattr(value, "__dict__", ())]  # type: ignore[attr-defined]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return _rebuild, (type(value), fields | {"_mhash": None, "_assumptions": None})


def _rebuild(kind: Any, fields: dict[str, Any]) -> Any:
    value = object.__new__(kind)
    for name, field in (fields | {"_assumptions": kind.default_assumptions}).items():
        object.__setattr__(value, name, field)
    return value


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
