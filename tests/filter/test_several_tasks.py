"""A row's outcome comes from its own task's function, and never from a format reward."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import UserError, quickstart
from gfcr_jax.rewards._reward import Grade, Verdict
from gfcr_jax.training._job import Job
from tests.support import ListRows, applied, finished_pool, make_host, make_spec, small_config

ROWS = [
    {"prompt": "p0", "answer": "1", "task": "sums", "value": 1.0},
    {"prompt": "p1", "answer": None, "task": "sums", "value": None},  # its gold is unusable
    {"prompt": "p2", "answer": None, "task": "programs", "value": 1.0},
    {"prompt": "p3", "answer": None, "task": "programs", "value": 0.0},
    {"prompt": "p4", "answer": None, "task": "programs", "value": None},
]
OUTCOMES = [1, math.nan, 1, 0, math.nan]


def only(name, constant=None):
    def reward(completions, task, value, **columns):
        return [(constant or each) if kind == name else None for kind, each in zip(task, value, strict=True)]

    reward.__name__ = name
    return reward


def well_formed(completions, **columns):
    return [1.0] * len(completions)


def show_data(verifier, rows):
    verifier.check(make_host(ListRows(rows), prompt_sets=lambda: [ListRows(rows)]))


def outcomes(verifier, prompt_ids, rows=ROWS):
    spec = make_spec(prompts=len(rows), groups=len(prompt_ids), size=2)
    _, pool, _ = applied(verifier, finished_pool(spec, prompt_ids=prompt_ids), spec, rows=rows)
    assert not pool.failed
    assert (pool.correct == (pool.outcome >= 1)).all()
    return pool.outcome[:, 0]


@pytest.mark.parametrize(
    "functions",
    [
        [only("sums"), only("programs"), well_formed],
        [only("sums"), well_formed, only("programs")],
        [only("programs"), only("programs", 1.0), only("sums"), only("sums", 1.0)],
    ],
    ids=["format last", "format between", "a format for each task"],
)
@pytest.mark.parametrize("prompt_ids", [[0, 1, 2, 3, 4], [2, 3, 4], [1, 0], [1, 4]])
def test_each_row_is_judged_by_its_own_task_whatever_else_is_in_the_batch(functions, prompt_ids):
    verifier = gfcr.filter.reward(functions)
    show_data(verifier, ROWS)
    np.testing.assert_equal(outcomes(verifier, prompt_ids), [OUTCOMES[index] for index in prompt_ids])


def test_no_function_is_tried_on_other_rows_when_the_rollouts_show_the_tasks():
    seen = []

    def counted(completions, **columns):
        seen.extend(completions)
        return [1.0] * len(completions)

    verifier = gfcr.filter.reward([only("sums"), only("programs"), counted])
    show_data(verifier, ROWS)
    outcomes(verifier, [0, 1, 2])
    np.testing.assert_equal(outcomes(verifier, [3, 4]), [0, math.nan])
    assert len(seen) == 10


def test_data_that_cannot_show_the_tasks_decides_nothing_until_the_user_says(caplog):
    functions = [only("sums"), only("programs"), well_formed]
    verifier = gfcr.filter.reward(functions)
    show_data(verifier, ROWS[2:])
    np.testing.assert_equal(outcomes(verifier, [2, 3, 4]), [math.nan] * 3)
    assert "num_tasks" in caplog.text
    np.testing.assert_equal(outcomes(gfcr.filter.reward(functions, num_tasks=2), [2, 3, 4]), OUTCOMES[2:])
    with pytest.raises(UserError, match="num_tasks is 4"):
        gfcr.filter.reward(functions, num_tasks=4)


@pytest.mark.parametrize(
    "shaping", [well_formed, gfcr.filter.jax_reward(lambda prompt_lengths: prompt_lengths)]
)
def test_rewards_on_the_device_judge_tasks_too(shaping):
    def on_device(values):
        return gfcr.filter.jax_reward(lambda prompt_ids: jnp.array(values)[prompt_ids[:, 0]])

    nan = math.nan
    verifier = gfcr.filter.reward(
        [on_device([1, nan, nan, nan, nan]), shaping, on_device([nan, nan, 1, 0, nan])]
    )
    np.testing.assert_equal(outcomes(verifier, [0, 1, 2, 3, 4]), OUTCOMES)


class Programs(gfcr.rewards.code().__class__):
    """The code reward's choice of rows, with no sandbox."""

    def __init__(self):
        self.__name__ = "code"

    def grade(self, batch):
        return [Verdict(row["passes"], Grade.SCORED) for row in batch.rows]


