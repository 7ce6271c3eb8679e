"""The types that count as plain data between a program and its tests, and how each is taken apart.

It runs in the sandbox. What is put together here may come from the program, so only the constructors named
in these tables are ever called. Types go by name, so that no module is imported until a value needs it.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SCALARS = frozenset({int, float, str, bool, type(None)})
# A subclass of these, such as a named tuple, crosses as a copy that can also reach the original.
IMMUTABLE_BASES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, bytes, tuple, frozenset)}
# Tests check a result with these methods. Forwarding them would let the program give its own verdict.
_QUESTIONS = "startswith endswith equals issubset issuperset isdisjoint difference symmetric_difference"
QUESTIONS = frozenset(_QUESTIONS.split())
_CONSTANTS = (Ellipsis, NotImplemented, type(None))


def _clock(value: Any) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo


# Each gives the arguments from which its type makes an equal value.
_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "datetime.date": lambda value: (value.year, value.month, value.day),
    "datetime.datetime": lambda value: (value.year, value.month, value.day, *_clock(value)),
    "datetime.time": _clock,
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
    "pathlib.PosixPath": lambda value: (str(value),),
    "pathlib.PurePosixPath": lambda value: (str(value),),
    "uuid.UUID": lambda value: (value.hex,),
    "zoneinfo.ZoneInfo": lambda value: (value.key,),
}
LIST = "builtins.list"
_SEQUENCES = (LIST, "builtins.set", "collections.deque")
_MAPPINGS = ("builtins.dict", "collections.Counter", "collections.OrderedDict", "collections.defaultdict")
_BUFFERS = ("builtins.bytearray", "array.array")
_NAMESPACE, _ARRAY = "types.SimpleNamespace", "numpy.ndarray"
_MUTABLE = frozenset({*_SEQUENCES, *_MAPPINGS, *_BUFFERS, _NAMESPACE})
# The classes that may themselves be passed, as in `isinstance(x, kind)` or `defaultdict(list)`.
CLASS_NAMES = frozenset(
    {*_ARGUMENTS, *_MUTABLE, *(f"builtins.{name}" for name in (*IMMUTABLE_BASES, "bool", "object"))}
)


def type_name(kind: type) -> str:
    """Returns a name such as `pathlib.PosixPath`, without the private module that defines it."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"


def named_type(name: str) -> Any:
    """The inverse of `type_name`. The caller has checked the name against a table."""
    module, _, attribute = name.partition(".")
    return getattr(__import__(module), attribute)


def take_apart(value: Any) -> tuple[str, Any] | None:
    """Returns the name and parts of a value that is simply copied, or None for any other."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return kind.__name__, value
    if kind is bytes:
        return "bytes", (value.hex(),)
    for index, constant in enumerate(_CONSTANTS):
        if value is constant:
            return "constant", (index,)
    name = type_name(kind)
    if name in _ARGUMENTS:
        return name, _ARGUMENTS[name](value)
    if name.startswith("numpy.") and isinstance(value, sys.modules["numpy"].generic):
        return "numpy scalar", (value.dtype.str, value.tobytes().hex())
    if name == "re.Pattern":
        return name, (value.pattern, value.flags)
    if name.startswith("sympy.") and getattr(value, "is_Rational", None) is True:
        return "sympy.Rational", (int(value.p), int(value.q))
    if name in ("sympy.Float", "mpmath.mpf"):
        return "float", (float(value),)
    if name.startswith("pandas."):
        return _take_table_apart(name, value)
    return None


def put_together(name: str, parts: list[Any]) -> Any:
    """The inverse of `take_apart`."""
    if name in ("tuple", "frozenset"):
        return IMMUTABLE_BASES[name](parts)
    if name == "float":
        return float(*parts)
    if name == "sympy.Rational":
        return named_type(name)(*map(int, parts))  # SymPy would evaluate a string.
    if name == "bytes":
        return bytes.fromhex(*parts)
    if name == "constant":
        return _CONSTANTS[parts[0]]
    if name == "numpy scalar":
        return _from_hex(parts[1], parts[0])[0] if parts[1] else ""
    if name == "re.Pattern":
        return __import__("re").compile(*parts)
    if name.startswith("pandas."):
        return _put_table_together(name, parts)
    if name not in _ARGUMENTS:
        raise ValueError(f"{name!r} is not plain data")
    return named_type(name)(*parts)


def _from_hex(text: str, dtype: Any) -> Any:
    # NumPy refuses to read pointers, that is objects, from a buffer.
    return __import__("numpy").frombuffer(bytes.fromhex(text), dtype)


def _take_table_apart(name: str, value: Any) -> tuple[str, Any] | None:
    if name == "pandas.DataFrame":
        return name, (value.index, value.columns, *(column for _, column in value.items()))
    if name == "pandas.Series":
        return name, (tuple(value.tolist()), str(value.dtype), value.name, value.index)
    if name == "pandas.MultiIndex":
        return name, (tuple(value.tolist()), tuple(value.names))
    if isinstance(value, sys.modules["pandas"].Index):
        return "pandas.Index", (tuple(value.tolist()), str(value.dtype), value.name)
    return (name, (value.isoformat(),)) if name == "pandas.Timestamp" else None


def _put_table_together(name: str, parts: list[Any]) -> Any:
    pandas = __import__("pandas")
    if name == "pandas.DataFrame":
        columns = {number: column.array for number, column in enumerate(parts[2:])}
        return pandas.DataFrame(columns, index=parts[0]).set_axis(parts[1], axis=1)
    if name == "pandas.Series":
        return pandas.Series(list(parts[0]), dtype=parts[1], name=parts[2], index=parts[3])
    if name == "pandas.MultiIndex":
        return pandas.MultiIndex.from_tuples(parts[0], names=parts[1])
    if name == "pandas.Index":
        return pandas.Index(list(parts[0]), dtype=parts[1], name=parts[2], tupleize_cols=False)
    return pandas.Timestamp(*parts)


def mutable_name(value: Any) -> str | None:
    """Returns the type's name if the value is data that either side may change in place."""
    name = type_name(type(value))
    return name if name in _MUTABLE or (name == _ARRAY and value.dtype.names is None) else None


