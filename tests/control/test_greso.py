import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Candidates, GroupStatus, Pool
from gfcr_jax.testing import ScriptedRun
from tests.support import coin, finished_pool, make_context, make_spec, scripted

EASY, MIXED, HARD, PARTIAL = [1, 1], [1, 0], [0, 0], [0.1, 0.1]


def offered(pool, count, limit=1):
    zeros = jnp.zeros(count, jnp.int32)
    return pool.replace(
        candidates=Candidates(zeros, zeros == 0, zeros * 1.0, zeros + 2, jnp.int32(limit), zeros, zeros)
    )


@pytest.mark.parametrize(
    ("history", "skipped"),
    [
        ([], 0),
        ([EASY], 0.5),
        ([EASY] * 3, 0.875),
        ([EASY, MIXED], 0),
        ([EASY, PARTIAL, HARD], 0.75),
        ([HARD] * 8, 0.99),
        ([EASY, [None, None]], 0.5),
    ],
)
def test_skipping_follows_the_streak(history, skipped):
    greso, spec = gfcr.control.greso(), make_spec(groups=1, size=2)
    state, context = greso.init(spec), make_context(spec)
    for scores in history:
        state = greso.observe(state, finished_pool(spec, [scores]), context)
    pool = greso.apply(state, offered(Pool.empty(spec), 40_000), context)[1]
    assert 1 - pool.candidates.allowed.mean() == pytest.approx(skipped, abs=0.006)


@pytest.mark.parametrize(
    ("epoch", "start", "groups", "expected"),
    [
        (0, 0.5, [EASY] + [MIXED] * 11, [0.5, 0.5]),
        (1, 0.5, [EASY, HARD] + [MIXED] * 10, [0.49, 0.51]),
        (1, 0.5, [HARD, HARD] + [MIXED] * 10, [0.51, 0.49]),
        (1, 0.05, [EASY] * 12, [0.05, 0.06]),
        (1, 0.95, [MIXED] * 12, [0.95, 0.95]),
    ],
)
def test_exploration_adjusts_itself_from_the_second_epoch(epoch, start, groups, expected):
    greso, spec = gfcr.control.greso(explore=start), make_spec(prompts=12, groups=12, size=2)
    context = make_context(spec)
    state = greso.init(spec)
    if epoch:
        state = greso.end_step(greso.observe(state, finished_pool(spec, [MIXED] * 12), context), context)
    state = greso.end_step(greso.observe(state, finished_pool(spec, groups), context), context)
    np.testing.assert_allclose(state.explore, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("missing", "dropped", "refill"), [(56, 64, 93), (8, 64, 64), (200, 200, 384), (256, 256, 384)]
)
def test_the_refill_size_follows_the_last_rounds_losses(missing, dropped, refill):
    greso, spec = gfcr.control.greso(), make_spec(prompts=256, groups=256, size=2)
    context, rows = make_context(spec), jnp.arange(256)
    state = greso.observe(greso.init(spec), finished_pool(spec, [MIXED] * 256).drop(rows < dropped), context)
    pool = Pool.empty(spec).with_group_status(rows >= missing, GroupStatus.READY)
    assert greso.apply(state, offered(pool, 1, limit=384), context)[1].candidates.limit == refill


@pytest.mark.parametrize("generator", [gfcr.generate.sync, gfcr.generate.april])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.full
def test_it_spends_its_rollouts_on_the_informative_prompts(generator, dynamic):
    parts = [generator(), gfcr.filter.reward(scripted), *[gfcr.control.drop_flat()] * dynamic]
    right = coin(lambda prompt: jnp.array([0, 1, 1, 0.5])[prompt % 4])
    run = ScriptedRun(gfcr.control.greso(), *parts, outcomes=right, prompts=64, groups=4, group_size=8)
    steps = [run.step()[1] for _ in range(120)]
    # Three prompts in four are flat.
    assert np.nanmean([metrics.get("frac_reward_zero_std", np.nan) for metrics in steps[-40:]]) < 0.35
    assert np.mean([metrics["groups/trained"] for metrics in steps]) > 3.9
