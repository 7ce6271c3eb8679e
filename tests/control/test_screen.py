import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import control
from gfcr_jax.control._screen import _first_rollout, _targets
from gfcr_jax.testing import ScriptedRun
from tests.support import applied, coin, finished_pool, make_spec


def test_speed_rl_screens_new_prompts_in_the_passes_that_grow_earlier_ones():
    def note_sizes(state, pool, context):
        both = [(pool.running & (pool.wanted == size)).any() for size in (2, 6)]
        return state, pool, {"shared": 1 * (both[0] & both[1])}

    watch = gfcr.Transform(name="watch", phase="prepare", apply=note_sizes)
    parts = control.initial_size(2), watch, gfcr.generate.april(4, round_size=2), control.screen_mixed()
    table = [[1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]]
    run = ScriptedRun(*parts, outcomes=table, prompts=90, groups=2)
    batches, steps = zip(*(run.step() for _ in range(4)), strict=True)
    for batch in batches:
        assert (batch.prompt_id % 3).tolist() == [1, 1]
        assert batch.outcome.tolist() == [table[1]] * 2 and (batch.weight == 1).all()
    assert sum(each["watch/shared"] for each in steps) > 0
    dropped = sum(each["groups/dropped/screen_mixed"] for each in steps)
    assert dropped > 0 and sum(each["tokens/dropped"] for each in steps) == dropped * 2 * 3


def test_groups_of_two_cannot_be_screened_for_a_mix():
    with pytest.raises(gfcr.UserError, match="group_size of 3 or more"):
        ScriptedRun(control.screen_mixed(), outcomes=[[1, 0]])


def test_a_groups_worth_is_highest_for_a_rare_success_and_ignores_the_scale():
    scores = [[0, 0, 1, 0], [1, 1, 0, 1], [1, 1, 1, 1], [-5, 15, -5, None], [None] * 4]
    pool = finished_pool(make_spec(groups=5), scores)
    np.testing.assert_allclose(_targets(pool), [[0.75, 1], [0.25, 1], [0, 0], [2 / 3, 1], [0, 0]], atol=1e-6)


def test_the_features_are_the_first_rollouts_and_are_kept_apart_by_its_verdict():
    pool = finished_pool(make_spec(), [[1, 0, 0, 0], [0, 1, 1, 1]], lengths=2)
    pool = pool.replace(
        behaviour_logprobs=jnp.full_like(pool.behaviour_logprobs, -9).at[:, 0, :2].set(np.log([0.5, 0.8]))
    )
    expected = [1, 0.4, 0.4**8, 0.5, 0.4**0.5, np.log(2)]
    np.testing.assert_allclose(_first_rollout(pool), [expected + [0] * 6, [0] * 6 + expected], atol=1e-6)


def test_of_equally_promising_groups_the_shortest_share_grows():
    spec, screen = make_spec(prompts=16, groups=16), control.screen_promising(0.25, explore=0)
    pool = finished_pool(spec, [[0, 0, 0, 0]] * 16, lengths=[[1 + row // 2] * 4 for row in range(16)])
    _, pool, _ = applied(screen, pool.replace(wanted=pool.wanted * 0 + 1), spec)
    assert (~pool.discarded).tolist() == [True] * 4 + [False] * 12
    assert pool.wanted[:4].tolist() == [4] * 4


@pytest.mark.slow
def test_it_learns_which_first_rollouts_lead_to_mixed_groups_though_they_are_the_longer():
    # A quarter of the prompts are open. The others are solved or hopeless, and have shorter answers.
    rate, length = jnp.array([0.4, 1, 1, 0]), jnp.array([6, 3, 3, 3])
    run = ScriptedRun(
        control.initial_size(1),
        control.screen_promising(0.25),
        outcomes=coin(lambda prompt: rate[prompt % 4]),
        lengths=lambda pool, step: length[pool.prompt_id[:, None] % 4],
        prompts=4000,
        groups=8,
    )
    chosen = np.concatenate([run.step()[0].prompt_id for _ in range(60)][-20:])
    assert np.mean(chosen % 4 == 0) > 0.8


@pytest.mark.slow
def test_under_a_reward_with_no_flat_groups_it_soon_drops_nothing():
    parts = control.initial_size(1), control.screen_promising()
    run = ScriptedRun(*parts, outcomes=lambda pool, step: pool.id % 7 / 10, prompts=400, groups=4)
    dropped = [run.step()[1]["groups/dropped/screen_promising"] for _ in range(5)]
    assert dropped[0] > 0 and dropped[1:] == [0] * 4
