"""A pool of worker processes that can be killed, for trusted code on input that may never finish."""

import atexit
import contextlib
import json
import logging
import os
import selectors
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._reward import lost_workers, worker_count

_log = logging.getLogger("gfcr_jax")
_TRIES = 3
_START_SECONDS = 120.0  # Importing SymPy from a cold network disk is slow, and is not the job's fault.
_MAIN = Path(__file__).with_name("_worker_main.py")


class WorkerTimeoutError(Exception):
    """The job ran past its time limit, and its worker was killed."""


class WorkerCrashError(Exception):
    """The job raised, ran out of memory, or its worker died."""


class _WorkerDiedError(WorkerCrashError):
    """The worker ended without a reply, which need not be the job's fault."""


class _Worker:
    def __init__(self, module: str, memory_mb: int) -> None:
        # A fresh interpreter, where multiprocessing would fork JAX's threads or re-run the user's script.
        # Its own session keeps a terminal's Ctrl-C from reaching it before the trainer has saved.
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(_MAIN), module, str(memory_mb), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            start_new_session=True,
        )

    def ask(self, request: dict[str, Any] | None, timeout: float) -> Any:
        """Sends a request, unless it is None, and returns the next reply."""
        assert self.process.stdin and self.process.stdout
        if request is not None:
            with contextlib.suppress(BrokenPipeError):  # The read below reports a dead worker.
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
        deadline = time.monotonic() + timeout
        line = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                if not selector.select(deadline - time.monotonic()):
                    raise WorkerTimeoutError(f"no result within {timeout:g} s")
                chunk = os.read(self.process.stdout.fileno(), 1 << 16)
                if not chunk:
                    raise _WorkerDiedError(f"the worker died with status {self.process.wait()}")
                line += chunk
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerCrashError(reply["error"])
        return reply["result"]

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:
            pass  # Leaving the block closes the pipes and reaps the process.


class WorkerPool:
    """Calls the functions of one module, with JSON arguments, in processes that start when first needed."""

    def __init__(self, module: str, memory_mb: int) -> None:
        self._module = module
        self._memory_mb = memory_mb
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(worker_count())
        atexit.register(self.close)

    def call(self, function: str, *arguments: Any, timeout: float) -> Any:
        """Returns the function's result, or raises WorkerTimeoutError or WorkerCrashError. Thread-safe."""
        request = {"function": function, "arguments": arguments, "timeout": timeout}
        # A worker may be killed from outside, as when the machine is short of memory. So the job is
        # blamed only if the worker dies on every try.
        for _ in range(_TRIES - 1):
            try:
                return self._ask(request, timeout)
            except _WorkerDiedError as error:
                _count_loss(error)
        return self._ask(request, timeout)

    def _ask(self, request: dict[str, Any], timeout: float) -> Any:
        with self._slots:
            worker = self._take()
            try:
                result = worker.ask(request, timeout)
            except BaseException:
                worker.stop()
                raise
            with self._lock:
                self._idle.append(worker)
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
                worker.stop()
                _count_loss(f"the worker died with status {worker.process.returncode}")
        # A worker killed from outside while it starts is bad luck. Three in a row is a broken installation,
        # which must not pass for wrong answers.
        for _ in range(_TRIES):
            worker = _Worker(self._module, self._memory_mb)
            try:
                worker.ask(None, _START_SECONDS)
            except (WorkerCrashError, WorkerTimeoutError) as error:
                worker.stop()
                cause = error
            else:
                return worker
        raise UserError(
            f"A verifier process could not start ({cause}). Check that gfcr-jax is fully installed."
        )


def _count_loss(cause: object) -> None:
    lost_workers.count += 1
    _log.warning("A verifier's process is being replaced: %s.", cause)
