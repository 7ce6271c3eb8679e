"""The benchmarks' tasks are fixed, and their rewards are right."""

import importlib
import zlib
from pathlib import Path

import pytest


@pytest.fixture
def task(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks" / "testbed")
    return importlib.import_module(request.param).TASK


@pytest.mark.parametrize(
    ("task", "checksum"),
    [("route", 1285797175), ("execute", 1809440794), ("sort", 729363522)],
    indirect=["task"],
)
def test_the_prompts_are_distinct_and_as_they_were_when_the_targets_were_set(task, checksum):
    training, held_out = task.rows()
    assert (len(training), len({row["prompt"] for row in training + held_out})) == (5120, 5632)
    assert (
        zlib.crc32(repr([(row["prompt"], row["answer"]) for row in training + held_out]).encode()) == checksum
    )


@pytest.mark.parametrize(
    ("task", "prompt", "answer", "right", "wrong"),
    [
        ("sort", "9 2 5", "2 5 9", "2 5 9", ["2 9 5", "2 5", "2 5 9 9"]),
        ("execute", "red0 green0 blue0 grey0 s1", "exit2", "s7 exit2", ["exit2 s7", "exit3", ""]),
        ("route", "a1 b2", "b2", "a2 b2", ["b2", "b1 b2", "a2", "", "= a2 b2"]),
    ],
    indirect=["task"],
)
def test_only_a_right_answer_is_correct(task, prompt, answer, right, wrong):
    verdicts = [task.is_correct(prompt.split(), each.split(), answer) for each in (right, *wrong)]
    assert verdicts == [True] + [False] * len(wrong)
