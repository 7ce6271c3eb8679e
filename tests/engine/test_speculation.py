import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import gfcr_jax as gfcr
from gfcr_jax.replay import speculate
from gfcr_jax.replay._speculate import EARLIER_ANSWERS, look_up_drafts
from tests.support import Sampling, make_spec, running_pool, small_config, tiny_model, with_tokens

PROMPTS = [[3, 4, 5], [7], [1, 0, 0, 2, 9, 8, 0, 6, 5]]


def with_earlier(pool, answers):
    return pool.replace(columns={EARLIER_ANSWERS: jnp.asarray(answers, jnp.int32)})


def test_a_draft_follows_the_longest_match_and_then_the_nearest():
    group = [[5, 1, 2], [1, 2, 8, 9, 4, 2, 6], [], [7], [3, 3, 3, 3, 4]]
    pool = with_tokens(running_pool(make_spec(groups=1, size=5), [0]), [group])
    pool = with_earlier(pool, [[[4, 6, 1, 1, 4, 5, -1, -1]]])
    drafts = look_up_drafts(pool, jnp.zeros(5, int), jnp.arange(5), 3)
    assert drafts.tolist() == [[8, 9, 4], [1, 1, 4], [5, 1, 2], [-1, -1, -1], [2, 6, -1]]


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_drafts_change_no_token_and_true_ones_save_passes(temperature, rigs):
    plain, drafting = rigs
    expected = plain.decode(plain.start(temperature))
    truth = jnp.where(expected.token_mask, expected.tokens, -1)
    for earlier in (truth, jnp.roll(truth, 1, axis=0)):
        pool = drafting.decode(with_earlier(drafting.start(temperature), earlier))
        for name in ("tokens", "length", "status"):
            np.testing.assert_array_equal(getattr(pool, name), getattr(expected, name))
        np.testing.assert_allclose(pool.behaviour_logprobs, expected.behaviour_logprobs, atol=1e-5)
        if earlier is truth:
            assert pool.decode_state.usage.steps < 0.6 * expected.decode_state.usage.steps


@pytest.fixture(scope="module")
def rigs():
    return Sampling(PROMPTS, tokens=15), Sampling(PROMPTS, tokens=15, draft=speculate(3).draft)


@pytest.mark.full
def test_speculative_samples_follow_the_models_distribution():
    model, prompt, count = tiny_model(vocab_size=3), [1, 2], 4000
    rig = Sampling([prompt] * 500, model=model, size=8, tokens=3, slots=5, eos=(9,), draft=speculate(2).draft)
    pool = rig.decode(with_earlier(rig.start(2.0), np.full((500, 1, 3), [2, 0, 1])))
    drafted, accepted = pool.decode_state.usage.drafted, pool.decode_state.usage.accepted
    assert drafted > count
    assert 0.1 * drafted < accepted < 0.9 * drafted

    answers = np.array(list(itertools.product(range(3), repeat=3)))
    logprobs = jax.nn.log_softmax(model([[*prompt, *answer] for answer in answers])[:, 1:-1] / 2.0)
    chances = np.exp(np.take_along_axis(np.float64(logprobs), answers[..., None], -1).sum(axis=(1, 2)))
    seen = np.bincount(np.ravel(pool.tokens @ np.array([9, 3, 1])), minlength=27)
    assert scipy.stats.chisquare(seen, count * chances / chances.sum()).pvalue > 0.01


def speculating(name):
    return lambda config: getattr(gfcr.recipes, name)(config).add(gfcr.replay.speculate())


@pytest.mark.full
def test_a_run_samples_the_same_answers_in_fewer_passes(tmp_path):
    keys = {"steps": 12, "optimizer__learning_rate": 0.0, "sampling__temperature": 0.5, "max_idle_steps": 0}
    keys["sampling__slots"] = 2  # so few that every step drafts
    plain = gfcr.train(small_config(**keys), tmp_path / "plain")
    drafting = gfcr.train(small_config(**keys, pipeline=speculating("grpo")), tmp_path / "drafting")
    for key in ("tokens/generated", "reward"):
        assert [row[key] for row in drafting] == [row[key] for row in plain]
    first, second = (
        np.mean([row["decode/acceptance"] for row in epoch]) for epoch in (drafting[:6], drafting[6:])
    )
    assert 0 < first < second <= 1
    assert sum(row["decode/steps"] for row in drafting) < sum(row["decode/steps"] for row in plain)
    assert all(row["decode/occupancy"] <= 1 for row in drafting)


@pytest.mark.full
def test_it_composes_with_forks_and_partial_rollouts(tmp_path):
    config = small_config(steps=4, batch__group_size=4, sampling__slots=2, optimizer__learning_rate=0.0)
    config.pipeline = gfcr.chain(
        gfcr.replay.speculate(),
        gfcr.generate.fork_every(3),
        gfcr.generate.april(),
        gfcr.filter.reward(config.reward),
        gfcr.filter.tree_advantage(),
    )
    history = gfcr.train(config, tmp_path)
    assert history[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert history[0]["decode/copied_tokens"] > 0 < history[0]["decode/acceptance"]


def test_the_driver_refuses_it(tmp_path):
    with pytest.raises(gfcr.UserError, match="cannot speculate"):
        gfcr.train(small_config(pipeline=speculating("grpo"), sampling__scheduler="driver"), tmp_path)


@pytest.mark.slow
def test_any_function_can_draft_and_ids_outside_the_vocabulary_do_no_harm(rigs):
    def guess(pool, row, member):
        return jnp.stack([jnp.full_like(row, 3), row + 9], axis=1)

    expected, found = rigs[0].decode(), Sampling(PROMPTS, tokens=15, draft=guess).decode()
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.behaviour_logprobs, expected.behaviour_logprobs, atol=1e-5)
    assert found.decode_state.usage.accepted > 0
