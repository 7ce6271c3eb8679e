import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import filter, generate
from gfcr_jax.core import Origin
from gfcr_jax.core._prompts import read_record
from gfcr_jax.testing import RIGHT, ScriptedRun
from tests.support import applied, known, make_spec, running_pool, scripted


@pytest.mark.slow
def test_a_plan_is_asked_for_and_answered_with_a_turn_that_gets_no_loss():
    parts = generate.plan_first("Plan.", strength=1.0), generate.sync(), filter.reward(scripted)
    run = ScriptedRun(
        *parts,
        filter.group_advantage(),
        outcomes=lambda pool, step: True,
        lengths=lambda pool, step: jnp.where(pool.length > 2, 5, 2),
    )
    batch, metrics = run.step()
    assert (batch.length == 5).all() and batch.assisted.all()
    assert (batch.tokens[..., :5] == [RIGHT, RIGHT, 7, RIGHT, RIGHT]).all()
    assert (batch.origin[..., 2] == Origin.GUIDANCE).all()
    assert (batch.written[..., :5] == np.array([1, 1, 0, 1, 1])).all()
    assert [read_record(each)["prompt"] for each in batch.records] == [f"p{i} Plan." for i in batch.prompt_id]
    assert (metrics["plan_first/turns"], metrics["tokens/generated"]) == (8, 32)


@pytest.mark.parametrize(
    ("strength", "shares"), [("adaptive", [0.8, 0]), (0.25, [0.25, 0.25]), (lambda rate: rate, [0, 1])]
)
def test_the_share_of_groups_helped_follows_the_success_rate(strength, shares):
    hint = generate.hint("answer", strength=strength)
    spec = make_spec(hint, prompts=400, groups=400, size=1, tokens=2)
    history = known(1000, [0] * 200 + [1000] * 200)
    _, pool, _ = applied(hint, running_pool(spec, list(range(400))), spec, history=history)
    np.testing.assert_allclose(pool.assisted.reshape(2, 200).mean(axis=1), shares, atol=0.09)
    np.testing.assert_array_equal(pool.own_prompt.length > 0, pool.assisted[:, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: generate.hint("answer", strength=1.5), "chance from 0 to 1"),
        (lambda: generate.hint(3), "a column's name"),
        (lambda: generate.few_shot([{"prompt": "1"}]), "a `completion`"),
        (lambda: generate.reflect(""), "some text"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(gfcr.UserError, match=message):
        make()
