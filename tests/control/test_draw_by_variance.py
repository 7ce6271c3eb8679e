import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Candidates, History, Pool
from gfcr_jax.testing import ScriptedRun
from tests.support import make_context, make_spec

SPEC = make_spec(prompts=6, groups=4, size=8)
DRAWS = 8000


def draws(share, limit, correct, samples):
    """[DRAWS, prompts] Which prompts each of many independent rounds recalls."""
    ids, zeros = jnp.arange(6), jnp.zeros(6, jnp.int32)
    offered = Candidates(ids, ids >= 0, zeros + 0.0, zeros + 8, jnp.int32(limit), zeros, zeros)
    history = History(jnp.array(samples), jnp.array(correct), zeros + 0.0)
    context = make_context(SPEC)

    def draw(key):
        pool = Pool.empty(SPEC).replace(candidates=offered)
        this_round = dataclasses.replace(context, history=history, key=key)
        pool = gfcr.control.draw_by_variance(share).apply((), pool, this_round)[1]
        return pool.by_prompt(jnp.zeros(6, bool), pool.recalled, True)

    return np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), DRAWS)))


@pytest.mark.parametrize("count", [1, 2])
def test_prompts_are_drawn_in_proportion_to_their_variance_without_replacement(count):
    drawn = draws(0.5, 2 * count, correct=[0, 1, 4, 3, 8, 0], samples=[8, 8, 8, 4, 8, 0])
    weights = np.array([0, 7, 16, 12, 0, 16])  # 64 p (1 - p); the last prompt has not run
    expected = np.zeros(6)
    for order in map(list, itertools.permutations(range(6), count)):
        left = weights.sum() - np.cumsum([0, *weights[order]])[:-1]
        expected[order] += np.prod(weights[order] / left)
    assert (drawn.sum(axis=1) == count).all() and not drawn[:, [0, 4]].any()
    np.testing.assert_allclose(drawn.mean(axis=0), expected, atol=0.02)


def test_a_round_that_admits_one_prompt_keeps_the_share_on_average():
    assert draws(0.3, 1, correct=[4] * 6, samples=[8] * 6).sum() / DRAWS == pytest.approx(0.3, abs=0.02)


def test_the_data_fills_the_batch_in_turn_when_no_prompt_varies():
    run = ScriptedRun(gfcr.control.draw_by_variance(1.0), outcomes=[[1, 1], [0, 0]] * 3, groups=2)
    batches = [run.step()[0] for _ in range(6)]
    assert [batch.recalled.sum() for batch in batches] == [2, 2, 2, 0, 0, 0]
    for epoch in (batches[:3], batches[3:]):
        assert sorted(np.concatenate([batch.prompt_id for batch in epoch])) == list(range(6))


def test_a_share_over_1_is_refused():
    with pytest.raises(gfcr.UserError, match="share must be between 0 and 1, not 50"):
        gfcr.control.draw_by_variance(50)
