"""Turns SIGTERM and Ctrl-C into a request to stop, which reaches a step that is running."""

import contextlib
import itertools
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, Self

import jax

from gfcr_jax.cluster import INTERRUPTED, PREEMPTED
from gfcr_jax.cluster.agreement import highest, spread

_log = logging.getLogger("gfcr_jax")
_STATUSES: dict[int, int] = {signal.SIGTERM: PREEMPTED, signal.SIGINT: INTERRUPTED}
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2  # how long the main thread gets to stop cleanly before the listener ends the process
_runs = itertools.count()  # numbers the runs alike in every process
_listening: list["Signals"] = []


class Signals:
    """A context manager that catches signals. Off the main thread it does nothing, as Python requires.

    Python runs a handler only when the main thread is between bytecodes, which it is not while a step runs
    or compiles. So a second thread reads the signals from the wake-up socket.

    Args:
        interrupt: The event that decoding polls.
        owns_process: Whether it may end the process. True for the command line, and false for a library call.
    """

    def __init__(self, interrupt: threading.Event, *, owns_process: bool):
        self._interrupt, self._owns_process = interrupt, owns_process
        self._topic, self._alone = f"stop/{next(_runs)}", jax.process_count() == 1
        self._number = 0
        self._ctrl_cs = 0
        self._raised = self._interruptible = self._nothing_to_lose = False
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        reader, writer = map(self._cleanup.enter_context, socket.socketpair())
        writer.setblocking(False)
        for number in _STATUSES:
            previous = signal.getsignal(number)
            if number == signal.SIGTERM or previous != signal.SIG_IGN:  # a background job ignores Ctrl-C
                signal.signal(number, self._handle)
                self._cleanup.callback(
                    signal.signal, number, signal.SIG_DFL if previous is None else previous
                )
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        _listening.append(self)
        self._cleanup.callback(_listening.remove, self)
        listener = threading.Thread(target=self._listen, args=[reader], name="gfcr-signals", daemon=True)
        listener.start()
        self._cleanup.callback(listener.join)
        self._cleanup.callback(writer.shutdown, socket.SHUT_WR)
        self._cleanup.callback(signal.set_wakeup_fd, wakeup)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._cleanup.close()
        # A host callback or a library may have wrapped the handler's exception in another.
        if self._raised and isinstance(error, Exception):
            raise self.exception() from None

    @property
    def name(self) -> str:
        return "SIGTERM" if self._number == signal.SIGTERM else "Ctrl-C"

    def exception(self) -> BaseException:
        """The exception that ends the run for the signal received."""
        return SystemExit(PREEMPTED) if self._number == signal.SIGTERM else KeyboardInterrupt()

    def received(self) -> bool:
        """Whether any process got a signal. All processes call it together, and all learn which signal."""
        (number,) = highest(self._number)
        self._number = number or self._number
        return bool(number)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside this block, a request to stop cuts decoding short."""
        with self._lock:
            self._interruptible = True
        self._pass_on()
        try:
            yield
        finally:
            with self._lock:
                self._interruptible = False
                self._interrupt.clear()

    @contextlib.contextmanager
    def nothing_to_lose(self) -> Iterator[None]:
        """Marks a block with no unsaved step, so a stop need not wait for a download or the compiler."""
        self._nothing_to_lose = True
        try:
            yield
        finally:
            with self._lock:  # blocks if the listener has begun to end the process
                self._nothing_to_lose = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._number = self._number or number
        self._ctrl_cs += number == signal.SIGINT
        if number == signal.SIGINT and self._ctrl_cs > 1:
            self._number, self._raised = number, True
            raise KeyboardInterrupt
        if self._nothing_to_lose and self._alone:
            self._raised = True
            self._say_nothing_is_lost()
            raise self.exception()

    def _listen(self, reader: socket.socket) -> None:
        ctrl_cs, deadline = 0, None
        while True:
            if select.select([reader], [], [], _POLL_SECONDS)[0]:
                if not (byte := reader.recv(1)):
                    return
                if byte[0] in _STATUSES:
                    self._number = self._number or byte[0]
                    ctrl_cs += byte[0] == signal.SIGINT
                    if ctrl_cs > 1 and self._owns_process:
                        _leave(INTERRUPTED)
                    if byte[0] == signal.SIGINT and ctrl_cs == 1 and not self._nothing_to_lose:
                        _log.warning("Saving. Press Ctrl-C again to leave at once.")
                    self._pass_on()
            if not (self._nothing_to_lose and self._owns_process):
                deadline = None
                continue
            if not self._alone:
                self._number = int(
                    spread(self._topic, str(self._number) if self._number else None) or self._number
                )
            if self._number:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if time.monotonic() > deadline:
                    self._leave_if_nothing_is_lost()

    def _pass_on(self) -> None:
        with self._lock:
            if self._number and self._interruptible:
                self._interrupt.set()

    def _leave_if_nothing_is_lost(self) -> None:
        with self._lock:
            if self._nothing_to_lose:
                self._say_nothing_is_lost()
                if not self._alone:
                    # Give every process time to get here, and let the coordinator (the first) exit last.
                    # Otherwise JAX would abort the others.
                    time.sleep(1 + (jax.process_index() == 0))
                _leave(_STATUSES[self._number])

    def _say_nothing_is_lost(self) -> None:
        _log.warning("Stopped by %s, with no step unsaved. The same command resumes the run.", self.name)


def _stop_listening_in_child() -> None:
    """A reward's forked worker would ignore SIGTERM, and write it to the socket as if the run had got it."""
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches workers too, but the step needs them


os.register_at_fork(after_in_child=_stop_listening_in_child)


def _leave(status: int) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
