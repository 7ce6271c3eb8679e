"""Budgets, temperatures, thinking or not, and early exit."""

import dataclasses
import re

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import control
from gfcr_jax.control._early_exit import _FINISHED_ANSWER
from gfcr_jax.core import Origin, Status
from gfcr_jax.testing import RIGHT, ScriptedRun
from tests.support import (
    applied,
    coin,
    finished_pool,
    known,
    make_spec,
    recipe_run,
    running_pool,
    scripted,
    with_tokens,
)

SYNC, REWARD = gfcr.generate.sync(), gfcr.filter.reward(scripted)


@pytest.mark.slow
def test_train_long_think_short_lowers_the_budget_and_pays_most_at_half_of_it():
    lengths = jnp.array([2, 4, 6, 12])
    run = recipe_run(
        "train_long_think_short",
        outcomes=coin(lambda _: 0),
        lengths=lambda _, step: lengths,
        group_size=4,
        max_new_tokens=12,
        keys={"steps": 3},
    )
    batches = [run.step()[0] for _ in range(3)]
    assert [batch.length[0].tolist() for batch in batches] == [[2, 4, 6, 12], [2, 4, 6, 8], [2, 4, 4, 4]]
    triangles = [[1 / 3, 2 / 3, 1, 0], [0.5, 1, 0.5, 0], [1, 0, 0, 0]]
    np.testing.assert_allclose([batch.reward[0] for batch in batches], 0.1 * np.array(triangles), atol=1e-7)


@pytest.mark.slow
def test_a_carried_group_keeps_the_budget_that_it_was_admitted_with():
    budget = control.scheduled_budget(lambda done: jnp.where(done == 0, 8, 2))
    run = ScriptedRun(
        budget,
        gfcr.generate.april(),
        REWARD,
        outcomes=coin(lambda _: 1),
        lengths=lambda pool, step: jnp.where(pool.serial[:, None] == 0, 1, 3),
        groups=1,
    )
    lengths = [int(run.step()[0].length[0, 0]) for _ in range(3)]
    assert lengths == [1, 3, 2]


def test_budgets_and_temperatures_follow_each_prompts_history():
    spec = make_spec(prompts=4, groups=4, tokens=64)
    history, pool = known([8, 8, 8, 0], [8, 2, 0, 0], [2.0, 10.25, 0, 0]), running_pool(spec, range(4), 0.7)
    budgeted = applied(control.prompt_budget(min_tokens=8), pool, spec, history=history)[1]
    assert budgeted.budget[:, 0].tolist() == [8, 21, 64, 64]
    tempered = applied(control.prompt_temperature(unsolved=1.4, solved=0.6), pool, spec, history=history)[1]
    np.testing.assert_allclose(tempered.temperature, [0.6, 1.2, 1.4, 0.7], rtol=1e-6)


@pytest.mark.slow
def test_adaptthink_steers_half_and_rewards_skipping_only_where_it_costs_nothing():
    @gfcr.filter.jax_reward
    def second_token(completion_ids):
        return completion_ids[:, 1] == RIGHT

    run = ScriptedRun(
        control.think_or_not("7", "9"),
        SYNC,
        gfcr.filter.reward(second_token),
        gfcr.filter.thinking_advantage("9"),
        outcomes=lambda pool, step: (
            ((pool.prompt_id[:, None] == 0) | (pool.tokens[..., 0] == 7)) & (step == 1)
        ),
        prompts=2,
    )
    batch, metrics = run.step()
    easy, hard = np.argsort(batch.prompt_id)
    assert batch.tokens[easy, :, 0].tolist() == [9, 7, 9, 7]
    assert batch.origin[easy, 0, :2].tolist() == [Origin.STEERED, Origin.SAMPLED]
    np.testing.assert_allclose(batch.behaviour_logprobs[..., 0], np.log(0.5))
    np.testing.assert_allclose(batch.advantage[[easy, hard], :2, 0], [[0.05, 0], [-0.95, 0]])
    assert metrics["tokens/generated"] == 16
    np.testing.assert_allclose(run.step()[0].advantage[:, :2, 0], [[-0.95, -1]] * 2)  # the reference stays


