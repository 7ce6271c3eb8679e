import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from tests.support import finished_pool, make_context, make_spec, numbers

SPEC = make_spec(groups=1)


def score(*parts, rows=None, prompt_id=0):
    whole, context = gfcr.chain(*parts), make_context(SPEC, rows=rows)
    whole.check(context.host)
    pool = finished_pool(SPEC, prompt_ids=[prompt_id], lengths=[[1, 2, 3, 4]])
    pool = pool.replace(tokens=pool.tokens + 7)
    _, pool, metrics = jax.jit(lambda pool: whole.apply(whole.init(SPEC), pool, context))(pool)
    return pool, numbers(metrics), context.host.errors


def returning(*values):
    def fixed(completions, **columns):
        return list(values)

    return fixed


@pytest.mark.parametrize("missing", [None, float("nan"), float("inf")])
@pytest.mark.parametrize("on_device", [False, True])
def test_an_unscored_rollout_leaves_the_baseline_alone(missing, on_device):
    values = [1, missing, 0, 1]
    function = gfcr.filter.jax_reward(lambda: np.array(values, float)) if on_device else returning(*values)
    pool, metrics, _ = score(gfcr.filter.reward(function), gfcr.filter.group_advantage("dr_grpo"))
    np.testing.assert_allclose(pool.advantage[0, :, 0], [1 / 3, 0, -2 / 3, 1 / 3], atol=1e-6)
    assert (pool.weight[0].tolist(), metrics["rewards/unscored"]) == ([1, 0, 1, 1], 1)
    assert np.isfinite(pool.reward).all()


def test_host_and_device_rewards_are_weighed_and_the_first_decides_correctness():
    @gfcr.filter.jax_reward
    def length(completion_lengths):
        return completion_lengths

    pool, metrics, _ = score(gfcr.filter.reward([length, returning(1, None, 5, 0)], [0.5, 2], correct_at=3))
    assert pool.reward[0].tolist() == [2.5, 1, 11.5, 2]
    assert pool.correct[0].tolist() == [False, False, True, True]
    assert (metrics["rewards/length/mean"], metrics["rewards/fixed/mean"]) == (2.5, 2)


def test_a_function_gets_text_ids_and_columns_by_keyword():
    seen = {}

    def spy(prompts, completions, completion_ids, answer, **rest):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, answer=answer)
        return [0] * len(prompts)

    score(gfcr.filter.reward(spy), prompt_id=5)
    assert (seen["prompts"], seen["answer"]) == (["p5"] * 4, ["5"] * 4)
    assert (seen["completions"][:2], seen["ids"][:2]) == (["7", "7 7"], [[7], [7, 7]])


def test_a_jax_reward_gets_prompts_and_numeric_columns():
    @gfcr.filter.jax_reward
    def mixed(prompt_ids, prompt_lengths, completion_ids, answer):
        return 1000 * answer + 100 * prompt_lengths + prompt_ids.sum(1) + completion_ids.sum(1)

    assert score(gfcr.filter.reward(mixed), prompt_id=5)[0].reward[0].tolist() == [5215, 5222, 5229, 5236]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda gold: gold, "nor a column"),
        (lambda prompt: prompt, "does not hold numbers"),
        (lambda completion_ids: jnp.ones(3), "one value a completion"),
    ],
)
def test_a_wrong_jax_reward_is_explained(function, message):
    with pytest.raises(gfcr.UserError, match=message):
        score(gfcr.filter.reward(gfcr.filter.jax_reward(function)))


def test_an_exception_becomes_a_flag_and_leaves_the_rollouts_unscored():
    pool, _, errors = score(gfcr.filter.reward(lambda completions, **columns: 1 / 0))
    assert pool.failed
    assert not pool.scored.any()
    assert "ZeroDivisionError" in str(errors[0])


def test_weights_must_match_and_a_configured_reward_passes_through():
    with pytest.raises(gfcr.UserError, match="2 reward functions"):
        gfcr.filter.reward(["math", returning()], weights=[1.0])
    with pytest.raises(gfcr.UserError, match="as many numbers"):
        gfcr.filter.reward("math", weights=[float("nan")])
    configured = gfcr.filter.reward("math", correct_at=0.5)
    assert gfcr.filter.reward(configured) is configured
    with pytest.raises(gfcr.UserError, match="one call"):
        gfcr.filter.reward(configured, correct_at=2)
