"""Writes values as JSON for the other process, and reads what it wrote. It runs in the sandbox.

Data is copied. A list, or other data that can change, has a twin on the other side under one key, and each
message brings the twins up to date: so identity, cycles and changes in place all survive. Any other object
is lent: only its key crosses. Nothing that is read is trusted, and nothing is unpickled or evaluated.
"""

from __future__ import annotations

import enum
import itertools
import json
import operator
import sys
import types

from gfcr_jax.rewards._code import values
from gfcr_jax.rewards._code.stand_ins import LIBRARY_TYPES, StandInClass, describe, new_class

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gfcr_jax.rewards._code.link import Link

_RECORD = "record "  # Before the name of a class of the prelude, such as ListNode, which both sides have.
# An object may keep a list that an earlier call gave it. This many recent small ones are checked each time.
_WATCHED, _WATCHED_PER_MESSAGE, _WATCHED_SIZE = 24, 6, 256
_MAX_TWIN_MEMBERS = 1 << 20
_NEVER_LENT = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
_AWAITABLES = ("coroutine", "async_generator_asend")


class _Twin:
    __slots__ = ("key", "name", "sent", "value")

    def __init__(self, key: int, name: str, value: Any) -> None:
        self.key, self.name, self.value = key, name, value
        self.sent: Any = None  # The members as the other side knows them.

    def holds(self, members: Any) -> bool:
        if self.sent is None or isinstance(members, str):
            return members == self.sent
        return len(members) == len(self.sent) and all(map(operator.is_, members, self.sent))


