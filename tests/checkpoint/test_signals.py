import multiprocessing
import os
import signal
import threading
import time

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

from gfcr_jax.training._signals import Signals

pytestmark = pytest.mark.usefixtures("ctrl_c")


@pytest.fixture
def interrupt():
    return threading.Event()


def test_a_signal_reaches_a_jitted_call_that_is_running(interrupt):
    def goes_on():
        os.kill(os.getpid(), signal.SIGTERM)
        return np.bool_(not interrupt.wait(10))

    def running(count):
        return io_callback(goes_on, jax.ShapeDtypeStruct((), bool)) & (count < 1)

    before = signal.getsignal(signal.SIGTERM)
    with Signals(interrupt, owns_process=False) as signals:
        with signals.interruptible():
            assert jax.jit(lambda: jax.lax.while_loop(running, lambda count: count + 1, 0))() == 0
        assert signals.received()
        assert signals.exception().code == 42
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (before, -1)


def test_a_step_that_cannot_be_undone_is_left_to_finish(interrupt):
    with Signals(interrupt, owns_process=False) as signals:
        signal.raise_signal(signal.SIGTERM)
        assert not interrupt.wait(0.1)
        with signals.interruptible():
            assert interrupt.is_set()


def test_the_first_ctrl_c_asks_and_the_second_raises(interrupt):
    with Signals(interrupt, owns_process=False) as signals:
        signal.raise_signal(signal.SIGINT)
        assert signals.received()
        assert isinstance(signals.exception(), KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_with_nothing_to_lose_a_signal_raises_at_once_whatever_wraps_it(interrupt):
    with pytest.raises(SystemExit, match="42"), Signals(interrupt, owns_process=False) as signals:
        try:
            with signals.nothing_to_lose():
                signal.raise_signal(signal.SIGTERM)
        except SystemExit as error:
            raise RuntimeError("a library's own") from error


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ending_a_forked_worker_does_not_stop_the_run(interrupt):
    forking = multiprocessing.get_context("fork")
    started = forking.Event()
    with Signals(interrupt, owns_process=False) as signals:
        worker = forking.Process(target=lambda: started.set() or time.sleep(10))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM
    assert not signals.received()
