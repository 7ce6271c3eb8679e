"""The exit statuses that tell a launcher to start a job again."""

import re
import sys

PREEMPTED = 42  # the trainer has saved on SIGTERM
INTERRUPTED = 130  # the trainer has saved on Ctrl-C, and must not be restarted
LOST_PEER = 134  # SIGABRT, which is how JAX itself ends a process that misses another's heartbeat
# A machine that is taken away ends its process with SIGKILL or SIGTERM.
RESTARTABLE = (PREEMPTED, LOST_PEER, 137, 143)

# XLA has no error type for this, so match the messages of Gloo, NCCL and the coordination service.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Gloo \S+ failed|remote process exited"
    r"|\b(UNAVAILABLE|DEADLINE_EXCEEDED):|[Cc]oordination ?[Ss]ervice"
)


def failure_status(error: BaseException) -> int:
    """`LOST_PEER` if the error only shows that another process is gone, else 1.

    A collective can fail long before the missed heartbeat would abort this process.
    """
    jax = sys.modules.get("jax")
    if not (jax and jax.distributed.is_initialized()):
        return 1
    # JAX raises some of XLA's errors as a plain ValueError.
    from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    if from_xla and _LOST_PEER.search(str(error)):
        return LOST_PEER
    return failure_status(error.__cause__) if error.__cause__ else 1