class Messages:
    """One side's record of what has crossed."""

    def __init__(self, link: Link) -> None:
        self.shared_classes: dict[str, type] = {}
        self.lent: dict[int, Any] = {}
        self._link = link
        self._parity = int(link.holds_tests)
        self._new_keys = itertools.count(self._parity, 2)
        self._own_keys: dict[int, tuple[int, Any]] = {}  # By id. The object is kept, so that its id is too.
        self._stand_ins: dict[int, Any] = {}
        self.stand_in_keys: dict[int, int] = {}
        self._twins: dict[int, _Twin] = {}
        self._twins_by_id: dict[int, _Twin] = {}
        self._watched: dict[int, _Twin] = {}
        self._twin_members = 0
        self._pending: list[_Twin] = []
        self._seen: set[int] = set()
        self._classes: list[Any] = []

    def write(self, value: Any, also_check: list[_Twin], may_forget: bool) -> bytes:
        """Returns one line. `also_check` is what came with the request that this message answers."""
        forget = may_forget and self._twin_members > _MAX_TWIN_MEMBERS
        if forget:
            self._forget_twins()
        self._pending, self._seen, self._classes = [], set(), []
        body = self._encode(value)
        for twin in (*also_check, *self._watched.values()):
            if not twin.holds(values.members(twin.name, twin.value)):
                self._visit(twin)
        updates = []
        for twin in self._pending:  # It grows meanwhile, so a long linked list needs no recursion.
            members = values.members(twin.name, twin.value)
            encoded = members if isinstance(members, str) else self._encode_all(members)
            is_new = twin.sent is None
            shell = self._encode_all(values.shell_arguments(twin.name, twin.value)) if is_new else None
            updates.append([twin.key, twin.name, shell, None if twin.holds(members) else encoded])
            self._twin_members += len(members) + 16 if is_new else 0
            twin.sent = members
        self._watch(self._pending)
        return json.dumps([forget, self._classes, updates, body], check_circular=False).encode() + b"\n"

    def read(self, line: bytes) -> tuple[Any, list[_Twin]]:
        """Returns the message's value, and the twins that came with it."""
        forget, classes, updates, body = json.loads(line)
        if forget:
            self._forget_twins()
        for key, name, ancestors, *traits in classes:
            known = [kind for kind in map(self._decode_ancestor, ancestors) if kind is not None]
            self._keep_stand_in(key, new_class(self._link, name, known, *traits))
        twins = [self._twins.get(key) or self._new_twin(key, name, shell) for key, name, shell, _ in updates]
        changed = [(twin, update[3]) for twin, update in zip(twins, updates, strict=True)]
        # Records first, since a set may hash them by their fields.
        for twin, members in sorted(changed, key=lambda pair: not pair[0].name.startswith(_RECORD)):
            if members is not None:
                held = members if isinstance(members, str) else self._decode_all(members)
                values.fill(twin.name, twin.value, held)
                twin.sent = values.members(twin.name, twin.value)
                self._twin_members += len(twin.sent) + 16
        self._watch(twins)
        return self._decode(body), twins

    def replace_stand_in(self, old: type, new: type) -> None:
        """Makes the other side's class arrive as `new`. `old` is a base of `new`, so its id stays in use."""
        key = self.stand_in_keys[id(new)] = self.stand_in_keys[id(old)]
        self._stand_ins[key] = new

    def _forget_twins(self) -> None:
        self._twins, self._twins_by_id, self._watched, self._twin_members = {}, {}, {}, 0

    def _watch(self, twins: list[_Twin]) -> None:
        for twin in twins[:_WATCHED_PER_MESSAGE]:
            self._watched.pop(twin.key, None)
            if len(twin.sent) <= _WATCHED_SIZE:
                self._watched[twin.key] = twin
        while len(self._watched) > _WATCHED:
            del self._watched[next(iter(self._watched))]

    def _visit(self, twin: _Twin) -> list[Any]:
        if twin.key not in self._seen:
            self._seen.add(twin.key)
            self._pending.append(twin)
        return ["twin", twin.key]

    def _keep_twin(self, key: int, name: str, value: Any) -> _Twin:
        twin = self._twins[key] = self._twins_by_id[id(value)] = _Twin(key, name, value)
        return twin

    def _encode_all(self, members: Any) -> list[Any]:
        if values.SCALARS.issuperset(map(type, members)):
            return members if type(members) is list else list(members)
        return [self._encode(member) for member in members]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in values.SCALARS:
            return value
        if twin := self._twins_by_id.get(id(value)):
            return self._visit(twin)
        if kind is list:  # The short way, since a graph's edges may be a hundred thousand lists.
            return self._visit(self._keep_twin(next(self._new_keys), values.LIST, value))
        if id(value) in self.stand_in_keys:
            return ["yours", self.stand_in_keys[id(value)]]
        if parts := values.take_apart(value):
            return ["value", parts[0], self._encode_all(parts[1])]
        is_shared = self.shared_classes.get(kind.__name__) is kind
        is_record = is_shared and kind.__new__ is object.__new__
        if name := _RECORD + kind.__name__ if is_record else values.mutable_name(value):
            return self._visit(self._keep_twin(next(self._new_keys), name, value))
        if is_shared and isinstance(value, enum.Enum):
            return ["member", kind.__name__, value.name]
        if self._link.holds_tests and _leads_to_tests(value):
            return None
        if isinstance(value, type):
            return ["class", self._encode_class(value, lend=True)]
        is_new = id(value) not in self._own_keys
        key = self._own_keys.setdefault(id(value), (next(self._new_keys), value))[0]
        self.lent[key] = value
        if kind.__name__ in _AWAITABLES:
            return ["awaitable", key]
        data = (value.args if is_new else ()) if issubclass(kind, BaseException) else _immutable_part(value)
        return ["object", key, self._encode_class(kind), self._encode(data)]

    def _encode_class(self, kind: type, lend: bool = False) -> list[Any]:
        if id(kind) in self.stand_in_keys:
            return ["yours", self.stand_in_keys[id(kind)]]
        if self.shared_classes.get(kind.__name__) is kind and (lend or issubclass(kind, BaseException)):
            return ["shared", kind.__name__]
        if lend and values.type_name(kind) in values.CLASS_NAMES:
            return ["data", values.type_name(kind)]
        if _library_error(kind.__module__, kind.__name__) is kind:
            return ["error", kind.__module__, kind.__name__]
        if id(kind) not in self._own_keys:
            ancestors = [self._encode_ancestor(ancestor) for ancestor in kind.__mro__[1:-1]]
            # `inspect` would look for the code of one of the tests' functions, which is not lent.
            if kind in LIBRARY_TYPES and not (self._link.holds_tests and kind is types.FunctionType):
                ancestors = [["library", LIBRARY_TYPES.index(kind)]]
            self._own_keys[id(kind)] = (next(self._new_keys), kind)
            self._classes.append([self._own_keys[id(kind)][0], kind.__name__, ancestors, *describe(kind)])
        key = self._own_keys[id(kind)][0]
        # Lending an object must not lend its class: with `attrgetter`, a program could read anything.
        if lend or not self._link.holds_tests or kind.__module__ == "tests":
            self.lent[key] = kind
        return ["mine", key]

    def _encode_ancestor(self, kind: type) -> list[Any]:
        is_known = values.type_name(kind) in values.CLASS_NAMES or kind in self.shared_classes.values()
        return self._encode_class(kind, lend=is_known)

    def _decode_all(self, members: list[Any]) -> list[Any]:
        is_flat = values.SCALARS.issuperset(map(type, members))
        return members if is_flat else [self._decode(member) for member in members]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in values.SCALARS:
            return encoded
        match encoded:
            case ["twin", key]:
                return self._twins[key].value
            case ["value", name, parts]:
                return values.put_together(name, self._decode_all(parts))
            case ["yours", key]:
                return self.lent.get(key)
            case ["member", class_name, name]:
                return vars(self.shared_classes[class_name])["_member_map_"][name]
            case ["class", kind]:
                return self._decode_class(kind)
            case ["awaitable", key]:
                return self._stand_ins.get(key) or self._keep_stand_in(key, self._link.awaitable(key))
            case ["object", key, _, _] if key in self._stand_ins:
                return self._stand_ins[key]
            case ["object", key, kind, data]:
                return self._keep_stand_in(key, _instance(self._decode_class(kind), self._decode(data)))
        raise ValueError("not a value")

    def _decode_ancestor(self, encoded: list[Any]) -> Any:
        return LIBRARY_TYPES[encoded[1]] if encoded[0] == "library" else self._decode_class(encoded)

    def _decode_class(self, encoded: list[Any]) -> Any:
        match encoded:
            case ["yours", key]:
                return self.lent.get(key)
            case ["mine", key]:
                return self._stand_ins[key]
            case ["shared", name]:
                return self.shared_classes[name]
            case ["data", name] if name in values.CLASS_NAMES:
                return values.named_type(name)
            case ["error", module, name]:
                # A module that this side never imported has no exception that it could be catching.
                return _library_error(module, name) or Exception
        raise ValueError("not a class")

    def _new_twin(self, key: int, name: str, shell: list[Any]) -> _Twin:
        self._require_theirs(key)
        if name.startswith(_RECORD):
            return self._keep_twin(key, name, object.__new__(self.shared_classes[name.removeprefix(_RECORD)]))
        return self._keep_twin(key, name, values.new_shell(name, self._decode_all(shell)))

    def _keep_stand_in(self, key: int, stand_in: Any) -> Any:
        self._require_theirs(key)
        self._stand_ins[key], self.stand_in_keys[id(stand_in)] = stand_in, key
        return stand_in

    def _require_theirs(self, key: int) -> None:
        if type(key) is not int or key % 2 == self._parity or key in self._stand_ins:
            raise ValueError("not a new key")


