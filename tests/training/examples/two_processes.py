"""A small APRIL run whose reward records who scored what, and misbehaves on request."""

import json
import os
import signal
import time
from pathlib import Path

from gfcr_jax import quickstart
from gfcr_jax.training import _loop, _run
from tests.support import small_config

PROCESS = os.environ.get("GFCR_PROCESS_ID", "0")
FAULT = os.environ.get("FAULT") if PROCESS == "1" else None
RUN = Path(os.environ["SCORED"]).with_name("run")


def reward(completions, completion_ids, prompts, answer, trainer_state, **columns):
    if trainer_state.global_step == 2 and FAULT == "raise":
        raise RuntimeError("the verifier is down")
    if trainer_state.global_step == 3 and FAULT == "killed":
        while not (RUN / "checkpoints" / "2").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(os.environ["SCORED"], PROCESS).open("a") as log:
        print(json.dumps([trainer_state.global_step, prompts, completion_ids]), file=log)
    return quickstart.reward(completions, answer)


def with_sigterm(event):
    """Makes the first poll of step 3 signal this process, and wait for the signal to arrive."""

    def is_set():
        if '{"step": 2,' not in (RUN / "metrics.jsonl").read_text():
            return False
        os.kill(os.getpid(), signal.SIGTERM)
        return event.wait(30)

    event.is_set = is_set
    return event


def get_config():
    if FAULT == "slow":
        restore = _run.restore
        _run.restore = lambda *args: time.sleep(5) or restore(*args)
    if FAULT == "sigterm":
        listen = _loop.Signals
        _loop.Signals = lambda event, **options: listen(with_sigterm(event), **options)
    keys = {"data__eval": quickstart.problems("eval", 8), "checkpoint__poll_every": 2}
    return small_config(reward=reward, pipeline="april", steps=4, **keys)