def test_repetition_is_a_short_period_over_the_whole_span():
    stop = control.stop_repetition(span=6, max_period=3, every=1)
    spec = make_spec(stop, groups=1, size=5)
    texts = [[5, 1, 2, 3, 1, 2, 3], [4] * 6, [4] * 5, [1, 2, 3, 4, 1, 2, 3, 4], [1, 1, 1, 1, 1, 2]]
    pool = with_tokens(running_pool(spec, [0]), [texts])
    pool = applied(stop, pool, spec)[1]
    assert (pool.status[0] == Status.TRUNCATED).tolist() == [1, 1, 0, 0, 0]
    ended = pool.replace(group_status=pool.group_status + 1, valid=pool.length > 0)
    assert applied(gfcr.filter.overlong_penalty(), ended, spec)[1].reward[0, :3].tolist() == [-1, -1, 0]


@pytest.mark.slow
def test_two_early_exits_of_one_kind_both_check():
    never, always = (control.stop_at_answer(pattern, every=2) for pattern in ("x", "1"))
    parts = never, dataclasses.replace(always, name="second"), SYNC, REWARD
    assert (
        ScriptedRun(*parts, outcomes=coin(lambda _: 1), lengths=lambda _, step: 7).step()[0].length.max() == 2
    )


def test_what_could_have_no_effect_is_refused():
    with pytest.raises(gfcr.UserError, match="move 'prompt_temperature' before 'sync'"):
        gfcr.chain(SYNC, control.prompt_temperature())
    with pytest.raises(gfcr.UserError, match="could stop nothing before token 128"):
        control.stop_repetition().init(make_spec(tokens=100))
    with pytest.raises(gfcr.UserError, match="whole numbers"):
        make_spec(control.grow_groups(4, 16 / 2))


def test_a_budget_leaves_room_after_a_prefix():
    spec = make_spec(tokens=16)
    pool = running_pool(spec, [0]).extend(jnp.array([[True], [False]]), jnp.arange(12), 12)
    pool = applied(control.scheduled_budget(lambda _: 8), pool, spec)[1]
    assert (pool.length[0, 0], pool.budget[0, 0], (pool.origin[0, 0] == Origin.FORCED).sum()) == (6, 8, 6)


def test_adaptthink_counts_other_rewards_relative_to_the_group():
    spec = make_spec(groups=1, size=2)
    pool = finished_pool(spec, [[1, 1]])
    pool = applied(gfcr.filter.thinking_advantage("9"), pool.replace(reward=jnp.array([[1.0, 6]])), spec)[1]
    assert pool.advantage[0, :, 0].tolist() == [-2.5, 2.5]


@pytest.mark.parametrize(
    ("text", "finished"),
    [
        (r"so \boxed{\frac{1}{2}}", True),
        (r"so \boxed{\frac{1}{2}", False),
        (r"put it in \boxed{}", False),
        ("#### 42\n", True),
        ("#### 42", False),
        ("Final answer: -1,200\n", True),
        ("#### Step\n", False),
    ],
)
def test_an_answer_is_finished_only_once_it_is_closed(text, finished):
    assert bool(re.search(_FINISHED_ANSWER, text)) == finished


@pytest.mark.parametrize(
    ("stop", "lengths"),
    [
        (control.stop_repetition(4, max_period=1, every=3), [6, 6]),
        (control.stop_at_answer("1 1 1", every=2), [4, 20]),
        (
            control.stop_when(
                lambda completions: [len(text) >= 9 and "2" in text for text in completions], every=1
            ),
            [20, 5],
        ),
    ],
)
@pytest.mark.slow
def test_an_early_exit_saves_the_rest_of_the_tokens(stop, lengths):
    run = ScriptedRun(
        stop,
        SYNC,
        REWARD,
        outcomes=lambda *_: jnp.array([True, False]),
        lengths=lambda _, step: 20,
        group_size=2,
        max_new_tokens=24,
    )
    batch, metrics = run.step()
    assert batch.length.tolist() == [lengths] * 2
    assert (metrics["tokens/generated"], metrics["rounds"], metrics["accuracy"]) == (2 * sum(lengths), 1, 0.5)
