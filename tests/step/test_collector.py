import collections
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import GroupStatus
from gfcr_jax.step._admission import shuffled
from gfcr_jax.testing import ScriptedRun
from tests.support import coin, scripted

SYNC, APRIL, REWARD = gfcr.generate.sync(), gfcr.generate.april(), gfcr.filter.reward(scripted)
DROP, ADVANTAGE = gfcr.control.drop_flat(), gfcr.filter.group_advantage()
FAIR = coin(lambda _: 0.5)


def editing(name, edit, phase=None, **fields):
    return gfcr.Transform(name=name, phase=phase, apply=lambda s, pool, c: (s, edit(pool), {}), **fields)


def selecting(name, **edits):
    def edit(pool):
        fields = {field: function(pool.candidates) for field, function in edits.items()}
        return pool.replace(candidates=pool.candidates.replace(**fields))

    return editing(name, edit)


GROW = editing(
    "grow",
    lambda pool: pool.reopen(~pool.correct.any(axis=1), pool.wanted + 2),
    "reopen",
    needs=lambda spec: gfcr.Needs(members=8),
)
CHAINS = {
    "grpo": [SYNC, REWARD, ADVANTAGE],
    "dapo": [SYNC, REWARD, gfcr.filter.overlong_penalty(), DROP, ADVANTAGE],
    "greso": [gfcr.control.greso(), SYNC, REWARD, GROW, DROP, ADVANTAGE],
    "everything": [
        *(gfcr.control.greso(), gfcr.control.vade(), gfcr.generate.april(max_age=1), REWARD, GROW),
        *(gfcr.replay.reuse_correct(), DROP, ADVANTAGE),
    ],
}


def varied(name):
    """A run at its start, which shares its compiled step with the others of that name."""
    return copy.copy(_varied(name))


@functools.cache
def _varied(name):
    right = coin(lambda prompt: jnp.array([0, 0.2, 0.5, 1])[prompt % 4])
    return ScriptedRun(
        *CHAINS[name], outcomes=right, lengths=lambda pool, step: 1 + (pool.id * 7919 % 23) ** 2 // 30,
        prompts=20, groups=3, max_new_tokens=14,
    )  # fmt: skip


@pytest.mark.parametrize("name", CHAINS)
def test_invariant_2_every_prompt_and_token_is_accounted_for(name):
    run, total, trained_ids = varied(name), collections.Counter(), []
    for _ in range(30):
        batch, metrics = run.step()
        total.update(metrics | {"tokens/in_batches": (batch.length * batch.fresh).sum()})
        trained_ids += batch.id[batch.fresh].tolist()
        pool = run.state.pool
        held = pool.prompt_id[pool.group_status != GroupStatus.EMPTY].tolist()
        reasons = sum(count for key, count in total.items() if key.startswith("groups/dropped/"))
        assert (
            total["prompts/drawn"] == total["prompts/skipped"] + len(held) + total["groups/trained"] + reasons
        )
        assert (total["groups/dropped"], metrics["groups/in_flight"]) == (reasons, len(set(held)))
        in_flight = (pool.length * pool.fresh).sum()
        assert total["tokens/generated"] == total["tokens/in_batches"] + total["tokens/dropped"] + in_flight
        assert metrics["tokens/in_flight"] == in_flight
    assert len(set(trained_ids)) == len(trained_ids) >= 30 * 3 * 4 * 0.9


def test_invariant_1_a_step_is_a_function_of_its_state():
    run = varied("everything")
    for _ in range(5):
        run.step()
    first = run.collect(run.state, 6)
    run.collect(first[0], 7)
    jax.tree.map(np.testing.assert_array_equal, first, run.collect(run.state, 6))
    assert run.collect._cache_size() == 1


@pytest.mark.parametrize("count", [1, 2, 5, 64, 1000])
def test_each_epoch_is_its_own_permutation(count):
    epochs = [
        shuffled(jax.random.key(0), jnp.full(count, e), jnp.arange(count), count).tolist() for e in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count))
    if count >= 64:
        assert abs(np.corrcoef([*epochs, range(count)]) - np.eye(3)).max() < 3 / count**0.5


@pytest.mark.slow
def test_with_no_selector_every_prompt_runs_once_an_epoch():
    run = ScriptedRun(SYNC, REWARD, outcomes=FAIR, prompts=12, groups=4)
    epochs = np.reshape([run.step()[0].prompt_id for _ in range(6)], (2, 12)).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[0] != epochs[1]


