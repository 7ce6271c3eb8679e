"""Runs a user's function, plain or async, where it can be given up on and asked where it is stuck."""

import asyncio
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any

_LOOP_REPLY_SECONDS = 1.0
_loop_lock = threading.Lock()


class StuckError(Exception):
    """A call passed its time limit. `frames` is its stack at that moment, outermost first."""

    def __init__(self, frames: list[traceback.FrameSummary]) -> None:
        self.frames = frames


class _Call(threading.Thread):
    """A daemon, since Python cannot stop a thread and a hung one must not keep the program from exiting."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="gfcr-reward", daemon=True)
        self._function = function
        self.outcome: futures.Future[Any] = futures.Future()
        self.awaiting: tuple[Awaitable[Any], futures.Future[Any]] | None = None

    def run(self) -> None:
        try:
            self.outcome.set_result(self._function())
        except BaseException as error:
            self.outcome.set_exception(error)

    def abandon(self) -> list[traceback.FrameSummary]:
        """Cancels what can be cancelled, and returns the stack as it was."""
        if self.awaiting is None:
            return _stack_of(self)
        awaitable, running = self.awaiting
        frames = _suspended_stack(awaitable)
        running.cancel()
        with _loop_lock:
            loop, thread = _background_loop()
            alive = threading.Event()
            loop.call_soon_threadsafe(alive.set)
            if not alive.wait(_LOOP_REPLY_SECONDS):
                # Blocking code holds the loop, and every later call would wait behind it.
                _background_loop.cache_clear()
                return _stack_of(thread)
        return frames


def call_within(seconds: float | None, function: Callable[[], Any]) -> Any:
    """Returns the result of `function`, run in a thread of its own, or raises StuckError."""
    call = _Call(function)
    call.start()
    # Not `result(seconds)`, whose TimeoutError could not be told from one that the function raised.
    call.join(None if seconds is None else min(seconds, threading.TIMEOUT_MAX))
    if not call.outcome.done():
        raise StuckError(call.abandon())
    return call.outcome.result()


def awaited(result: Any) -> Any:
    """Returns `result`, or its value if it is awaitable."""
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the loop, and leave every caller waiting.
            raise RuntimeError("it called sys.exit") from error

    with _loop_lock:
        loop, _ = _background_loop()
    running = asyncio.run_coroutine_threadsafe(wait(result), loop)
    if isinstance(caller := threading.current_thread(), _Call):
        caller.awaiting = result, running
    return running.result()


@functools.cache
def _background_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    # One loop for the whole run: an async client stays bound to the first loop that used it. It has its
    # own thread because a notebook's thread already runs a loop.
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="gfcr-reward-loop", daemon=True)
    thread.start()
    return loop, thread


def _stack_of(thread: threading.Thread) -> list[traceback.FrameSummary]:
    frame = sys._current_frames().get(thread.ident or 0)
    return list(traceback.extract_stack(frame)) if frame else []


def _suspended_stack(awaitable: Any) -> list[traceback.FrameSummary]:
    """A waiting coroutine is on no thread's stack, but knows its own line and what it awaits."""
    frames = []
    while frame := getattr(awaitable, "cr_frame", None):
        frames.append(traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        awaitable = awaitable.cr_await
    return frames
