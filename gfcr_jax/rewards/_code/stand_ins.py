"""Stand-ins for the objects that are not plain data, and so stay in the process that made them.

It runs in the sandbox. A stand-in forwards calls and attributes to its original.
"""

from __future__ import annotations

import collections
import collections.abc
import io
import operator
import re
import types

from gfcr_jax.rewards._code.operators import SPECIAL_METHODS, special_method
from gfcr_jax.rewards._code.values import IMMUTABLE_BASES, QUESTIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gfcr_jax.rewards._code.link import Link

# Libraries probe for other such names, and `__array_interface__` for one would hand NumPy a pointer.
_DESCRIPTIONS = "name qualname doc dict code defaults kwdefaults annotations wrapped members slots"
_FORWARDED_DUNDERS = frozenset(f"__{name}__" for name in _DESCRIPTIONS.split())
_COLLECTIONS: dict[type, Callable[[Any], Any]] = {
    list: list,
    collections.UserList: list,
    collections.deque: collections.deque,
    collections.UserString: str,
    collections.abc.Mapping: dict,
    collections.abc.Set: set,
    collections.abc.Sequence: list,
}
# A stand-in for one of these passes for it under `isinstance`.
LIBRARY_TYPES = (
    *(types.GeneratorType, types.FunctionType, map, filter, zip, enumerate, re.Match),
    *(io.StringIO, io.BytesIO, io.TextIOWrapper, collections.UserList, collections.UserDict),
)


def as_data(value: Any) -> Any:
    """Returns the plain contents of a collection, such as a subclass of `dict`."""
    return next(plain(value) for base, plain in _COLLECTIONS.items() if isinstance(value, base))


def describe(kind: type) -> tuple[str, list[str], bool, list[str] | None]:
    """Returns the last four arguments of `new_class`."""
    written_here = [ancestor for ancestor in kind.__mro__ if ancestor.__module__ in ("solution", "tests")]
    compares_itself = any("__eq__" in vars(ancestor) for ancestor in written_here)
    bases = [] if compares_itself else [base for base in IMMUTABLE_BASES.values() if issubclass(kind, base)]
    is_collection = not (compares_itself or bases) and issubclass(kind, tuple(_COLLECTIONS))
    inherited = (object, *bases)
    names = {
        name
        for ancestor in kind.__mro__
        if ancestor not in inherited
        for name, method in vars(ancestor).items()
        if method is not None and (name in SPECIAL_METHODS or (bases and name in ("count", "index")))
    }
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    fields = [field.name for field in __import__("dataclasses").fields(kind)] if is_dataclass else None
    return bases[0].__name__ if bases else "", sorted(names), is_collection, fields