def _immutable_part(value: Any) -> Any:
    """Returns the plain tuple in a named tuple, the plain int in an IntEnum, and so on, or None."""
    base: Any = next((base for base in values.IMMUTABLE_BASES.values() if base in type(value).__mro__), None)
    if base is frozenset:
        return tuple(value)
    return base.__getnewargs__(value)[0] if base else None


def _instance(kind: Any, data: Any) -> Any:
    """Makes an exception or a stand-in, without running a constructor."""
    if issubclass(kind, BaseException):
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = builtin.__new__(kind, *data)
        try:
            builtin.__init__(error, *data)
        except TypeError:
            error.args = data
        return error
    if type(kind) is not StandInClass:
        raise ValueError("not a stand-in")
    base: Any = next(base for base in kind.__mro__ if not isinstance(base, StandInClass))
    arguments = () if base is object else (data,)
    return base.__new__(kind, *arguments)


def _library_error(module: str, name: str) -> type | None:
    # Test runners take their own exceptions to mean "skip this test".
    if module.partition(".")[0] in ("unittest", "pytest", "_pytest", "solution", "tests"):
        return None
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_error = isinstance(kind, type) and issubclass(kind, BaseException)
    return kind if is_error and kind is not None and kind.__module__ == module else None


def _leads_to_tests(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    is_test_class = kind.__module__ == "tests" and any(name.startswith("test") for name in vars(kind))
    return is_test_class or isinstance(value, _NEVER_LENT)
