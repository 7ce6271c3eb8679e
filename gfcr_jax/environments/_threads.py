"""Runs user code that may never return, on threads that do not keep the process alive."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from gfcr_jax.rewards import worker_count

_T = TypeVar("_T")
_R = TypeVar("_R")
_SHORTEST_WAIT = 0.01
_CORES = threading.Semaphore(worker_count())
_LOOP_LOCK = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


class Clock:
    """The time left for one call. It stands still while the call queues for a core."""

    def __init__(self, seconds: float):
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._queuing = 0
        self._stopped_at = 0.0
        self._lock = threading.Lock()

    def remaining(self) -> float:
        with self._lock:
            return self._deadline - (self._stopped_at if self._queuing else time.monotonic())

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        with self._lock:
            if not self._queuing:
                self._stopped_at = time.monotonic()
            self._queuing += 1
        try:
            yield
        finally:
            with self._lock:
                self._queuing -= 1
                if not self._queuing:
                    self._deadline += time.monotonic() - self._stopped_at

    def wait(self, future: Future[Any], grace: float = 0.0) -> bool:
        """Waits for the future or the deadline, and returns whether the future is done."""
        while not future.done() and (left := self.remaining() + grace) > 0:
            concurrent.futures.wait([future], min(max(left, _SHORTEST_WAIT), threading.TIMEOUT_MAX))
        return future.done()


CLOCK: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)
"""The clock of the call that this code runs in."""


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Queues for a core. Otherwise a few endless programs would make all the others look late."""
    clock = CLOCK.get()
    with clock.stopped() if clock else contextlib.nullcontext():
        _CORES.acquire()
    try:
        yield
    finally:
        _CORES.release()


class Lane:
    """A thread that makes calls one after another, for objects that belong to the thread that made them."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="gfcr-environment", daemon=True).start()

    def submit(self, clock: Clock, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Queues a call. If it returns an awaitable, the future gets that one's result."""
        future: Future[Any] = Future()

        def call() -> None:
            if not future.set_running_or_notify_cancel():
                return
            CLOCK.set(clock)
            try:
                future.set_result(resolved(function(*arguments), clock))
            except BaseException as error:  # such as the SystemExit of a tool that calls `exit`
                future.set_exception(error)

        self._calls.put(call)
        return future

    def finish(self) -> None:
        """Lets the thread end after the calls that it has."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            call()


def start(clock: Clock, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Makes one call on a thread of its own."""
    lane = Lane()
    future = lane.submit(clock, function, *arguments)
    lane.finish()
    return future


def resolved(value: Any, clock: Clock) -> Any:
    """Awaits the value if it is awaitable. When the time is up, cancels it and raises TimeoutError."""
    if not inspect.isawaitable(value):
        return value
    future = asyncio.run_coroutine_threadsafe(_contained(value), _event_loop())
    if not clock.wait(future):
        future.cancel()
        raise TimeoutError(f"no result within {clock.seconds:g} s")
    return future.result()


async def _contained(awaitable: Awaitable[_T]) -> _T:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # either would stop the loop for every other call
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, because an async client works only on the loop that it first ran on."""
    global _loop
    with _LOOP_LOCK:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="gfcr-environment-loop", daemon=True).start()
        return _loop


def map_concurrently(function: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    """`map`. After an exception no further item starts, and it is raised once those under way have ended."""
    results: dict[int, _R] = {}
    errors: list[BaseException] = []
    waiting, lock = enumerate(items), threading.Lock()

    def work() -> None:
        while not errors:
            with lock:
                entry = next(waiting, None)
            if entry is None:
                return
            try:
                results[entry[0]] = function(entry[1])
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(items)) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
