"""An edit with its defaults does what it says, and one that could do nothing is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Origin, Pool, Status, fork
from gfcr_jax.testing import RIGHT, WRONG, ScriptedRun
from tests.support import make_spec, scripted

ONE_EACH = np.ones((3, 1), bool)  # sync holds three rows for a batch of two
ANSWER = {"tokens": np.array([RIGHT, 5]), "length": 2}


def all_wrong_run(edit, phase, spare=1, drops_flat=True):
    mine = gfcr.Transform(
        name="mine",
        phase=phase,
        apply=lambda state, pool, context: (state, edit(pool), {}),
        needs=lambda spec: gfcr.Needs(spare_members=spare),
    )
    drop = [gfcr.control.drop_flat()] if drops_flat else []
    parts = gfcr.generate.sync(), gfcr.filter.reward(scripted), *drop, gfcr.filter.group_advantage()
    whole = gfcr.Recipe(gfcr.chain(*parts)).add(mine).chain
    return ScriptedRun(whole, outcomes=lambda pool, step: False, group_size=3, own_reward=True)


def appending(**fields):
    return lambda pool: pool.append(ONE_EACH, **fields)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "fields"), [("reuse", {"score": 1.0}), ("prepare", {"reward": 1.0}), ("prepare", {})]
)
def test_a_member_appended_with_the_defaults_is_trained_and_says_nothing_of_its_prompt(phase, fields):
    run = all_wrong_run(appending(**ANSWER, **fields), phase)
    batch, metrics = run.step()
    assert batch.ready.all()  # drop_flat sees its outcome
    assert batch.tokens[0, :, :3].tolist() == [[WRONG] * 3] * 3 + [[RIGHT, 5, 0]]
    assert (batch.weight == 1).all()
    assert batch.written[0, 3].tolist() == [True] * 2 + [False] * 6
    # Rewards of 0, 0, 0 and 1 have a mean of 1/4 and a standard deviation of 1/2.
    np.testing.assert_allclose(batch.advantage[..., 0], [[-0.5, -0.5, -0.5, 1.5]] * 2, atol=1e-5)
    assert (batch.behaviour_logprobs[:, 3, :2] == -0.5).all()  # the scripted policy's
    assert len(np.unique(batch.id)) == 8
    sampled = (batch.token_mask & (batch.origin == Origin.SAMPLED)).sum()
    assert (metrics["accuracy"], metrics["tokens/generated"], sampled) == (0, 18, 18)


def test_the_fields_that_append_is_given_win_over_its_defaults():
    def appended(pool):
        pool = pool.replace(admitted=jnp.ones(2, bool))
        fields = {"score": np.array([[0.5], [np.nan]]), "behaviour_logprobs": -2.0, "id": 7}
        return pool.append(ONE_EACH[:2], **ANSWER, **fields, status=Status.TRUNCATED)[0]

    pool = jax.device_get(jax.jit(lambda: appended(Pool.empty(make_spec())))())
    assert (pool.status[0, 0], pool.id[0, 0], pool.next_id) == (Status.TRUNCATED, 7, 0)
    assert (pool.reward[:, 0].tolist(), pool.weight[:, 0].tolist()) == ([0.5, 0], [1, 0])
    assert (pool.behaviour_logprobs[0, 0, 0], pool.correct.any()) == (-2, False)


def test_extend_writes_no_more_than_it_is_given_and_trained_tokens_count_as_the_current_policys():
    def prefix(pool):
        return pool.extend(pool.admitted[:, None], np.array([7, 8]), 5, Origin.STEERED)

    run = all_wrong_run(prefix, "prepare", spare=0, drops_flat=False)
    run.step()
    batch, _ = run.step()
    assert batch.tokens[0, 0, :4].tolist() == [7, 8, WRONG, 0]
    np.testing.assert_allclose(batch.behaviour_logprobs[0, 0, :3], [-0.5, -0.5, -0.2])
    assert batch.version[0, 0, :3].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("edit", "phase", "message"),
    [
        (appending(**ANSWER), "reuse", "no score after filter.reward"),
        (appending(**ANSWER), "score", "no score after filter.reward"),
        (appending(tokens=ANSWER["tokens"], score=1.0), "reuse", "no length"),
        (appending(tokens=ANSWER["tokens"], length=5, score=1.0), "reuse", "length=5 but 2 tokens"),
        (appending(**ANSWER, score=1.0), "select", "phase='reuse'"),
        (appending(**ANSWER, score=1.0), "generate", "phase='reuse'"),
        (appending(**ANSWER, score=1.0), "advantage", "phase='reuse'"),
        (appending(**ANSWER, score=1.0, weight=0), "prepare", "weight= or valid=.*phase='reuse'"),
        (appending(**ANSWER, score=1.0, valid=False), "prepare", "weight= or valid=.*phase='reuse'"),
        (appending(**ANSWER, scores=1.0), "reuse", "scores=..., which is no field"),
        (appending(**ANSWER, score=np.ones(3)), "reuse", r"score of the shape \(3, 1\)"),
        (appending(tokens=np.ones(9, int), length=9), "reuse", r"tokens of the shape \(3, 1, 8\)"),
        (lambda pool: pool.append(pool.finished, score=1.0)[0], "reuse", r"rows\[:, None\]"),
        (lambda pool: pool.drop(pool.admitted), "prepare", "phase='drop'"),
        (lambda pool: pool.drop(pool.correct), "drop", r"rows of the shape \(3,\)"),
        (lambda pool: pool.abandon(pool.correct), "generate", r"rows of the shape \(3,\)"),
        (lambda pool: pool.reopen(True, 4), "generate", "phase='reopen'"),
        (lambda pool: pool.resize(True, 2), "score", "phase='prepare'"),
        (lambda pool: pool.recall(jnp.zeros(8), 1, 3)[0], "prepare", "phase='select'"),
        (lambda pool: pool.add_advantage(1.0), "prepare", "phase='advantage'"),
        (lambda pool: pool.add_advantage(pool.reward), "advantage", r"values\[..., None\]"),
        (lambda pool: pool.extend(pool.admitted, np.array([7]), 1), "prepare", "members of the shape"),
        (lambda pool: fork(pool, ONE_EACH, 0 * ONE_EACH, 1 * ONE_EACH)[0], "reopen", r"Needs\(members="),
    ],
)
def test_an_edit_that_would_do_nothing_or_the_wrong_thing_is_refused(edit, phase, message):
    run = all_wrong_run(edit, phase)
    with pytest.raises(gfcr.UserError, match=f"mine.*{message}"):
        run.collect.eval_shape(run.state, 1)


def test_appending_to_groups_that_have_no_place_is_refused():
    run = all_wrong_run(appending(**ANSWER, score=1.0), "reuse", spare=0)
    with pytest.raises(gfcr.UserError, match=r"mine.*Needs\(spare_members=1\)"):
        run.collect.eval_shape(run.state, 1)
