"""AR3PO's stages, Reinforce-Ada and Knapsack RL."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from tests.support import applied, coin, known, make_spec, recipe_run, running_pool


@pytest.mark.slow
def test_ar3po_takes_a_second_stage_only_after_a_first_with_no_success():
    first_success = jnp.array([0, 3, 4, 99])
    run = recipe_run(
        "ar3po",
        outcomes=lambda pool, _: jnp.arange(9) == first_success[pool.prompt_id, None],
        prompts=4,
        groups=4,
    )
    batch, metrics = run.step()
    order = np.argsort(batch.prompt_id)
    assert batch.fresh.sum(axis=1)[order].tolist() == [4, 4, 8, 8]
    np.testing.assert_allclose(batch.advantage[order, :, 0].max(axis=1), [1.5, 1.5, 2.474867, 0], atol=1e-5)
    assert (metrics["rollouts/generated"], metrics["grow_groups/reopened"]) == (24, 2)


@pytest.mark.slow
def test_reinforce_ada_stops_at_two_of_each_and_keeps_the_whole_baseline():
    places = jnp.arange(32)
    verdicts = jnp.stack([places < 3, (places == 5) | (places == 11), places == 30, places >= 0])
    batch, _ = recipe_run(
        "reinforce_ada", outcomes=lambda pool, _: verdicts[pool.prompt_id], prompts=4, groups=4
    ).step()
    order = np.argsort(batch.prompt_id)
    assert batch.fresh.sum(axis=1)[order].tolist() == [8, 16, 32, 32]
    kept = [np.flatnonzero(batch.weight[row]).tolist() for row in order]
    assert kept == [[0, 1, 3, 4], [0, 1, 5, 11], [0, 1, 2, 30], [0, 1, 2, 3]]
    np.testing.assert_allclose(batch.advantage[order, 0, 0], [1 - 3 / 8, -2 / 16, -1 / 32, 0])


@pytest.mark.parametrize("correct", [[0, 2, 8], [1, 4, 7], [8, 8, 3]])
def test_knapsack_equals_a_search_of_every_allocation(correct):
    knapsack = gfcr.control.knapsack(max_size=12)
    spec = make_spec(knapsack, prompts=4, groups=4, size=6)
    history = known([8, 8, 8, 0], [*correct, 0])
    sizes = applied(knapsack, running_pool(spec, range(4)), spec, history=history)[1].fresh.sum(axis=1)
    p = (np.array(correct) / 8 * 6 + 0.5) / 7

    def worth(n):
        return ((1 - p**n - (1 - p) ** n) * p * (1 - p) ** 2).sum()

    best = max(worth(np.array(n)) for n in itertools.product(range(2, 13), repeat=3) if sum(n) == 18)
    assert (sizes.sum(), sizes[3], worth(sizes[:3])) == (24, 6, pytest.approx(best))


@pytest.mark.full
def test_more_groups_are_informative_under_each_allocation():
    def informative_and_cost(name):
        run = recipe_run(
            name, outcomes=coin(lambda prompt: jnp.array([0.1, 1])[prompt % 2]), prompts=32, groups=8
        )
        steps = [run.step() for _ in range(40)][8:]
        informative = np.mean([batch.advantage.any(axis=(1, 2)) for batch, _ in steps])
        return informative, np.mean([metrics["rollouts/generated"] for _, metrics in steps])

    plain = 0.5 * (1 - 0.9**8)
    informative, cost = informative_and_cost("knapsack_rl")
    assert (informative > plain + 0.05, cost) == (True, 64)
    assert informative_and_cost("reinforce_ada")[0] > plain + 0.15
    informative, cost = informative_and_cost("ar3po")
    assert (informative > plain + 0.1, cost < 48) == (True, True)
