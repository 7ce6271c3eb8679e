"""The script that a worker runs. It answers each request that comes on its socket.

It ends when the socket closes, so an idle worker never outlives its parent, however that dies.
"""

import contextlib
import importlib
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path


def _limit_memory(megabytes: int) -> None:
    # macOS has no such file, and does not enforce this limit.
    with contextlib.suppress(OSError, ValueError):
        # On top of what the imports have mapped, which differs a lot between machines.
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = mapped + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve(descriptor: str, module_name: str, memory_mb: str, *path: str) -> None:
    # Slurm and systemd send SIGTERM to every process of a job, and the trainer still has a step to score.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    sys.path[:] = path
    parent = Connection(int(descriptor))
    try:
        module = importlib.import_module(module_name)
        _limit_memory(int(memory_mb))
        parent.send((None, ""))
        while True:
            function, arguments, timeout = parent.recv()
            # If the parent is no longer there to kill a stuck job, the kernel does.
            signal.setitimer(signal.ITIMER_REAL, timeout + 1)
            result = getattr(module, function)(*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0)
            parent.send((result, ""))
    except Exception as error:
        parent.send((None, f"{type(error).__name__}: {error}"[:500]))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