@pytest.mark.slow
def test_selectors_stack_masks_scores_and_sizes():
    run = ScriptedRun(
        selecting("even", allowed=lambda c: c.allowed & (c.prompt_id % 2 == 0)),
        selecting("high", priority=lambda c: c.priority + c.prompt_id, wanted=lambda c: c.prompt_id // 4),
        *(SYNC, REWARD),
        outcomes=FAIR,
        prompts=16,
    )
    for _ in range(5):
        batch, _ = run.step()
        assert (batch.prompt_id.tolist(), batch.fresh.sum(axis=1).tolist()) == ([14, 12], [3, 3])


@pytest.mark.slow
def test_the_cursor_passes_only_the_furthest_prompt_admitted():
    plain = ScriptedRun(SYNC, REWARD, outcomes=FAIR, prompts=40)
    order = np.concatenate([plain.step()[0].prompt_id for _ in range(20)])
    odd = selecting("odd", allowed=lambda c: c.allowed & (c.prompt_id % 2 == 1))
    run = ScriptedRun(odd, SYNC, REWARD, outcomes=FAIR, prompts=40)
    assert (
        np.concatenate([run.step()[0].prompt_id for _ in range(10)]).tolist()
        == order[order % 2 == 1].tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize("generator", [SYNC, APRIL])
def test_a_filtered_batch_is_refilled_with_whole_informative_groups(generator):
    def right(pool, step):
        return (pool.prompt_id % 2 == 0)[:, None] & (pool.id % 4 == 0)

    run = ScriptedRun(generator, REWARD, DROP, ADVANTAGE, outcomes=right, prompts=32, groups=4)
    for _ in range(10):
        batch, _ = run.step()
        assert batch.ready.tolist() == [True] * 4
        assert (batch.advantage[..., 0] != 0).all()


def decode_nothing(state, pool, context):
    return state, context.decode(pool, until_groups=0), {}


def test_a_chain_that_never_decodes_is_refused():
    with pytest.raises(gfcr.UserError, match=r"Add gfcr\.generate\.sync"):
        ScriptedRun(gfcr.Transform(name="idle", phase="generate"), outcomes=1).step()


@pytest.mark.parametrize(
    ("parts", "admitted"),
    [
        ([SYNC, REWARD, DROP], 7),
        ([APRIL, REWARD, DROP], 7),
        ([selecting("none", allowed=lambda c: c.allowed & False), SYNC, REWARD], 0),
        ([gfcr.Transform(name="idle", phase="generate", apply=decode_nothing), REWARD], 2),
    ],
)
@pytest.mark.slow
def test_invariant_8_a_batch_that_never_fills_ends_the_step(parts, admitted):
    batch, metrics = ScriptedRun(*parts, outcomes=coin(lambda _: 0.0), max_groups=7).step()
    assert (batch.ready.sum(), metrics["groups/admitted"]) == (0, admitted)


@pytest.mark.slow
@pytest.mark.parametrize("generator", [SYNC, APRIL])
def test_a_reopened_group_is_scored_once_and_penalised_once(generator):
    calls = []

    def verifier(completions, **columns):
        calls.append(len(completions))
        return [0.25] * len(completions)

    # It ignores `pool.finished`, as a first attempt at a transform would.
    penalty = editing("penalty", lambda pool: pool.replace(reward=pool.reward - 1, weight=pool.weight / 2))
    run = ScriptedRun(
        generator, gfcr.filter.reward(verifier), penalty, GROW, own_reward=True,
        outcomes=FAIR, lengths=lambda pool, step: 1 + pool.serial[:, None] % 3,
    )  # fmt: skip
    generated = 0
    for _ in range(4):
        batch, metrics = run.step()
        generated += metrics["rollouts/generated"]
        assert (batch.reward.tolist(), batch.weight.tolist()) == ([[-0.75] * 8] * 2, [[0.5] * 8] * 2)
    assert (
        sum(calls)
        == generated - (run.state.pool.fresh & ~run.state.pool.scored & (run.state.pool.length > 0)).sum()
    )


@pytest.mark.slow
def test_a_declared_column_starts_blank_in_each_new_row():
    count = editing(
        "count",
        lambda pool: pool.replace(columns={"finishes": pool.columns["finishes"] + pool.finished}),
        columns=lambda spec: {"finishes": 10},
    )
    run = ScriptedRun(SYNC, REWARD, count, GROW, outcomes=coin(lambda _: 0.0))
    assert [run.step()[0].columns["finishes"].tolist() for _ in range(2)] == [[13, 13]] * 2


@pytest.mark.parametrize(
    ("place", "edit", "needed"),
    [
        (0, lambda pool: pool.replace(reward=pool.reward - 1), "score"),
        (4, lambda pool: pool.replace(reward=pool.reward - 1), "score"),
        (3, lambda pool: pool.reopen(pool.finished, 8), "reopen"),
        (2, lambda pool: pool.replace(advantage=pool.advantage * 2), "advantage"),
    ],
)
def test_invariant_8_an_edit_that_would_do_nothing_where_it_stands_is_refused(place, edit, needed):
    parts = [SYNC, REWARD, DROP, ADVANTAGE]
    parts.insert(place, editing("mine", edit))
    with pytest.raises(gfcr.UserError, match=f"Give it phase='{needed}'"):
        ScriptedRun(*parts, outcomes=FAIR).step()


@pytest.mark.slow
def test_reopening_leaves_the_spare_place_free_and_counts_the_limit():
    run = ScriptedRun(SYNC, REWARD, GROW, gfcr.replay.reuse_correct(), outcomes=coin(lambda _: 0.0))
    batch, metrics = run.step()
    assert (batch.fresh.tolist(), metrics["groups/at_member_limit"]) == ([[True] * 8 + [False]] * 2, 2)


@pytest.mark.slow
def test_a_failed_step_does_not_end_and_keeps_its_groups():
    count = gfcr.Transform(name="count", init=lambda spec: 0, end_step=lambda ends, context: ends + 1)
    run = ScriptedRun(
        count, SYNC, gfcr.filter.reward(lambda **columns: 1 / 0), outcomes=FAIR, own_reward=True
    )
    state, batch, _ = run.collect(run.state, 1)
    assert (state.transforms["count"], state.pool.running.sum(), batch.ready.sum()) == (0, 2, 0)


def test_a_recalled_prompt_is_not_admitted_again_though_a_selector_allows_it():
    def recall_then_allow_all(state, pool, context):
        offered = pool.candidates.allowed
        pool, _ = pool.recall(jnp.where(jnp.arange(8) == 0, 0, -jnp.inf), 1, wanted=2)
        return state, pool.replace(candidates=pool.candidates.replace(allowed=offered)), {}

    selector = gfcr.Transform(name="careless", phase="select", apply=recall_then_allow_all)
    batch, _ = ScriptedRun(selector, outcomes=[[1, 0]], prompts=8, groups=4).step()
    assert len(set(batch.prompt_id.tolist())) == 4
