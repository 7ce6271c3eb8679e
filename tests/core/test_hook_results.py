"""A part that returns the wrong thing is named, with the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import objectives
from gfcr_jax.core import Pool
from tests.support import make_context, make_spec


def trace(**hooks):
    """Calls every hook of a transform, and compiles nothing."""
    whole = gfcr.chain(gfcr.Transform(name="mine", **{"init": lambda spec: {"n": np.zeros(3)}} | hooks))
    spec = make_spec(whole)

    def one_round():
        context = make_context(spec)
        state, pool, _ = whole.apply(whole.init(spec), Pool.empty(spec, whole.columns(spec)), context)
        return whole.end_step(whole.observe(state, pool, context), context)

    return jax.eval_shape(one_round)


def reporting(value):
    return lambda state, pool, context: (state, pool, {"x": value})


def replacing(**fields):
    return lambda state, pool, context: (state, pool.replace(**fields), {})


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("init", lambda: 0, r"function of \(spec\)"),
        ("init", {"n": 0}, "not a dict"),
        ("init", lambda spec: {"mode": "fast"}, r"'fast' for state\['mode'\].*closure"),
        ("init", lambda spec: set(), "a set for state"),
        ("needs", lambda spec: None, r"gfcr.Needs\(...\).*not None"),
        ("needs", gfcr.Needs(members=8), "not a Needs"),
        ("columns", lambda spec: ["tries"], "must return a dict"),
        ("columns", lambda spec: {"tries": None}, "None for the column 'tries'"),
        ("apply", lambda pool, context: pool, r"function of \(state, pool, context\)"),
        ("apply", lambda state, pool, context: None, "not None"),
        ("apply", lambda state, pool, context: (state, pool), "return state, pool, {}"),
        ("apply", lambda state, pool, context: (pool, state, {}), r"not \(a Pool, a dict, a dict\)"),
        ("apply", lambda state, pool, context: ({"m": 0}, pool, {}), r"lost state\['n'\] and added"),
        ("apply", lambda state, pool, context: ({"n": "text"}, pool, {}), r"float32\[3\] to 'text'"),
        ("apply", replacing(reward=0.0), r"pool.reward from float32\[2,4\] to 0.0"),
        ("apply", replacing(reward=None), "lost pool.reward"),
        ("apply", replacing(weight=np.ones((2, 4), bool)), r"to bool\[2,4\].*cast back"),
        ("apply", replacing(columns={"tries": np.zeros(2)}), r"\['tries'\].*columns=lambda"),
        ("apply", reporting("high"), "'high' as 'x'.*one number"),
        ("apply", reporting(None), "None as 'x'"),
        ("apply", reporting({"y": 1}), "a dict as 'x'"),
        ("apply", reporting(gfcr.Mean(np.zeros(2), np.ones(2))), "the array 'x'"),
        ("observe", lambda state, pool, context: None, "got a dict and returned None"),
        ("observe", lambda state, pool, context: (state, pool, {}), "Return one state"),
        ("observe", lambda state, pool, context: {"n": pool.reward}, r"float32\[3\] to float32\[2,4\]"),
        ("end_step", lambda state, pool, context: state, r"function of \(state, context\)"),
        ("end_step", lambda state, context: {"n": state["n"] > 0}, r"to bool\[3\]"),
    ],
)
def test_a_transform_that_breaks_the_protocol_is_named_with_its_hook(hook, function, message):
    with pytest.raises(gfcr.UserError, match=f"mine.{hook} .*{message}"):
        trace(**{hook: function})


def test_a_state_may_hold_keys_and_python_numbers_and_a_hook_may_be_jitted():
    state = trace(
        init=jax.jit(lambda spec: {"key": jax.random.key(0), "rate": 0.5}, static_argnums=0),
        end_step=lambda state, context: {"key": context.key, "rate": 1.0},
        apply=reporting(np.float64(2)),
    )
    assert state["mine"]["rate"].dtype == jnp.float32


def loss_of(token_loss):
    table = np.ones((2, 3), np.float32)  # two rollouts, which would unpack as a loss and its statistics
    batch = objectives.Batch(*[table] * 5, mask=table > 0, origin=np.int8(0 * table), weight=table[:, 0])
    return objectives.Objective(token_loss=token_loss).loss(batch)


@pytest.mark.parametrize(
    ("token_loss", "message"),
    [
        (lambda batch: batch.logprobs, r"not float32\[2,3\].*return losses, {}"),
        (lambda batch: (batch.logprobs, None), "return losses, {}"),
        (lambda batch: (batch.logprobs, {}, {}), r"must return \(losses, statistics\)"),
        (lambda batch: (batch.logprobs.mean(), {}), "Do not sum or average"),
        (lambda batch: (batch.logprobs.sum(axis=1), {}), r"shape \(2, 3\), not float32\[2\]"),
        (lambda batch: (batch.mask, {}), "a float loss"),
        (lambda batch: (batch.logprobs, {"weight": batch.weight}), r"as 'weight'.*values\[:, None\]"),
        (lambda batch: (batch.logprobs, {"note": "text"}), "'text' as 'note'"),
        (lambda logprobs, advantage: 0, r"function of \(batch\)"),
    ],
)
def test_an_objective_that_breaks_the_protocol_is_named(token_loss, message):
    with pytest.raises(gfcr.UserError, match=f"objective's token_loss.*{message}"):
        loss_of(token_loss)


def test_an_objective_may_give_a_value_a_rollout_and_report_a_number():
    loss, statistics = loss_of(jax.jit(lambda batch: (3 * batch.logprobs[:, :1], {"beta": 0.5})))
    assert (loss, statistics) == (3, {"beta": 0.5})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completion_lengths: None, "returned None"),
        (lambda completion_lengths: (completion_lengths, {}), r"returned \(int32\[8\], a dict\)"),
        (lambda completion_lengths: "good", "returned 'good'"),
        (lambda completion_lengths: completion_lengths * 1j, "real numbers"),
        (lambda completion_ids: completion_ids == 1, r"shape \(8, 8\).*axis=1"),
        (lambda completion_lengths: [1 if n > 2 else 0 for n in completion_lengths], "jnp.where"),
        (lambda completion_lengths: np.sqrt(completion_lengths), "jax.numpy"),
    ],
)
def test_a_jax_reward_that_returns_the_wrong_thing_is_named(function, message):
    spec, reward = make_spec(), gfcr.filter.jax_reward(function)
    with pytest.raises(gfcr.UserError, match=f"JAX reward '<lambda>'.*{message}"):
        jax.eval_shape(lambda: reward.values(Pool.empty(spec), None, make_context(spec)))
