"""Runs a group of processes. If one fails, the others are stopped, and none outlives the launcher."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from gfcr_jax.cluster._statuses import INTERRUPTED, PREEMPTED

_log = logging.getLogger(__name__)
# Once one process has failed the others cannot save, since that takes all of them.
_AFTER_FAILURE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Catches SIGINT, SIGTERM and SIGHUP, and appends their numbers to the list that it yields."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_together(
    command: Sequence[str], environments: Sequence[Mapping[str, str]], signals: list[int], save_seconds: int
) -> int:
    """Runs the command once in each environment. Returns the first failure's status, else 42 or 0."""
    # In a group of its own, a process can be killed with all that it started.
    start = functools.partial(subprocess.Popen, command, stdin=subprocess.DEVNULL, start_new_session=True)
    processes: list[subprocess.Popen] = []
    try:
        for env in environments:
            processes.append(start(env={**os.environ, **env}, preexec_fn=_die_with_launcher()))
        return _watch(processes, signals, save_seconds)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def _watch(processes: Sequence[subprocess.Popen], signals: list[int], save_seconds: int) -> int:
    deadline = math.inf
    failure = 0
    forwarded = False

    def stop_within(seconds: float, number: int) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + seconds)
        for process in processes:
            process.send_signal(number)

    while True:
        codes = [process.poll() for process in processes]
        for index, code in enumerate(codes):
            if code and code != PREEMPTED and not failure:
                failure = shell_status(code)
                if not (forwarded and failure == INTERRUPTED):  # the others have had the same Ctrl-C
                    _log.error("Process %d exited with status %d. Stopping the others.", index, failure)
                    stop_within(_AFTER_FAILURE_SECONDS, signal.SIGTERM)
        if None not in codes:
            return failure or (PREEMPTED if PREEMPTED in codes else 0)
        if PREEMPTED in codes:
            deadline = min(deadline, time.monotonic() + save_seconds)
        if signals and not forwarded:
            forwarded = True
            stop_within(save_seconds, signal.SIGINT if signals[0] == signal.SIGINT else signal.SIGTERM)
        if time.monotonic() > deadline or signal.SIGINT in signals[1:]:
            return failure or shell_status(-signal.SIGKILL)
        time.sleep(0.05)


def _die_with_launcher() -> Callable[[], object] | None:
    """SIGKILL gives the launcher no chance to stop its children, so the kernel is asked to."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
