"""Calls the user's code, plain or async, under a time limit.

Python cannot stop a thread. So a late call is left behind on a daemon thread, which does not delay the exit.
"""

# anyio's `fail_after` would not do: it cannot pause its clock, keep an environment on one thread, or say at
# which line a call is stuck.

import asyncio
import contextlib
import contextvars
import gc
import inspect
import queue
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from gfcr_jax.sandbox._limits import TimeLimitError, worker_count

_T = TypeVar("_T")
_SHORTEST_WAIT = 0.01
_LOOP_REPLY_SECONDS = 1.0
_CORES = threading.Semaphore(worker_count())
# The clock of the call that this code runs in.
CLOCK: contextvars.ContextVar["Clock | None"] = contextvars.ContextVar("clock", default=None)
# How many event loops are blocked until this code returns. An async environment may call a judge without
# `await`, and the judge's own async function then needs another loop.
_DEPTH = contextvars.ContextVar("depth", default=0)
# By depth. Calls share a loop, because an async client stays bound to one.
_loops: dict[int, "_EventLoop"] = {}
_loops_lock = threading.Lock()
_collector_lock = threading.Lock()


class Clock:
    """The time left for a call. Several calls may share one."""

    def __init__(self, seconds: float):
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._pauses = 0
        self._paused_at = 0.0
        self._lock = threading.Lock()

    def remaining(self) -> float:
        with self._lock:
            return self._deadline - (self._paused_at if self._pauses else time.monotonic())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            if not self._pauses:
                self._paused_at = time.monotonic()
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if not self._pauses:
                    self._deadline += time.monotonic() - self._paused_at

    def wait(self, future: futures.Future[Any], grace: float = 0.0) -> bool:
        """Waits for the future or the deadline, and returns whether the future is done."""
        while not future.done() and (left := self.remaining() + grace) > 0:
            futures.wait([future], min(max(left, _SHORTEST_WAIT), threading.TIMEOUT_MAX))
        return future.done()


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Queues for a core, with the clock paused. Otherwise a few endless programs would make the rest late."""
    clock = CLOCK.get()
    with clock.paused() if clock else contextlib.nullcontext():
        _CORES.acquire()
    try:
        yield
    finally:
        _CORES.release()


class Lane(threading.Thread):
    """A thread that makes calls one after another, for objects that belong to the thread that made them."""

    def __init__(self) -> None:
        super().__init__(name="gfcr-call", daemon=True)
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.latest: futures.Future[Any] | None = None  # Of the call that started last.
        self._depth = _DEPTH.get()
        self.start()

    def run(self) -> None:
        _DEPTH.set(self._depth)
        for job in iter(self.jobs.get, None):
            job()

    @property
    def is_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    def finish(self) -> None:
        """Ends the thread after the calls that it already has."""
        self.jobs.put(None)


class TimedCall:
    """Starts `function(*arguments)` on the lane, or on a new thread. An awaitable result is awaited.

    >>> TimedCall(Clock(30), pow, 2, 3).result()
    8
    """

    def __init__(self, clock: Clock, function: Callable[..., Any], *arguments: Any, lane: Lane | None = None):
        self._clock = clock
        self._future: futures.Future[Any] = futures.Future()
        self._is_async = False
        self._lane = lane or Lane()
        self._lane.jobs.put(lambda: self._run(function, arguments))
        if lane is None:
            self._lane.finish()

    def result(self, grace: float = 0.0) -> Any:
        """Returns or raises what the function did. Raises TimeLimitError `grace` seconds after the limit."""
        # An async call is cancelled at the limit by `_await`, so its future is about to be done.
        if self._clock.wait(self._future, grace) or self._is_async:
            return self._future.result()
        self._future.cancel()  # If it is still queued behind a hung call, it must never start.
        raise TimeLimitError(self._clock.seconds, _stack_of(self._lane))

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if not self._future.set_running_or_notify_cancel():
            return
        CLOCK.set(self._clock)
        self._lane.latest = self._future
        try:
            value = function(*arguments)
            self._is_async = inspect.isawaitable(value)
            self._future.set_result(self._await(value) if self._is_async else value)
        except BaseException as error:  # such as the SystemExit of a function that calls `exit`
            self._future.set_exception(error)

    def _await(self, awaitable: Awaitable[_T]) -> _T:
        depth = _DEPTH.get()
        with self._clock.paused(), _loops_lock:
            # If blocking code holds the loop, every later call would wait behind it.
            if depth not in _loops or not _loops[depth].is_free.wait(_LOOP_REPLY_SECONDS):
                _loops[depth] = _EventLoop()
            loop = _loops[depth]
        running = asyncio.run_coroutine_threadsafe(_contained(awaitable), loop.events)
        if self._clock.wait(running):
            return running.result()
        frames = _suspended_stack(awaitable) + _stack_of(loop)
        running.cancel()
        loop.is_free.clear()
        loop.events.call_soon_threadsafe(loop.is_free.set)
        raise TimeLimitError(self._clock.seconds, frames)


class _EventLoop(threading.Thread):
    """An event loop. It has a thread of its own, because a notebook's thread already runs one."""

    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self.is_free = threading.Event()  # Cleared after a late call, until the loop shows that it runs.
        self.is_free.set()
        super().__init__(target=self.events.run_forever, name="gfcr-loop", daemon=True)
        self.start()


async def _contained(awaitable: Awaitable[_T]) -> _T:
    _DEPTH.set(_DEPTH.get() + 1)
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # Either would stop the loop for every other call.
        raise RuntimeError(f"{type(error).__name__}: {error}".removesuffix(": ")) from error


def _stack_of(thread: threading.Thread) -> list[traceback.FrameSummary]:
    # Python 3.11 can hang or crash if the garbage collector runs while another thread's frames are read.
    with _collector_lock, contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            gc.disable()
            afterwards.callback(gc.enable)
        frame = sys._current_frames().get(thread.ident or 0)
        return list(traceback.extract_stack(frame)) if frame else []


def _suspended_stack(awaitable: Any) -> list[traceback.FrameSummary]:
    """A waiting coroutine is on no thread's stack, but knows its own line and what it awaits."""
    frames = []
    while frame := getattr(awaitable, "cr_frame", None):
        frames.append(traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        awaitable = awaitable.cr_await
    return frames


def map_in_threads(function: Callable[..., _T], *arguments: Iterable[Any], threads: int) -> list[_T]:
    """`map`, for functions that wait for a process, a server or a `TimedCall`.

    An exception discards the items that have not started, and is raised once the others have ended.
    Ctrl-C does not wait for them.
    """
    pool = futures.ThreadPoolExecutor(threads, "gfcr-map", _DEPTH.set, (_DEPTH.get(),))
    try:
        return list(pool.map(function, *arguments))
    finally:
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt), cancel_futures=True)
