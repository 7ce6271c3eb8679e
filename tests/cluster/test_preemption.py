"""What a process does when its job is told to stop, or a peer is gone."""

import os
import signal

import jax
import pytest

from gfcr_jax import UserError
from gfcr_jax.cluster._statuses import RESTARTABLE, failure_status
from gfcr_jax.sandbox import WorkerPool

GLOO = "UNKNOWN: Gloo all-reduce failed: Connection closed by peer [127.0.0.1]:1234"


def test_a_verifier_outlives_a_sigterm_sent_to_the_whole_job():
    pool = WorkerPool("os", memory_mb=64)
    try:
        pid = pool.call("getpid", timeout=10)
        os.killpg(pid, signal.SIGTERM)
        pool.call("kill", pid, int(signal.SIGTERM), timeout=10)  # in the middle of a job
        assert pool.call("getpid", timeout=10) == pid
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("error", "restarts"),
    [
        (jax.errors.JaxRuntimeError(GLOO), True),
        (ValueError(GLOO), True),
        (jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out"), True),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), False),
        (ConnectionResetError("Connection reset by peer"), False),  # a reward's own connection
        (UserError(GLOO), False),
    ],
)
def test_only_a_lost_peer_gives_a_restartable_status(monkeypatch, error, restarts):
    assert failure_status(error) == 1
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    wrapped = RuntimeError("the save failed")
    wrapped.__cause__ = error
    assert (failure_status(error) in RESTARTABLE) == (failure_status(wrapped) in RESTARTABLE) == restarts
