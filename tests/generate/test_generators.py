import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.testing import ScriptedRun
from tests.support import coin, scripted

REWARD = gfcr.filter.reward(scripted)
LENGTHS = jnp.array([[3, 9], [4, 5], [6, 6], [7, 7]])


def worked_example(generator):
    return ScriptedRun(
        generator, REWARD, outcomes=coin(lambda _: 0.5), lengths=lambda pool, step: LENGTHS[pool.serial % 4],
        groups=1, group_size=2, max_new_tokens=12,
    )  # fmt: skip


def test_april_follows_the_worked_example():
    run = worked_example(gfcr.generate.april(oversample=2))
    batch, metrics = run.step()
    assert batch.length.tolist() == [[4, 5]]
    assert run.state.pool.length[run.state.pool.running].tolist() == [[3, 5]]
    assert (metrics["tokens/generated"], metrics["tokens/in_flight"]) == (17, 8)

    batch, metrics = run.step()
    assert batch.length.tolist() == [[3, 9]]
    assert ((batch.version == 0) & batch.token_mask).sum() == 8
    np.testing.assert_allclose(batch.behaviour_logprobs[0, 1, :9], [-0.1] * 5 + [-0.2] * 4)
    assert run.state.pool.length[run.state.pool.running].tolist() == [[4, 4]]
    assert metrics["groups/dropped"] == 0


@pytest.mark.slow
def test_april_keeps_surplus_and_trains_the_oldest_first():
    run = ScriptedRun(gfcr.generate.april(oversample=2), REWARD, outcomes=coin(lambda _: 0.5), groups=2)
    steps = [run.step() for _ in range(3)]
    assert [batch.serial.tolist() for batch, _ in steps] == [[0, 1], [2, 3], [4, 5]]
    assert [metrics["rollouts/generated"] for _, metrics in steps] == [16, 0, 16]


@pytest.mark.slow
def test_april_can_abandon_old_groups_and_counts_them():
    run = worked_example(gfcr.generate.april(oversample=2, max_age=0))
    run.step()
    batch, metrics = run.step()
    assert batch.length.tolist() == [[6, 6]]
    assert (metrics["groups/dropped/april"], metrics["tokens/dropped"]) == (1, 8)


def test_sync_drops_and_counts_surplus_so_that_no_token_is_stale():
    run = ScriptedRun(gfcr.generate.sync(oversample=1.5), REWARD, outcomes=coin(lambda _: 0.5), groups=2)
    for step in range(3):
        batch, metrics = run.step()
        assert (batch.version[np.asarray(batch.token_mask)] == step).all()
        assert (metrics["groups/dropped/surplus"], metrics["tokens/dropped"]) == (1, 12)
        assert metrics["groups/in_flight"] == 0
