"""RePO, ExGRPO and ReMix, and the rules of the store."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import replay
from gfcr_jax.core import Origin
from gfcr_jax.replay._rules import _most_varied
from gfcr_jax.testing import ScriptedRun
from gfcr_jax.training._watch import Watch
from tests.support import applied, coin, finished_pool, make_spec, recipe_run, scripted, with_tokens

SAMPLE = gfcr.chain(gfcr.generate.sync(), gfcr.filter.reward(scripted))


def right_at(*ids):
    return lambda pool, step: jnp.isin(pool.id, jnp.array(ids))


@pytest.mark.slow
def test_repo_waits_for_the_third_visit_and_matches_the_worked_example():
    run = recipe_run("repo", outcomes=right_at(2, 7, 8), prompts=1, groups=1, group_size=4)
    assert [run.step()[1]["reuse_members/rollouts"] for _ in range(2)] == [0, 0]
    batch, _ = run.step()
    assert batch.id[0].tolist() == [8, 9, 10, 11, 0, 1, 2, 7]  # ties go to the older
    expected = [1.4997, -0.4999, -0.4999, -0.4999, -0.865875, -0.865875, 0.865875, 0.865875]
    np.testing.assert_allclose(batch.advantage[0, :, 0], expected, atol=1e-5)
    np.testing.assert_allclose(batch.behaviour_logprobs[0, :, 0], [-0.3] * 4 + [-0.1] * 3 + [-0.2], rtol=1e-6)
    assert (batch.source_step[0, 4:].tolist(), batch.version[0, 4:, 0].tolist()) == (
        [1, 1, 1, 2],
        [0, 0, 0, 1],
    )
    batch, metrics = run.step()
    assert (metrics["accuracy"], batch.advantage.any()) == (0, True)  # an all-wrong group has a gradient
    assert (batch.id[0, 4:].tolist(), batch.reuses[0, 4:].tolist()) == ([4, 5, 7, 8], [1, 1, 2, 1])


@pytest.mark.slow
def test_exgrpo_adds_one_stored_success_to_a_recalled_group_that_then_fails():
    def right(pool, step):
        return (step <= 2) & (jnp.arange(5) < 2)

    run = recipe_run("exgrpo", outcomes=right, prompts=2, groups=2, group_size=4)
    batch = [run.step()[0] for _ in range(3)][-1]
    (row,) = np.flatnonzero(batch.recalled)
    assert (batch.fresh[row].sum(), batch.origin[row, 3, 0]) == (3, Origin.REPLAYED)
    np.testing.assert_allclose(batch.advantage[row, :4, 0], [-0.25, -0.25, -0.25, 0.75])
    assert run.state.transforms["reuse_members"].live.sum(axis=1).tolist() == [1, 1]  # distinct ones only


def replayed_from(groups, **options):
    """Stores each `(rewards, tokens)` of one prompt in turn, and returns the first tokens that come back."""
    members = replay.reuse_members(2, **options)
    spec, state = make_spec(members, prompts=1, groups=1, size=3), None
    for step, (rewards, tokens) in enumerate([*groups, ([0] * 3, [[9]] * 3)], 1):
        pool = with_tokens(finished_pool(spec, [rewards]), [tokens])
        state, pool, _ = applied(
            members, pool, spec, state, step=step, score=lambda pool, _: (0, 1.0 * pool.tokens)
        )
    return sorted(pool.tokens[0, pool.reuses[0] > 0, 0].tolist())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 6]),
        ({"retrieve": "highest_reward"}, [1, 5]),
        ({"retrieve": "most_varied"}, [1, 2]),
        ({"retrieve": "lowest_entropy"}, [2, 3]),
        ({"retrieve": lambda stored, _: jnp.where(stored.length > 1, 0, -jnp.inf)}, [1]),
        ({"store": "correct"}, [1, 5]),
        ({"retrieve": "highest_reward", "per_prompt": 4}, [5, 6]),
        ({"retrieve": "highest_reward", "per_prompt": 4, "evict": "lowest_reward"}, [1, 5]),
    ],
)
@pytest.mark.full
def test_the_rules(options, expected):
    assert (
        replayed_from([([2, -1, 0], [[1, 9], [2], [3]]), ([0, 1, 0.5], [[4], [5], [6]])], **options)
        == expected
    )


def test_the_most_varied_subset_equals_a_search_of_all():
    rewards, spec = np.random.default_rng(0).random((8, 7)).round(1), make_spec(groups=8, size=7)
    chosen = np.asarray(_most_varied(finished_pool(spec, rewards.tolist()), 3))
    for values, subset in zip(rewards, chosen, strict=True):
        assert values[subset].var() == pytest.approx(max(map(np.var, itertools.combinations(values, 3))))


@pytest.mark.slow
def test_remix_replays_whole_recent_groups_with_no_new_tokens_until_its_step():
    parts = replay.reuse_groups(until_step=6), SAMPLE, gfcr.filter.group_advantage()
    run, seen, counts = ScriptedRun(*parts, outcomes=coin(lambda _: 0.5), prompts=64, groups=5), {}, []
    for step in range(1, 9):
        batch, metrics = run.step()
        counts.append((metrics["reuse_groups/groups"], metrics["rollouts/generated"]))
        for row, prompt in enumerate(batch.prompt_id.tolist()):
            if batch.fresh[row].any():
                seen[prompt] = step, batch.id[row], batch.advantage[row], batch.behaviour_logprobs[row]
                continue
            stored_at, *expected = seen[prompt]
            assert step - 2 <= stored_at == batch.source_step[row, 0]
            np.testing.assert_equal(
                [batch.id[row], batch.advantage[row], batch.behaviour_logprobs[row]], expected
            )
    assert counts == [(0, 20)] + [(2, 12)] * 5 + [(0, 20)] * 2


@pytest.mark.slow
def test_a_replayed_group_is_shaped_under_the_budget_of_its_day():
    budget = gfcr.control.scheduled_budget(lambda _: 4)
    parts = replay.reuse_groups(0.5), budget, SAMPLE, gfcr.filter.length_target(weight=1)
    run = ScriptedRun(
        *parts, outcomes=coin(lambda _: 0), lengths=lambda _, step: jnp.array([2, 4]), group_size=2
    )
    batch = [run.step()[0] for _ in range(2)][-1]
    assert (batch.recalled.sum(), batch.reward.tolist()) == (1, [[1, 0]] * 2)


@pytest.mark.parametrize(("capacity", "replayed", "warned"), [(2**22, 32 * 4, False), (900, 0, True)])
@pytest.mark.full
def test_a_store_too_small_for_an_epoch_says_so(capacity, replayed, warned, caplog):
    keys = {"replay__capacity": capacity}
    run = recipe_run(
        "repo",
        outcomes=coin(lambda _: 0.5),
        lengths=lambda _, step: 8,
        prompts=32,
        groups=32,
        group_size=4,
        keys=keys,
    )
    metrics = [run.step()[1] for _ in range(4)][-1]
    Watch().review(
        metrics | {"step": 4, "groups/informative": 1, "updates": 1}, batch_groups=1, max_idle_steps=0
    )
    assert (metrics["reuse_members/rollouts"], "Raise replay.capacity" in caplog.text) == (replayed, warned)
