import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Status
from gfcr_jax.testing import ScriptedRun, by_prompt
from tests.support import finished_pool, make_context, make_spec


def apply(transform, scores, **options):
    spec = make_spec(size=len(scores[0]), tokens=options.pop("tokens", 8))
    return transform.apply((), finished_pool(spec, scores, **options), make_context(spec))[1]


@pytest.mark.parametrize(
    ("options", "first", "others"),
    [
        ({}, 1.499997, -0.499999),
        ({"epsilon": 1e-4}, 1.499700, -0.499900),
        ({"estimator": "dr_grpo"}, 0.75, -0.25),
        ({"estimator": "rloo"}, 1.0, -0.333333),
    ],
)
def test_worked_advantages_fill_each_rollouts_own_tokens(options, first, others):
    pool = apply(gfcr.filter.group_advantage(**options), [[1, 0, 0, 0]], lengths=[[2, 1, 1, 1]])
    np.testing.assert_allclose(
        pool.advantage[0, :, :3], [[first, first, 0], *[[others, 0, 0]] * 3], atol=1e-6
    )


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("scores", [[0.7] * 7, [0.1] * 8, [1.0], [None, 1.0], [None, None]])
def test_flat_groups_get_exactly_zero_and_are_filtered(estimator, scores):
    assert not apply(gfcr.filter.group_advantage(estimator), [scores]).advantage.any()
    assert not apply(gfcr.control.drop_flat(), [scores]).finished.any()


def test_dynamic_sampling_looks_at_outcomes_not_shaped_rewards():
    spec = make_spec(tokens=10)
    pool = finished_pool(spec, [[1, 1, 1, 1], [1, 0, 0, 0]], lengths=[[1, 9, 10, 3], [1, 1, 1, 1]])
    both = gfcr.chain(gfcr.filter.overlong_penalty(), gfcr.control.drop_flat())
    _, pool, metrics = both.apply(both.init(spec), pool, make_context(spec))
    assert pool.finished.tolist() == [False, True]
    assert metrics["groups/dropped/drop_flat"] == 1


def test_the_overlong_penalty_matches_dapos_numbers():
    pool = apply(gfcr.filter.overlong_penalty(), [[1] * 4], tokens=20480, lengths=[[9, 16384, 18432, 20480]])
    np.testing.assert_allclose(pool.reward[0], [1, 1, 0.5, 0], atol=1e-6)


def test_a_masked_truncated_rollout_stays_in_the_baseline():
    spec = make_spec(size=2)
    pool = finished_pool(spec, [[1, 0]])
    pool = pool.replace(status=pool.status.at[0, 1].set(Status.TRUNCATED))
    both = gfcr.chain(gfcr.filter.mask_truncated(), gfcr.filter.group_advantage("dr_grpo"))
    pool = both.apply(both.init(spec), pool, make_context(spec))[1]
    assert (pool.weight[0].tolist(), pool.advantage[0, 0, 0]) == ([1, 0], 0.5)


def test_best_and_worst_takes_the_likeliest_of_equal_rewards():
    spec = make_spec(groups=1)
    pool = finished_pool(spec, [[0, 1, 0, 1]], lengths=[2, 2, 4, 1])
    # The sums are -2, -0.6, -0.4 and -0.5. What lies past a rollout's end does not count.
    by_token = np.array([-1, -0.3, -0.1, -0.5])[None, :, None]
    pool = pool.replace(behaviour_logprobs=np.broadcast_to(by_token, pool.tokens.shape))
    _, pool, _ = gfcr.filter.best_and_worst().apply((), pool, make_context(spec))
    assert pool.advantage[0, :, 0].tolist() == [0, 0, -0.25, 0.5]
    assert pool.weight.tolist() == [[0, 0, 1, 1]]


def test_gdpo_agrees_with_numpy_under_weights_missing_values_and_a_flat_function():
    values = np.array([[[1, 0, 0, 1], [0, 0, 0, 1]], [[5, np.nan, 70, 20], [3, 3, 3, 3]]])

    def function(index):
        return lambda prompts, **columns: np.concatenate([values[index, int(p[1])] for p in prompts[::4]])

    reward = gfcr.filter.reward([function(0), function(1)], weights=[1, 0.5], num_tasks=1)
    run = ScriptedRun(
        reward, gfcr.filter.decoupled_advantage(reward), outcomes=np.ones((2, 4)), own_reward=True
    )
    batch, _ = run.step()
    each = (values - np.nanmean(values, -1, keepdims=True)) / (
        np.nanstd(values, -1, ddof=1, keepdims=True) + 1e-4
    )
    total = each[0] + 0.5 * np.nan_to_num(each[1])
    expected = (total - total.mean()) / (total.std(ddof=1) + 1e-4)
    np.testing.assert_allclose(batch.advantage[np.argsort(batch.prompt_id), :, 0], expected, atol=1e-4)


def test_maxrl_keeps_its_sign_and_size_when_a_penalty_brings_the_mean_to_zero_or_below():
    batch, _ = ScriptedRun(gfcr.filter.group_advantage("maxrl"), outcomes=[[1, -1], [0, -1]]).step()
    assert by_prompt(batch, batch.advantage) == {0: [1, -1], 1: [1, -1]}


def test_not_thinking_wins_ties_and_near_ties_on_the_first_token_alone():
    parts = gfcr.control.think_or_not(), gfcr.filter.mode_advantage(weight=0.5)
    batch, _ = ScriptedRun(*parts, outcomes=[[1, 1, 1, 1], [0.5, 0.6, 0.5, 0.6], [0, 0.3, 0, 0.3]]).step()
    direct, thinking = [0.5, -0.5] * 2, [-0.5, 0.5] * 2
    assert by_prompt(batch, batch.advantage[..., 0]) == {0: direct, 1: direct, 2: thinking}
    assert not batch.advantage[..., 1:].any()