def shell_arguments(name: str, value: Any) -> tuple[Any, ...]:
    """Returns what `new_shell` needs to make an empty value like this one."""
    if name == "collections.deque":
        return (), value.maxlen
    if name == "collections.defaultdict":
        return (value.default_factory,)
    if name == "array.array":
        return (value.typecode,)
    return (value.shape, value.dtype.str) if name == _ARRAY else ()


def new_shell(name: str, arguments: list[Any]) -> Any:
    """Returns an empty value. Values are filled later, since they may hold each other."""
    if name == LIST:
        return []
    if name == _ARRAY:
        return __import__("numpy").zeros(*arguments)
    if name not in _MUTABLE:
        raise ValueError(f"{name!r} is not plain data")
    return named_type(name)(*arguments)


def members(name: str, value: Any) -> list[Any] | str:
    """Returns what a mutable value holds: a flat list, or bytes as hex. Any other name means a record."""
    if name in _SEQUENCES:
        return list(value)
    if name in _BUFFERS:
        return bytes(value).hex()
    if name == _ARRAY:
        return list(value.flat) if value.dtype.hasobject else value.tobytes().hex()
    if name not in _MAPPINGS:
        state: Any = object.__getstate__(value)
        attributes, slots = state if type(state) is tuple else (state, None)
        value = {**(attributes or {}), **(slots or {})}
    return [*value.keys(), *value.values()]


def fill(name: str, value: Any, held: Any) -> None:
    """Makes a mutable value hold what `members` gave for its twin."""
    if name in _SEQUENCES:
        value.clear()
        (value.update if name == "builtins.set" else value.extend)(held)
    elif name in _BUFFERS:
        data = bytes.fromhex(held)
        value[:] = type(value)(value.typecode, data) if name == "array.array" else data
    elif name == _ARRAY and value.dtype.hasobject:
        for index, member in zip(__import__("numpy").ndindex(value.shape), held, strict=True):
            value[index] = member
    elif name == _ARRAY:
        value[...] = _from_hex(held, value.dtype).reshape(value.shape)
    else:
        half = len(held) // 2
        pairs = dict(zip(held[:half], held[half:], strict=True))
        if name in _MAPPINGS:
            value.clear()
            value.update(pairs)
        else:
            _set_attributes(value, pairs)


def _set_attributes(record: Any, attributes: dict[str, Any]) -> None:
    getattr(record, "__dict__", {}).clear()
    for name, member in attributes.items():
        # Data only: the tests must go on calling their own methods.
        is_method = callable(getattr(type(record), name, None)) or (name in QUESTIONS and callable(member))
        if not name.startswith("__") and not is_method:
            object.__setattr__(record, name, member)
