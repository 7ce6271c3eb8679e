"""Lets a user's reward call math-verify off the main thread, as TRL's `accuracy_reward` does.

math-verify times itself with `signal.alarm`, so in a thread it raises, and many rewards turn that into 0.
Without its limits, a power tower would stall the process. So its two slow steps go to a worker.
A worker has 512 MiB, and the time limit that the caller passes, or 5 s if the caller switches that off.
"""

import copyreg
import functools
import importlib
import importlib.abc
import io
import pickle
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gfcr_jax.sandbox import TimeLimitError, WorkerPool

_POOL = WorkerPool("gfcr_jax.rewards._math.adapter_worker", memory_mb=512)
_SLOW_STEPS = {"math_verify.parser": "extract_target_from_pred", "math_verify.grader": "sympy_expr_eq"}
_DEFAULT_SECONDS = 5.0
_limit = threading.local()
_lock = threading.Lock()
_adapted = threading.Event()


def adapt_math_verify() -> None:
    """Adapts math-verify now, or as soon as it is imported. Importing it here would slow every run."""
    with _lock:
        if _adapted.is_set():
            return
        if "math_verify" in sys.modules:
            _adapt()
        else:
            sys.meta_path.insert(0, _AdaptOnImport())
        _adapted.set()


class _AdaptOnImport(importlib.abc.MetaPathFinder):
    """Adapts math-verify before the statement that imports it returns, even in the body of a reward."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != "math_verify":
            return None
        specs = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _adapt()

            spec.loader.exec_module = execute_and_adapt
        return spec


def _adapt() -> None:
    for name in (*_SLOW_STEPS, "math_verify.metric"):
        namespace = vars(importlib.import_module(name))
        namespace["timeout"] = _off_main_thread(namespace["timeout"], _timeout)
        if step := _SLOW_STEPS.get(name):
            namespace[step] = _off_main_thread(namespace[step], functools.partial(_in_worker, name))


def _off_main_thread(original: Callable[..., Any], substitute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        on_main = threading.current_thread() is threading.main_thread()
        return (original if on_main else substitute)(*args, **kwargs)

    return call


def _timeout(timeout_seconds: float | None = None) -> Callable[[Any], Any]:
    """Stands in for math-verify's decorator, which it makes just before each slow step."""
    _limit.seconds = timeout_seconds if timeout_seconds and timeout_seconds > 0 else _DEFAULT_SECONDS
    return lambda function: function


def _in_worker(module: str, *args: Any, **kwargs: Any) -> Any:
    seconds = getattr(_limit, "seconds", _DEFAULT_SECONDS)
    try:
        result = _POOL.call("call", module, _SLOW_STEPS[module], dumps((args, kwargs)), timeout=seconds)
        return pickle.loads(result)
    except TimeLimitError as error:
        raise sys.modules["math_verify.errors"].TimeoutException(str(error)) from None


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
    """Pickles a value that may hold SymPy expressions, to pass it between our own processes."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
