"""Each guard acts where its method would do harm, and does nothing in the regime of the method's paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import control, filter
from gfcr_jax.core import History
from gfcr_jax.testing import ScriptedRun
from tests.support import applied, coin, finished_pool, make_context, make_spec


def prompts_of(*parts, steps, **options):
    run = ScriptedRun(*parts, **options)
    batches = (run.step()[0] for _ in range(steps))
    return [batch.prompt_id[batch.ready].tolist() for batch in batches]


@pytest.mark.slow
def test_breadth_returns_once_a_selector_has_narrowed_to_a_few_prompts():
    options = {"outcomes": coin(lambda prompt: jnp.where(prompt < 4, 0.5, 1)), "group_size": 16}
    options |= {"prompts": 64, "groups": 4, "steps": 80}
    alone, guarded = (
        prompts_of(control.retire_solved(), *guard, **options)[-32:]
        for guard in ([], [control.keep_breadth()])
    )
    assert len({*np.concatenate(alone)}) <= 4 and len({*np.concatenate(guarded)}) >= 64 / 2
    # The selector keeps half of every batch for the four open prompts.
    assert all(sum(prompt < 4 for prompt in batch) >= 2 for batch in guarded)


@pytest.mark.full
@pytest.mark.parametrize(("open_prompts", "groups"), [(4, 4), (32, 2)], ids=["large batch", "many prompts"])
def test_breadth_changes_nothing_with_a_large_batch_or_enough_open_prompts(open_prompts, groups):
    options = {"outcomes": [[1, 0]] * open_prompts + [[1, 1]] * 32, "groups": groups, "steps": 50}
    guarded = prompts_of(control.retire_solved(), control.keep_breadth(4), **options)
    assert guarded == prompts_of(control.retire_solved(), **options)


@pytest.mark.parametrize(
    ("passing", "options", "dropped"),
    [(5, {}, [False, True]), (30, {}, [True, True]), (5, {"min_passing": 0}, [True, True])],
)
def test_vcrl_keeps_rare_successes_only_while_few_prompts_reach_its_threshold(passing, options, dropped):
    spec, drop = make_spec(prompts=100), control.drop_low_variance(0.8, **options)
    history = History(jnp.full(100, 4), jnp.where(jnp.arange(100) < passing, 2, 4), jnp.zeros(100))
    context = gfcr.core.Context(**vars(make_context(spec)) | {"history": history})
    _, pool, _ = drop.apply(drop.init(spec), finished_pool(spec, [[1, 0, 0, 0], [0, 0, 0, 0]]), context)
    assert pool.discarded.tolist() == dropped


@pytest.mark.parametrize(("keep_failed", "bucket"), [(False, 0), (True, 1)])
def test_a_prompt_whose_fresh_rollouts_all_fail_leaves_its_bucket(keep_failed, bucket):
    spec, buckets = make_spec(groups=1), control.success_buckets(keep_failed=keep_failed)
    state = buckets.init(spec).replace(started=jnp.array(True))
    for scores in ([1, 0, 0, 0], [0, 0, 0, 0]):
        state = buckets.observe(state, finished_pool(spec, [scores]), make_context(spec))
    assert state.bucket[0] == bucket


@pytest.mark.parametrize(
    ("second_reward", "guarded", "is_whole"), [(1, True, True), (0.9, True, False), (1, False, False)]
)
def test_gfpo_keeps_a_whole_group_only_if_its_concise_half_teaches_nothing(second_reward, guarded, is_whole):
    spec = make_spec(groups=1)
    pool = finished_pool(spec, [[1, second_reward, 1, 0]], lengths=[[6, 6, 8, 2]])
    _, pool, _ = applied(filter.keep_concise(whole_if_flat=guarded), pool, spec)
    assert pool.valid.tolist() == [[True, True, is_whole, is_whole]]


def test_hints_that_work_are_trained_on():
    parts = gfcr.replay.retry_with_hint(retries=4), filter.guard_hints()
    batch, metrics = ScriptedRun(*parts, outcomes=[[0, 0, 1, 0, 1, 1]], group_size=2).step()
    assert batch.weight.tolist() == [[1, 1, 1, 0, 1, 1]] and metrics["guard_hints/success"] == 0.75


def test_a_model_that_can_answer_at_once_keeps_its_bonus():
    parts = control.think_or_not(), filter.thinking_advantage(bonus=0.05), filter.guard_thinking()
    batch, _ = ScriptedRun(*parts, outcomes=[[1, 1, 0, 1]]).step()
    np.testing.assert_allclose(batch.advantage[0, :, 0], [0.05, 0, -0.95, 0], atol=1e-6)


@pytest.mark.parametrize(("floor", "fallen"), [(0.5, 0), (0, 0.4)])
def test_cispo_stops_pushing_down_a_token_that_has_fallen_by_half(floor, fallen):
    new, old = np.log([[0.2, 0.3, 0.2]]), np.log([[0.5, 0.5, 0.5]])
    batch = gfcr.objectives.Batch(
        logprobs=new,
        old_logprobs=old,
        behaviour_logprobs=old,
        reference_logprobs=None,
        advantage=np.array([[-1.0, -1, 1]]),
        mask=np.ones((1, 3), bool),
        origin=np.zeros((1, 3)),
        weight=np.ones(1),
    )
    objective = gfcr.objectives.cispo(floor=floor)
    gradient = jax.grad(lambda logprobs: objective.loss(batch.replace(logprobs=logprobs))[0])(new)
    np.testing.assert_allclose(3 * gradient[0], [fallen, 0.6, -0.4], atol=1e-6)


@pytest.mark.slow
def test_breadth_never_admits_a_prompt_that_was_just_recalled():
    parts = control.retire_solved(), control.success_buckets(start_at=0), control.keep_breadth()
    outcomes = [[1, 1, 0, 0]] * 3 + [[1, 1, 1, 1]] * 13
    assert all(len(set(ids)) == len(ids) for ids in prompts_of(*parts, outcomes=outcomes, groups=4, steps=60))


def test_replay_runs_out_once_no_fresh_group_comes():
    parts = gfcr.replay.reuse_groups(0.5, max_age=30, max_reuses=2), control.drop_flat()
    run = ScriptedRun(*parts, outcomes=lambda pool, step: (step == 1) & (pool.id % 2 == 0), groups=2)
    assert [run.step()[1]["groups/trained"] for _ in range(7)] == [2, 1, 1, 1, 1, 0, 0]
