"""The borders between a fault and its healthy likeness. test_faulty_runs.py has a real run for each fault."""

import pickle
import re
from pathlib import Path

import pytest

from gfcr_jax.reporting._diagnosis import Diagnosis, diagnose
from gfcr_jax.reporting._faults import CHECKS
from tests.reporting.logs import DISTILLED, SUPERVISED, rows

SOLVED = {
    "reward": 1.0,
    "accuracy": 1.0,
    "entropy": 0.001,
    "groups/informative": 0,
    "rollouts/repeated": 56,
    "tokens/trained": 0,
}


def names(metrics):
    return [finding.name for finding in diagnose(metrics)]


def solved_after(start, steps):
    return rows(
        steps,
        lambda step: SOLVED if step > start else {},
        lambda step: {"accuracy": 1.0 if step > start else 0.5},
    )


def test_converging_is_no_fault_until_most_of_the_run_comes_after_it():
    assert names(solved_after(100, 400)) == []
    (finding,) = diagnose(solved_after(100, 800))
    assert (finding.name, finding.first_step, finding.last_step) == ("saturation", 700, 800)


@pytest.mark.parametrize(("gain", "expected"), [(0.0, ["length_inflation"]), (0.3, [])])
def test_longer_answers_are_a_fault_unless_more_often_right(gain, expected):
    def held_out(step):
        return {"mean_length": 10 + step / 5, "accuracy": 0.5 + gain * step / 100}

    assert names(rows(100, held_out=held_out)) == expected


def test_without_held_out_prompts_the_sampled_answers_show_inflation():
    assert names(rows(100, lambda step: {"completions/mean_length": 10 + step})) == ["length_inflation"]


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1), (0, 10)])
@pytest.mark.parametrize(("greedy", "expected"), [(0.2, ["suspected_reward_hacking"]), (0.9, [])])
def test_memorising_is_suspect_but_catching_up_with_greedy_answers_is_not(greedy, expected, wrong, right):
    def rising(step):
        accuracy = 0.2 + 0.007 * step
        return {"accuracy": accuracy, "reward": wrong + (right - wrong) * accuracy}

    assert names(rows(100, rising, lambda step: {"accuracy": greedy})) == expected


@pytest.mark.parametrize(
    ("changes", "name", "stage"),
    [
        ({"rewards/unscored": 10}, "noisy_verifier", "Filter"),
        ({"decode/occupancy": 0.05}, "wasted_compute", "Generate"),
        ({"stale/tokens": 300, "stale/logp_difference": 1, "stale/mean_age": 2}, "stale_replay", "Generate"),
    ],
)
def test_a_faults_second_cause(changes, name, stage):
    (finding,) = diagnose(rows(10, lambda step: changes))
    assert (finding.name, finding.stage) == (name, stage)


@pytest.mark.parametrize(("held_out_gain", "expected"), [(0.6, []), (0, ["suspected_reward_hacking"])])
def test_a_graded_reward_that_is_never_correct_stands_in_for_accuracy(held_out_gain, expected):
    def held_out(step):
        return {
            "accuracy": 0,
            "reward": 0.2 + held_out_gain * step / 100,
            "mean_length": 10 + held_out_gain * step,
        }

    assert names(rows(100, lambda step: {"accuracy": 0, "reward": 0.2 + 0.006 * step}, held_out)) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"rewards/code/crashes": 30, "rewards/code/timeouts": 10},  # wrong programs
        {"accuracy": 0.45, "rollouts/judged": 128, "rollouts/repeated": 112},  # yes or no, 16 times a group
    ],
)
def test_a_tasks_nature_is_no_fault(changes):
    assert names(rows(30, lambda step: changes)) == []


def test_a_run_whose_rewards_all_fail_is_not_taken_for_one_with_no_reward():
    unscored = {"rewards/unscored": 64, "rollouts/generated": 64, "tokens/supervised": 0}
    assert names(rows(10, usual=unscored)) == ["noisy_verifier"]


def test_lines_without_figures_give_no_finding():
    assert names({"step": step} for step in range(100)) == []


def test_memory_does_not_grow_with_the_run():
    def size(steps):
        diagnosis = Diagnosis()
        for row in rows(steps, held_out=lambda step: {"accuracy": 0.5}):
            diagnosis.add(row)
        return len(pickle.dumps(diagnosis))

    assert size(6000) < 1.2 * size(1260)


def test_every_check_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text().partition("## The report")[2]
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(CHECKS)


@pytest.mark.parametrize("usual", [SUPERVISED, DISTILLED])
def test_a_run_with_no_reward_may_truncate_idle_and_lengthen_its_answers(usual):
    def held_out(step):
        return {"accuracy": 0, "reward": 0, "mean_length": 10 + step}

    assert names(rows(100, lambda step: {"decode/occupancy": 0.01}, held_out, usual)) == []


@pytest.mark.parametrize(("usual", "expected"), [(SUPERVISED, []), (DISTILLED, ["sampler_drift"])])
def test_with_no_reward_drift_is_a_fault_only_if_the_run_samples(usual, expected):
    drift = {"sampling/sampling_logp_difference/mean": 1}
    assert names(rows(10, lambda step: drift, usual=usual)) == expected