class _DataclassFields:
    """What `dataclasses.asdict` looks for. It is made on demand, since that module is slow to import."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __get__(self, instance: Any, owner: type) -> Any:
        make_dataclass = __import__("dataclasses").make_dataclass
        return make_dataclass("Fields", self._names, init=False, repr=False, eq=False).__dataclass_fields__


class StandInClass(type):
    """The type of a class of the other process."""

    __link__: Link
    __ancestors__: list[type]

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        if "__link__" in namespace or any(issubclass(base, BaseException) for base in bases):
            return super().__new__(cls, name, bases, namespace)
        return _extend(name, bases, namespace)

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        if "__link__" not in vars(cls):  # An exception of this side, with a base from the other.
            return super().__call__(*arguments, **keywords)
        link = cls.__link__
        made = link.request("__call__", cls, arguments, tuple(keywords.items()))
        if id(cls) in link.subjects and link.is_stand_in(made):
            link.subjects.add(id(made))
        return made

    def __getattr__(cls, name: str) -> Any:
        return _get_attribute(cls.__link__, cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls.__link__.request("setattr", cls, name, value)

    def __iter__(cls) -> Any:
        return cls.__link__.request("__iter__", cls)

    def __len__(cls) -> int:
        return cls.__link__.request("__len__", cls)

    def __getitem__(cls, key: Any) -> Any:
        return cls.__link__.request("__getitem__", cls, key)

    def __bool__(cls) -> bool:
        return True

    def __instancecheck__(cls, value: Any) -> bool:
        return cls.__subclasscheck__(type(value))

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or (isinstance(kind, StandInClass) and cls in kind.__ancestors__)


def new_class(
    link: Link,
    name: str,
    ancestors: list[type],
    base_name: str,
    methods: list[str],
    is_collection: bool,
    fields: list[str] | None,
) -> type:
    """Returns the stand-in for a class. All but `link` may come from the program.

    Args:
        base_name: The immutable type that it extends, or "".
        methods: Its special methods.
        is_collection: Whether `as_data` works on an instance.
        fields: Those of a dataclass.
    """
    namespace: dict[str, Any] = {
        "__link__": link,
        "__ancestors__": ancestors,
        "__getattr__": lambda self, name: _get_attribute(link, self, name, is_collection),
        "__doc__": property(lambda self: link.request("getattr", self, "__doc__")),
        "__copy__": lambda self: link.request("copy", self),
        "__deepcopy__": lambda self, memo: link.request("deepcopy", self),
    }
    if fields is not None:
        namespace["__dataclass_fields__"] = _DataclassFields(fields)
    # An `except` clause looks at real bases only.
    errors = [kind for kind in ancestors if issubclass(kind, BaseException)]
    inherited = {ancestor for kind in errors for ancestor in kind.__mro__[1:]}
    bases = [kind for kind in errors if kind not in inherited]
    if not errors:
        namespace["__setattr__"] = lambda self, name, value: link.request("setattr", self, name, value)
        namespace["__delattr__"] = lambda self, name: link.request("delattr", self, name)
        namespace["__dict__"] = property(lambda self: link.request("getattr", self, "__dict__"))
        bases = [IMMUTABLE_BASES[base_name]] if base_name else []
    # `isinstance` also asks `__class__`, so a subclass of `list` or a generator still passes for one.
    if not bases and (known := [kind for kind in ancestors if not isinstance(kind, StandInClass)]):
        namespace["__class__"] = property(lambda self: known[0])
    for method in methods:
        if method in ("count", "index"):  # Usual names for a named tuple's fields.
            namespace[method] = property(operator.methodcaller("__getattr__", method))
        elif method in SPECIAL_METHODS:
            namespace[method] = special_method(link, method, is_collection)
    return StandInClass(name, tuple(bases), namespace)


def _extend(name: str, bases: tuple[Any, ...], namespace: dict[str, Any]) -> type:
    """Carries out a `class` statement whose bases are stand-ins: the real subclass is made beside them."""
    if not all(isinstance(base, StandInClass) for base in bases):
        raise TypeError("a class cannot have bases from both the program and the tests")
    link = bases[0].__link__
    members = tuple((key, value) for key, value in namespace.items() if key[:2] != "__" or callable(value))
    remote, inherited = link.request("extend", bases[0], name, bases, members)

    def inherit(method: str) -> Callable[..., Any]:
        def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return link.request("super", remote, self, method)(*arguments, **keywords)

        return call

    # `super()` looks only in real bases, so the inherited methods need one.
    own = {"__link__": link, "__ancestors__": [remote, *remote.__ancestors__], "__doc__": None}
    wanted = [method for method in inherited if method in namespace or method[:1] != "_"]
    extended_here = [base for base in bases if isinstance(base.__base__, StandInClass)]
    methods = {method: inherit(method) for method in wanted}
    parent = StandInClass(name, (*extended_here, remote), own | methods)
    local = StandInClass(name, (parent,), own | namespace)
    link.messages.replace_stand_in(remote, local)
    return local


def subclass(first: type, name: str, bases: tuple[type, ...], members: Any) -> tuple[type, tuple[str, ...]]:
    """The other half of `_extend`. Returns the class, and the names of the methods that it inherits."""
    made = type(first)(name, bases, dict(members))
    kinds = (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
    attributes = (pair for base in made.__mro__[1:] for pair in vars(base).items())
    return made, tuple(sorted({key for key, value in attributes if type(value) in kinds}))


def _get_attribute(link: Link, stand_in: Any, name: str, is_collection: bool = False) -> Any:
    if (name.startswith("__") and name not in _FORWARDED_DUNDERS) or not link.is_stand_in(stand_in):
        raise AttributeError(name)
    if link.holds_tests and name in QUESTIONS and id(stand_in) not in link.subjects:
        return getattr(link.request("as_data", stand_in) if is_collection else None, name)
    return link.request("getattr", stand_in, name)
