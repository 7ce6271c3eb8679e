import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Origin
from gfcr_jax.replay._store import Store
from gfcr_jax.testing import RIGHT, ScriptedRun
from tests.support import finished_pool, make_context, make_spec, running_pool, scripted


def solved_once(*selectors):
    """One prompt, whose third rollout is right in step 1, and none after."""
    return ScriptedRun(
        *selectors,
        gfcr.generate.sync(),
        gfcr.filter.reward(scripted),
        gfcr.replay.reuse_correct(),
        gfcr.control.drop_flat(),
        gfcr.filter.group_advantage(),
        outcomes=lambda pool, step: pool.id == 2,
        lengths=lambda pool, step: jnp.where(pool.id == 2, 5, 3),
        prompts=1,
        groups=1,
        group_size=8,
    )


@pytest.mark.slow
def test_an_all_wrong_group_gets_the_worked_advantages_and_provenance():
    run = solved_once()
    assert run.step()[1]["reuse_correct/groups"] == 0
    for reuses in (1, 2):
        batch, metrics = run.step()
        advantages = np.sort(batch.advantage[0, :, 0])
        np.testing.assert_allclose(advantages, [-0.353552] * 7 + [0, 2.474867], atol=2e-6)
        assert (batch.weight[0].sum(), batch.weight[0, 8]) == (7, 0)
        assert (batch.id[0, 8], batch.source_step[0, 8], batch.reuses[0, 8]) == (2, 1, reuses)
        assert batch.tokens[0, 8].tolist() == [RIGHT] * 5 + [0] * 3
        assert (batch.origin[0, 8, :5] == Origin.REPLAYED).all()
        assert (batch.version[0, 8, :5] == 0).all()
        assert (metrics["reuse_correct/age"], metrics["tokens/generated"]) == (reuses, 24)


@pytest.mark.slow
def test_invariant_6_statistics_see_every_fresh_result_and_no_replayed_one():
    run = solved_once(gfcr.control.greso(explore=1.0, adjust_by=0.0), gfcr.control.vade(sampled_decay=0.0))
    run.step()
    _, metrics = run.step()
    vade, greso = run.state.transforms["vade"], run.state.transforms["greso"]
    assert (vade.successes[0], vade.failures[0], greso.streak[0]) == (0, 8, 1)
    assert (metrics["reuse_correct/groups"], metrics["reward"], metrics["accuracy"]) == (1, 0, 0)


@pytest.mark.slow
def test_option_one_trains_on_the_reused_rollout_rescored():
    reuse = gfcr.replay.reuse_correct(train_on_reused=True)
    spec = make_spec(reuse, size=2)
    context = make_context(
        spec, score=lambda pool, members: (jnp.full_like(pool.behaviour_logprobs, -7), None)
    )
    store = reuse.apply(reuse.init(spec), finished_pool(spec, [[1, 0], [0, 0]]), context)[0]
    pool = reuse.apply(store, finished_pool(spec, [[0, 0], [0, 0]]), context)[1]
    assert (pool.weight[0, 2], pool.behaviour_logprobs[0, 2, 0], pool.behaviour_logprobs[0, 0, 0]) == (
        1,
        -7,
        0,
    )
    assert not pool.reuses[1].any()  # nothing is stored for that prompt, so its group stays flat


@pytest.mark.slow
def test_a_full_ring_still_rescues_every_prompt_that_was_solved():
    parts = gfcr.generate.sync(), gfcr.filter.reward(scripted), gfcr.replay.reuse_correct(capacity=8)
    run = ScriptedRun(*parts, outcomes=lambda pool, step: step <= 4, prompts=8)
    assert [run.step()[1]["reuse_correct/groups"] for _ in range(8)] == [0] * 4 + [2] * 4


@pytest.mark.slow
def test_later_shaping_is_applied_once_and_an_invalid_answer_is_not_kept():
    reuse = gfcr.replay.reuse_correct()
    penalty = gfcr.Transform(
        name="penalty", apply=lambda s, pool, c: (s, pool.replace(reward=pool.reward - 0.25), {})
    )
    both = gfcr.chain(reuse, penalty)
    spec = make_spec(both, size=2)
    context, solved = make_context(spec), finished_pool(spec, [[1, 0], [1, 0]])
    state, pool, _ = both.apply(
        both.init(spec), solved.replace(valid=solved.valid.at[1, 0].set(False)), context
    )
    pool = both.apply(both.observe(state, pool, context), finished_pool(spec, [[0, 0], [0, 0]]), context)[1]
    assert (pool.reward[0, 2], pool.reuses[:, 2].tolist()) == (0.75, [1, 0])


def test_the_ring_returns_exactly_what_a_list_would_keep():
    spec, capacity, rng = make_spec(prompts=5, groups=3, size=1, tokens=6), 20, np.random.default_rng(0)
    store, add, log, written = Store.empty(spec, capacity, per_prompt=2), jax.jit(Store.add), [], 0
    every_prompt = running_pool(make_spec(groups=5), range(5))
    view = jax.jit(lambda store: store.view(every_prompt, make_spec(groups=5, tokens=6)))
    for step in range(1, 40):
        prompts, lengths = rng.choice(5, 3, replace=False).tolist(), rng.integers(1, 7, (3, 1))
        pool = finished_pool(spec, prompt_ids=prompts, lengths=lengths)
        pool = pool.replace(tokens=jnp.array(rng.integers(1, 99, (3, 1, 6))))
        rows = rng.random(3) < 0.7
        store = add(store, pool, jnp.array(rows)[:, None], step)
        for row in np.flatnonzero(rows):
            log.append((prompts[row], written, pool.tokens[row, 0, : lengths[row, 0]].tolist()))
            written += lengths[row, 0]
        held = view(store).tokens.tolist()
        for prompt in range(5):
            expected = [tokens for p, start, tokens in log if p == prompt and start >= written - capacity][
                -2:
            ]
            found = [[token for token in tokens if token] for tokens in held[prompt] if any(tokens)]
            assert found == expected


def test_the_store_does_not_grow_as_prompts_times_length():
    spec = make_spec(prompts=100_000, tokens=16_384)
    state = jax.eval_shape(lambda: gfcr.replay.reuse_correct(capacity=10**6).init(spec))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 30e6


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "rewards"), [(1.0, [0, 0]), (0.0, [0, 0, 1])])
def test_an_entry_whose_tokens_are_gone_joins_only_a_baseline(weight, rewards):
    def apply(store, pool, context):
        store, pool, _ = store.replay(pool, store.view(pool, context.spec).correct, context, weight)
        store = store.add(pool, pool.finished[:, None] & pool.fresh & pool.correct, context.step)
        return store.replace(live=jnp.zeros_like(store.live)), pool, {}

    forgetful = gfcr.Transform(
        name="forgetful",
        phase="reuse",
        needs=lambda spec: gfcr.Needs(spare_members=1),
        init=lambda spec: Store.empty(spec, per_prompt=1),
        apply=apply,
    )
    run = ScriptedRun(forgetful, outcomes=lambda pool, step: step == 1, prompts=1, group_size=2)
    run.step()
    batch, _ = run.step()
    assert gfcr.testing.by_prompt(batch, batch.reward) == {0: rewards}