def test_a_row_with_tests_is_judged_by_them_and_not_by_its_answer_or_its_format():
    rows = [
        {"prompt": "p0", "answer": "7", "passes": None},
        {"prompt": "p1", "answer": "7", "passes": 1.0},
        {"prompt": "p2", "answer": None, "passes": 0.0},
    ]

    def fenced(completions, passes, **columns):
        return [None if each is None else 1.0 for each in passes]

    assert outcomes(gfcr.filter.reward(["math", fenced, Programs()]), [0, 1, 2], rows).tolist() == [0, 1, 0]
    assert outcomes(gfcr.filter.reward(["math", fenced, Programs()]), [0, 2], rows).tolist() == [0, 0]


def test_a_task_whose_answers_maths_can_read_must_come_first_and_is_told_so(caplog):
    rows = [row | {"answer": "7"} for row in ROWS]
    assert outcomes(gfcr.filter.reward([only("programs"), "math"]), [0, 2], rows).tolist() == [0, 1]
    assert not caplog.text
    outcomes(gfcr.filter.reward(["math", only("programs")]), [0, 2], rows)
    assert "list it before math" in caplog.text


def test_a_vote_stands_in_only_for_rows_that_no_other_task_judges():
    options = {"num_tasks": 2, "without_gold": gfcr.filter.majority_vote(), "final_answer": lambda text: text}
    verifier = gfcr.filter.reward([only("sums"), only("programs")], **options)
    np.testing.assert_equal(outcomes(verifier, [1, 3]), [1, 0])


@pytest.mark.parametrize("gold", ["SELECT count(*) FROM singer", "def add(a, b): return a + b", "print(1)"])
def test_maths_leaves_another_tasks_reference_solution_alone(gold):
    assert gfcr.rewards.math()(completions=["#### 1"], answer=[gold]) == [None]


SUMS = quickstart.problems("train", 8)
PROGRAMS = [
    {"prompt": row["prompt"], "test_list": ["assert f() == 1"]} for row in quickstart.problems("eval", 8)
]


def checked(reward, train, held_out):
    job = Job(small_config(reward=reward, data__train=train, data__eval=held_out))
    if train:
        job.training_set()
    return job.evaluation_sets()


@pytest.mark.parametrize("train", [{"sums": SUMS[:4], "programs": PROGRAMS[:4]}, None])
@pytest.mark.parametrize("held_out", [SUMS[4:], PROGRAMS[4:]])
def test_an_evaluation_set_may_hold_one_built_in_tasks_columns(train, held_out, caplog):
    assert len(checked(["math", "code", well_formed], train, held_out)["eval"]) == 4
    assert "cannot score" not in caplog.text


def test_an_evaluation_set_may_lack_the_column_that_another_tasks_function_names():
    def programs(completions, test_list, **columns):
        return [tests and 1.0 for tests in test_list]

    assert checked(["math", programs], SUMS[:4] + PROGRAMS[:4], {"a": SUMS[4:], "b": PROGRAMS[4:]})


def test_an_evaluation_alone_gives_none_in_the_other_tasks_columns():
    def programs(completions, **columns):
        return [tests and 1.0 for tests in columns["test_list"]]

    job = Job(small_config(reward=["math", programs], data__train=SUMS[:4] + PROGRAMS, data__eval=SUMS[4:]))
    rows, spec = job.evaluation_sets()["eval"].rows([0]), make_spec(prompts=1, groups=1, size=2)
    _, pool, metrics = applied(job.recipe.chain.verifier.transform, finished_pool(spec), spec, rows=rows)
    assert not pool.failed
    assert np.isnan([metrics["math/mean"], metrics["programs/mean"]]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("reward", "message"),
    [(["math", "code"], "No reward can score"), (["math", well_formed], "cannot score 4 of 4")],
)
def test_an_evaluation_set_that_no_task_can_score_is_refused(reward, message):
    with pytest.raises(UserError, match=message):
        checked(reward, SUMS[:4] + PROGRAMS[:4], [row["prompt"] for row in SUMS[4:]])
