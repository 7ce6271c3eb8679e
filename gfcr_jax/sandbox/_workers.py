"""A pool of worker processes that can be killed, for trusted code on input that may never finish."""

# pebble and ProcessPoolExecutor start their workers through multiprocessing. That either forks JAX's threads,
# or runs the user's script again unless it has a `__main__` guard, which the documented scripts lack.

import atexit
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.sandbox._limits import TimeLimitError, worker_count

_log = logging.getLogger("gfcr_jax")
_TRIES = 3
_START_SECONDS = 120.0  # Importing SymPy from a cold network disk is slow, and is not the job's fault.
_MAIN = Path(__file__).with_name("_worker_main.py")


class _LostWorkers(threading.local):
    count = 0


# How many workers died and were replaced during this thread's calls.
lost_workers = _LostWorkers()


class WorkerCrashError(Exception):
    """The job raised, ran out of memory, or its worker died."""


class _WorkerDiedError(WorkerCrashError):
    """The worker ended without a reply, which need not be the job's fault."""


class _Worker:
    def __init__(self, module: str, memory_mb: int) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", _MAIN, theirs.fileno(), module, memory_mb, *sys.path]
        with theirs:
            self.process = subprocess.Popen(
                list(map(str, command)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                start_new_session=True,  # So that Ctrl-C does not reach it before the trainer has saved.
            )

    def ask(self, request: object, timeout: float) -> Any:
        """Sends a request, unless it is None, and returns the next reply."""
        try:
            if request is not None:
                self._connection.send(request)
            if not self._connection.poll(timeout):
                raise TimeLimitError(timeout)
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise _WorkerDiedError(f"the worker died with status {self.stop()}") from None
        if error:
            raise WorkerCrashError(error)
        return result

    def stop(self) -> int:
        """Returns its exit status."""
        self.process.kill()
        self._connection.close()
        return self.process.wait()


class WorkerPool:
    """Calls the functions of one module, in processes that start when first needed."""

    def __init__(self, module: str, memory_mb: int) -> None:
        self._module = module
        self._memory_mb = memory_mb
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(worker_count())
        atexit.register(self.close)

    def call(self, function: str, *arguments: Any, timeout: float) -> Any:
        """Returns the function's result, or raises TimeLimitError or WorkerCrashError. Thread-safe.

        A function that raises costs its worker. It may return an exception instead, which is raised here.
        """
        request = function, arguments, timeout
        # A worker may be killed from outside, as when the machine is short of memory. So the job is
        # blamed only if the worker dies on every try.
        for _ in range(_TRIES - 1):
            try:
                return self._ask(request, timeout)
            except _WorkerDiedError as error:
                _count_loss(error)
        return self._ask(request, timeout)

    def _ask(self, request: object, timeout: float) -> Any:
        with self._slots:
            worker = self._take()
            try:
                result = worker.ask(request, timeout)
            except BaseException:
                worker.stop()
                raise
            with self._lock:
                self._idle.append(worker)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Stops the idle workers. A later call starts new ones."""
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.process.poll() is None:
                    return worker
                _count_loss(f"the worker died with status {worker.stop()}")
        # A worker killed from outside while it starts is bad luck. Three in a row is a broken installation,
        # which must not pass for wrong answers.
        for _ in range(_TRIES):
            worker = _Worker(self._module, self._memory_mb)
            try:
                worker.ask(None, _START_SECONDS)
                return worker
            except (WorkerCrashError, TimeLimitError) as error:
                worker.stop()
                cause = error
        raise UserError(
            f"A verifier process could not start ({cause}). Check that gfcr-jax is fully installed."
        )


def _count_loss(cause: object) -> None:
    lost_workers.count += 1
    _log.warning("A verifier's process is being replaced: %s.", cause)
