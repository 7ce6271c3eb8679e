"""ShorterBetter, GFPO, SEED-GRPO and StarPO-S."""

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import filter
from tests.support import applied, coin, finished_pool, make_spec, recipe_run, with_tokens


def test_shorterbetter_matches_the_worked_example_and_aims_at_the_mean_when_all_fail():
    spec = make_spec(size=3, tokens=300)
    pool = finished_pool(spec, [[1, 1, 0], [0, 0, 0]], lengths=[100, 300, 50])
    rewards = applied(filter.shortest_correct(), pool, spec)[1].reward
    np.testing.assert_allclose(rewards, [[2, 1.8, -0.05], [-0.05, -0.15, -0.1]], rtol=1e-6)


@pytest.mark.parametrize("by", ["length", "reward_per_token"])
def test_gfpo_matches_numpy(by):
    rng, spec = np.random.default_rng(0), make_spec(groups=3, size=8, tokens=30)
    rewards, lengths = rng.random((3, 8)), rng.permutation(24).reshape(3, 8) + 1
    gfpo = gfcr.chain(filter.keep_concise(by=by), filter.group_advantage(ddof=0))
    pool = applied(gfpo, finished_pool(spec, rewards.tolist(), lengths=lengths), spec)[1]
    for reward, length, found in zip(rewards, lengths, pool.advantage[..., 0], strict=True):
        kept, expected = np.argsort(length if by == "length" else -reward / length)[:4], np.zeros(8)
        expected[kept] = (reward[kept] - reward[kept].mean()) / reward[kept].std()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert (pool.weight == 1).all()  # the rejected stay in the denominator


def test_adaptive_gfpo_keeps_more_of_the_harder_groups():
    keep, spec = filter.keep_concise((0.5, 0.5, 0.375, 0.25)), make_spec(groups=4, size=16)
    pool = finished_pool(spec, [[1] * k + [0] * (16 - k) for k in (2, 6, 10, 14)])
    state = applied(keep, pool, spec)[0]
    assert applied(keep, pool, spec, state)[1].valid.sum(axis=1).tolist() == [8, 8, 6, 4]


@pytest.mark.parametrize("name", ["shorterbetter", "gfpo"])
@pytest.mark.full
def test_the_length_methods_favour_the_shorter_correct_answers(name):
    run = recipe_run(
        name, outcomes=coin(lambda _: 0.4), lengths=lambda pool, step: 1 + pool.id * 7919 % 101 % 8, groups=8
    )
    batch = run.step()[0]
    pairs = (batch.correct & batch.valid)[..., None] & (batch.correct & batch.valid)[:, None]
    shorter = pairs & (batch.length[..., None] < batch.length[:, None])
    assert shorter.sum() > 10
    assert (batch.advantage[..., :1] > batch.advantage[:, None, :, 0])[shorter].all()


def test_the_length_discount_touches_correct_rollouts_only():
    spec = make_spec(groups=1)
    pool = finished_pool(spec, [[1, 2, 0.5, 0]], lengths=[2, 8, 8, 8])
    assert applied(filter.length_discount(), pool, spec)[1].reward[0].tolist() == [0.875, 1, 0.5, 0]


def test_seed_grpo_matches_the_worked_example():
    spec = make_spec(groups=3)
    answers = [[[5, 1], [1], [2], [3]], [[1]] * 4, [[9]] * 4]
    pool = with_tokens(finished_pool(spec, [[1, 1, 0, 0]] * 3), answers)
    pool = pool.replace(
        behaviour_logprobs=pool.behaviour_logprobs.at[0].add(jnp.array([[-0.2], [-0.4], [-0.6], [-1.0]]))
    )
    agreement = filter.answer_agreement(lambda text: None if text == "9" else text[-1])
    pool = applied(gfcr.chain(agreement, filter.group_advantage("dr_grpo")), pool, spec)[1]
    # Full agreement costs nothing, and rollouts with no answer all disagree.
    expected = [0.486518, 0.5, 0.5 / 1.0417]
    np.testing.assert_allclose((pool.weight * pool.advantage[..., 0])[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("groups", [1, 3, 9, 16])
def test_starpo_s_keeps_the_largest_deviations_and_never_none(groups):
    rewards, spec = np.random.default_rng(groups).random((groups, 4)), make_spec(prompts=16, groups=groups)
    kept = applied(filter.keep_varied(), finished_pool(spec, rewards.tolist()), spec)[1].finished
    assert set(np.flatnonzero(kept)) == set(np.argsort(-rewards.std(axis=1))[: max(int(0.25 * groups), 1)])


@pytest.mark.slow
def test_starpo_s_trains_on_the_informative_prompts_after_one_round():
    run = recipe_run(
        "starpo_s", outcomes=coin(lambda prompt: jnp.array([0, 0.5])[prompt % 2]), prompts=64, groups=4
    )
    batches, metrics = zip(*(run.step() for _ in range(10)), strict=True)
    assert np.mean([batch.prompt_id % 2 for batch in batches]) > 0.9
    assert {(each["rounds"], each["groups/trained"]) for each in metrics} == {(1, 4)}
