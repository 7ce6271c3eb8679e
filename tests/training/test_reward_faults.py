"""Rewards that go wrong in the middle of a run."""

import itertools
import math
import signal
import threading

import pytest

import gfcr_jax as gfcr
from gfcr_jax import rewards
from gfcr_jax.rewards._math.reward import _POOL
from gfcr_jax.rewards._reward import RuleReward, UnusableRowError
from tests.support import small_config


class Symbolic(RuleReward):
    """Has the maths reward check a right answer that it has not cached, and that only a worker can."""

    __name__ = "symbolic"
    is_off = False
    _numbers = itertools.count(1000)

    def verify(self, row, completion):
        if self.is_off:
            raise UnusableRowError("switched off")
        n = next(self._numbers)
        return rewards.math(timeout=60).verify({"answer": str(n)}, rf"\boxed{{\sqrt{{{n * n}}}}}")


def kill_a_worker(*, busy):
    process = _POOL._idle[-1].process  # the next to get a job
    if busy:
        process.send_signal(signal.SIGSTOP)  # so that it still holds the job when it dies
        threading.Timer(0.5, process.kill).start()
    else:
        process.kill()
        process.wait()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_a_killed_worker_is_counted_and_its_answer_stays_right(busy, caplog):
    scorer = rewards.Scorer(Symbolic())
    assert scorer([{}], [""], [[]]).failures.tolist() == [[0, 0]]
    kill_a_worker(busy=busy)
    scores = scorer([{}], [""], [[]])
    assert (scores.values.tolist(), scores.failures.tolist()) == ([[1]], [[0, 1]])
    assert "being replaced: the worker died with status -9" in caplog.text


@pytest.mark.full
def test_each_fault_stops_the_run_at_a_checkpoint_or_is_counted(tmp_path):
    # One run for them all, since each start compiles the step.
    faults = {2: "raise", 3: "hang", 4: "short", 5: "kill", 6: "some NaN", 7: "all NaN"}
    released, symbolic = threading.Event(), Symbolic()

    def mine(completions, trainer_state, **columns):
        fault, count = faults.get(trainer_state.global_step), len(completions)
        if fault == "raise":
            raise KeyError("gold")
        if fault == "hang":
            released.wait()
        if fault == "kill":
            kill_a_worker(busy=True)
        missing = {"some NaN": 3, "all NaN": count}.get(fault, 0)
        symbolic.is_off = missing > 0  # or its value would still score those rollouts
        return [math.nan if index < missing else index % 2 for index in range(count - (fault == "short"))]

    def train():
        reward = gfcr.filter.reward([mine, symbolic], timeout=3, early=False)  # so `mine` runs first
        return gfcr.train(small_config(reward=reward, steps=7), tmp_path)

    first_line = mine.__code__.co_firstlineno
    for step, line, message in [
        (2, 3, "raised KeyError: 'gold'"),
        (3, 5, r"gave no result within 3 s.*gfcr.filter.reward\(\.\.\., timeout="),
        (4, 0, "returned 31 rewards for 32 completions"),
    ]:
        with pytest.raises(gfcr.UserError, match=rf"`mine` \(.*faults.py:{first_line + line}\) {message}"):
            train()
        assert (tmp_path / "checkpoints" / str(step - 1)).is_dir()
        del faults[step]
    released.set()
    rows = train()
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6, 7]
    assert [row["rewards/symbolic/mean"] for row in rows[:5]] == [1] * 5
    assert [row["rewards/symbolic/crashes"] for row in rows] == [0, 0, 0, 0, 1, 0, 0]

    whole, some_nan, all_nan = rows[4:]
    assert [row["rewards/unscored"] for row in rows[4:]] == [0, 3, 32]
    assert [(row["updates"], row["updates/non_finite"]) for row in rows[4:]] == [(1, 0), (1, 0), (0, 0)]
    assert whole["tokens/trained"] == whole["tokens/generated"]
    assert 0 == all_nan["tokens/trained"] < some_nan["tokens/trained"] < some_nan["tokens/generated"]
    assert some_nan["rewards/mine/mean"] == pytest.approx(15 / 29)
