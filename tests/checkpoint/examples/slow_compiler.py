"""A run that gets the `SIGNALS` while its main thread is in native code for good, as if in the compiler."""

import ctypes
import os
import signal
import threading
import time

from gfcr_jax.step._program import Program
from tests.support import small_config


def send_signals():
    for name in os.environ["SIGNALS"].split() if os.environ.get("GFCR_PROCESS_ID") != "0" else ():
        time.sleep(0.5)
        signal.raise_signal(signal.Signals[name])  # on this thread, so that the other sleeps on


def compile_for_ever(*args):
    threading.Thread(target=send_signals).start()
    ctypes.CDLL(None).sleep(600)


def get_config():
    Program._step = compile_for_ever
    return small_config()
