import asyncio
import subprocess
import sys
import threading

import pytest

from gfcr_jax import UserError, rewards
from gfcr_jax.rewards._function import FunctionReward


def waits(gate, **_):
    gate[0].wait()


async def awaits(**_):
    await asyncio.Event().wait()


async def blocks_the_loop(gate, **_):
    gate[0].wait()


async def works(completions, **_):
    return [1.0] * len(completions)


@pytest.fixture
def gate():
    event = threading.Event()
    yield [event]
    event.set()


@pytest.mark.parametrize("function", [waits, awaits, blocks_the_loop])
def test_a_hung_function_is_named_with_its_line_and_the_next_one_works(function, gate):
    place = rf"`{function.__name__}` \(.*test_timeout.py:{function.__code__.co_firstlineno + 1}\)"
    with pytest.raises(UserError, match=rf"{place}.* within 0.3 s.*gfcr.filter.reward\(\.\.\., timeout="):
        FunctionReward(function, timeout=0.3)(completions=["a"], gate=gate)
    assert FunctionReward(works, timeout=30)(completions=["a"]) == [1.0]


def test_the_limit_reaches_a_function_behind_a_format_gate(gate):
    with pytest.raises(UserError, match=r"`waits`.* within 0.05 s"):
        rewards.Scorer(rewards.format_gate(waits), timeout=0.05)([{"gate": gate[0]}], ["a"], [[]])


def test_a_timeout_of_the_functions_own_is_reported_as_raised():
    def gives_up(**_):
        raise TimeoutError("the server is down")

    with pytest.raises(UserError, match="raised TimeoutError: the server is down"):
        FunctionReward(gives_up)(completions=["a"])


@pytest.mark.parametrize("timeout", [None, float("inf")])
def test_no_limit(timeout):
    assert FunctionReward(works, timeout)(completions=["a"]) == [1.0]


@pytest.mark.parametrize("timeout", [0, -1, "5", True, float("nan")])
def test_impossible_limits(timeout):
    with pytest.raises(UserError, match="seconds above 0, or None"):
        FunctionReward(works, timeout)


def test_a_hung_function_lets_the_process_exit(tmp_path):
    (tmp_path / "mine.py").write_text("import time\ndef slow(**_):\n    time.sleep(1000)\n")
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}')
    options = ["--reward", f"{tmp_path}/mine.py:slow", "--timeout", "0.3"]
    command = [sys.executable, "-m", "gfcr_jax", "score", tmp_path / "rows.jsonl", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "mine.py:3) gave no result within 0.3 s" in done.stderr


def test_an_episodes_arguments_are_passed_on_and_are_not_columns():
    def turns(transcripts, environment_rewards):
        return [len(each) + extra for each, extra in zip(transcripts, environment_rewards, strict=True)]

    episode = {"transcripts": [[{"role": "assistant", "content": "#### 4"}]], "environment_rewards": [0.5]}
    FunctionReward(turns).check_setup(["prompt"])
    assert rewards.format_gate(turns, ".*")(completions=["#### 4"], **episode) == [1.5]
    assert rewards.math()(completions=["#### 4"], answer=["4"], **episode) == [1]
    with pytest.raises(UserError, match="needs 'transcripts', which only a run with tools"):
        FunctionReward(turns)(completions=["a"])
