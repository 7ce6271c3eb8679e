"""What evaluation reports when rows repeat, and when rollouts have no score."""

import numpy as np
import pytest
import scipy.stats

import gfcr_jax as gfcr
from gfcr_jax import data
from gfcr_jax.training._evaluator import Results, evaluation_metrics
from gfcr_jax.training._problems import first_rows, problem_numbers
from gfcr_jax.training._scores import summarise
from tests import stop_support


def results(correct=None, reward=None, problem=None):
    reward = np.array(correct if reward is None else reward, float)[:, None]
    return Results(reward == 1, np.isnan(reward), reward, np.ones_like(reward), None, problem)


def test_copies_give_the_standard_error_of_their_problems_means():
    correct = np.random.default_rng(0).random((7, 5)) < np.linspace(0, 1, 5)
    figures = summarise(results(correct.ravel(), problem=np.tile(np.arange(5), 7)), None)
    assert figures["accuracy/stderr"] == pytest.approx(scipy.stats.sem(correct.mean(axis=0)))
    assert (figures["prompts"], figures["distinct_prompts"]) == (35, 5)


def test_copies_of_a_single_problem_give_no_standard_error():
    assert "accuracy/stderr" not in summarise(results([1, 0, 1], problem=np.zeros(3, int)), None)


def test_a_problem_is_a_prompt_with_its_answer_or_with_all_that_an_environment_reads(tmp_path):
    cells = [("a", "1", 0), ("b", "1", 0), ("a", "1", 1), ("a", "2", 0), ("a", "1", 0)]
    rows = [{"prompt": p, "answer": a, "seed": seed, "id": i} for i, (p, a, seed) in enumerate(cells)]
    prompts = data.load_prompts(
        rows, stop_support.characters(tmp_path), max_prompt_tokens=9, duplicates="keep"
    )
    assert problem_numbers(prompts, has_environment=False).tolist() == [0, 1, 0, 2, 0]
    assert problem_numbers(prompts, has_environment=True).tolist() == [0, 1, 2, 3, 0]


def test_a_limit_takes_every_problem_once_before_any_twice():
    assert first_rows(np.repeat(np.arange(3), 3), 4).tolist() == [0, 1, 3, 6]
    assert first_rows(np.arange(9), 4).tolist() == [0, 1, 2, 3]


def test_a_set_with_no_scores_has_no_reward_and_does_not_lower_the_others():
    some, none = results(reward=[-2, np.nan, -4]), results(reward=[np.nan])
    metrics = evaluation_metrics({"some": some, "none": none})
    assert metrics["eval/reward"] == metrics["eval/some/reward"] == -3
    assert "eval/none/reward" not in metrics and metrics["eval/none/unscored_fraction"] == 1
    assert "eval/reward" not in evaluation_metrics({"none": none})


def test_evaluate_sees_through_copies_that_follow_one_another(tmp_path):
    config = stop_support.word_config(tmp_path, list("abcde"))
    config.data.eval = [{"prompt": word, "copy": copy} for word in "abcde" for copy in range(8)]
    config.reward = lambda prompts, **columns: [float(prompt in "de") for prompt in prompts]
    config.eval.max_prompts = 10
    expected = {"prompts": 10, "distinct_prompts": 5, "unscored": 0, "accuracy": 0.4}
    expected["accuracy/stderr"] = scipy.stats.sem([0, 0, 0, 1, 1])
    assert gfcr.evaluate(config, samples=0)["eval"] == pytest.approx(expected)
