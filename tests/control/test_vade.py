import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import gfcr_jax as gfcr
from gfcr_jax.control._beta import draw_beta
from gfcr_jax.core import Candidates, Pool
from gfcr_jax.testing import ScriptedRun
from tests.support import coin, finished_pool, make_context, make_spec, scripted

SPEC = make_spec(prompts=2, groups=1, size=8)


def test_two_scale_decay_matches_the_worked_example():
    vade, context = gfcr.control.vade(), make_context(SPEC)
    state = vade.init(SPEC).replace(successes=jnp.array([2.0, 2.0]), failures=jnp.array([6.0, 6.0]))
    state = vade.end_step(vade.observe(state, finished_pool(SPEC, [[1] * 5 + [0] * 3]), context), context)
    np.testing.assert_allclose([state.successes, state.failures], [[5.4, 1.998], [4.2, 5.994]], rtol=1e-6)


@pytest.mark.parametrize(
    ("successes", "failures", "expected"),
    # The last is E[p (1 - p)^2] under Beta(3, 7): 3 * 7 * 8 / (10 * 11 * 12).
    [(1e5, 3e5, 0.140625), (1e5, 1e5, 0.125), (0, 0, 1 / 12), (2, 6, 168 / 1320)],
)
def test_scores_are_thompson_samples_of_the_information(successes, failures, expected):
    vade, zeros = gfcr.control.vade(), jnp.zeros(20_000, jnp.int32)
    state = vade.init(SPEC).replace(
        successes=jnp.full(2, successes * 1.0), failures=jnp.full(2, failures * 1.0)
    )
    pool = Pool.empty(SPEC).replace(
        candidates=Candidates(zeros, zeros == 0, zeros + 10.0, zeros, 1, zeros, zeros)
    )
    scores = vade.apply(state, pool, make_context(SPEC))[1].candidates.priority
    assert np.mean(scores - 10) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.full
def test_it_finds_the_informative_prompts_alone_and_stacked(stacked):
    parts = [gfcr.control.greso(), gfcr.generate.april()] if stacked else [gfcr.generate.sync()]
    right = coin(lambda prompt: jnp.array([1, 1, 1, 0.35])[prompt % 4])
    run = ScriptedRun(
        gfcr.control.vade(),
        *parts,
        gfcr.filter.reward(scripted),
        outcomes=right,
        prompts=128,
        groups=4,
        group_size=8,
    )
    chosen = np.concatenate([run.step()[0].prompt_id for _ in range(100)][-30:])
    assert np.mean(chosen % 4 == 3) > 0.85


def test_a_share_of_the_admissions_goes_to_random_prompts():
    vade, zeros = gfcr.control.vade(revisit=0.25), jnp.zeros(20_000, jnp.int32)
    state = vade.init(SPEC).replace(successes=jnp.full(2, 1e5))
    pool = Pool.empty(SPEC).replace(
        candidates=Candidates(zeros, zeros == 0, zeros + 0.0, zeros, 4000, zeros, zeros)
    )
    scores = vade.apply(state, pool, make_context(SPEC))[1].candidates.priority
    assert (scores > 4 / 27).sum() == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (1, 11), (6.4, 5.2), (300, 2)])
def test_the_draws_follow_the_beta_distribution(alpha, beta):
    draws = draw_beta(jax.random.key(0), jnp.full(20_000, alpha * 1.0), jnp.full(20_000, beta * 1.0))
    assert scipy.stats.kstest(np.asarray(draws), scipy.stats.beta(alpha, beta).cdf).pvalue > 0.001


def test_mopps_decays_a_prompts_counts_and_aims_its_draws_at_the_target():
    mopps, context = gfcr.control.mopps(0.3, decay=0.5), make_context(SPEC)
    state = mopps.init(SPEC).replace(successes=jnp.array([2.0, 2.0]), failures=jnp.array([6.0, 6.0]))
    state = mopps.observe(state, finished_pool(SPEC, [[1] * 5 + [0] * 3]), context)
    np.testing.assert_allclose([state.successes, state.failures], [[6, 2], [6, 6]])

    zeros = jnp.zeros(20_000, jnp.int32)
    pool = Pool.empty(SPEC).replace(
        candidates=Candidates(zeros, zeros == 0, zeros + 10.0, zeros, 1, zeros, zeros)
    )
    scores = mopps.apply(state, pool, context)[1].candidates.priority
    assert np.mean(10 - scores) == pytest.approx(
        scipy.stats.beta(7, 7).expect(lambda p: abs(p - 0.3)), abs=3e-3
    )
