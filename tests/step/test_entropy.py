"""What objectives may use beyond log-probs: entropy with its gradient, a survey, a state, several passes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gfcr_jax import UserError, objectives
from gfcr_jax.core import Origin
from gfcr_jax.engine import SamplingRule
from gfcr_jax.step._forward._head import Targets, head_logprobs
from gfcr_jax.step._policy import split_model
from tests.step.test_learner import PROMPTS, TABLE, assert_close, learn, learner, sampled
from tests.support import tiny_model


def dense_batch(model, pool):
    """The objective's batch from one plain forward pass a rollout."""
    pool, tables = jax.device_get(pool), []
    for row, prompt in enumerate(PROMPTS):
        tokens = np.concatenate([np.tile(prompt, (4, 1)), pool.tokens[row]], axis=1)
        every = jax.nn.log_softmax(model(tokens)[:, len(prompt) - 1 : -1])
        chosen = jnp.take_along_axis(every, pool.tokens[row][..., None], axis=-1)[..., 0]
        tables.append((chosen, -(jnp.exp(every) * every).sum(axis=-1)))
    logprobs, entropy = map(jnp.concatenate, zip(*tables, strict=True))
    rest = pool.behaviour_logprobs, None, pool.advantage, pool.token_mask, pool.origin, pool.weight
    rest = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rest)
    return objectives.Batch(logprobs, jax.lax.stop_gradient(logprobs), *rest, entropy=entropy)


def dense_gradient(loss_of, pool):
    policy, params = split_model(tiny_model(), dtype=jnp.float32, lora=None)
    return jax.jit(jax.grad(lambda params: loss_of(dense_batch(policy.model(params), pool))))(params)


@pytest.mark.parametrize(
    "objective",
    [
        pytest.param(
            objectives.top_entropy(objectives.entropy_bonus(weight=0.5), share=0.3), marks=pytest.mark.slow
        ),
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (objectives.clip_cov(0.1, low=0.1), objectives.kl_cov(0.1), objectives.dppo())
        ),
    ],
    ids=lambda objective: objective.made_by.function,
)
def test_invariant_5_the_gradient_is_that_of_a_plain_forward_pass(objective):
    expected = dense_gradient(lambda batch: objective.loss(batch, correction="truncate")[0], sampled())
    assert_close(learn(learner(objective), sampled())[0], expected)


@pytest.mark.slow
def test_supervised_tokens_get_cross_entropy_whatever_the_objective_and_the_temperature():
    pool = sampled()
    pool = pool.replace(origin=jnp.full_like(pool.origin, Origin.SUPERVISED), advantage=1.0 * pool.token_mask)
    expected = dense_gradient(lambda batch: -batch.logprobs.mean(where=batch.mask), pool)
    odd = pool.replace(temperature=pool.temperature * 0.5, behaviour_logprobs=0 * pool.behaviour_logprobs)
    subject = learner(objectives.entropy_bonus(objectives.dppo(), weight=1), correction="mask_stale")
    rule = SamplingRule(top_k=2, repetition_penalty=2.0)
    subject = dataclasses.replace(subject, forward=dataclasses.replace(subject.forward, rule=rule))
    moved, _, metrics = learn(subject, odd, version=3)
    assert_close(moved, expected)
    assert metrics["tokens/supervised"] == pool.length.sum() and metrics["tokens/trained"] == 0


def head(hidden, rule):
    zeros = jnp.zeros(1, int)
    targets = Targets(zeros + 1, jnp.full(1, 0.5), zeros > 0, zeros, zeros + 2)
    sequences = jnp.array([[0, 2, 1]])
    return head_logprobs(hidden, jnp.eye(4), targets, zeros == 0, rule=rule, chunk=1, sequences=sequences)


def test_the_gradients_of_entropy_and_logprob_pass_through_temperature_penalty_and_top_k():
    def plain(hidden):
        every = jax.nn.log_softmax((hidden[0] * jnp.array([1 / 2, 1, 2, 1]))[:3] / 0.5)
        return every[1] - 3 * (jnp.exp(every) * every).sum()

    def ours(hidden):
        logprobs, entropy, _ = head(hidden, SamplingRule(top_k=3, repetition_penalty=2.0))
        return logprobs[0] + 3 * entropy[0]

    hidden = jnp.array([[0.8, 0.3, -0.2, -3.0]])
    assert_close(jax.jit(jax.value_and_grad(ours))(hidden), jax.jit(jax.value_and_grad(plain))(hidden))


def test_an_objective_that_reads_no_entropy_pays_for_none():
    def logarithms(objective):
        subject, (policy, params) = (
            learner(objective),
            split_model(tiny_model(), dtype=jnp.float32, lora=None),
        )
        traced = jax.make_jaxpr(subject.learn)(
            params, subject.optimizer.init(params), policy, sampled(), TABLE, 0
        )
        return str(traced).count(" = log ")

    # The entropy's backward pass takes one more.
    assert logarithms(objectives.entropy_bonus()) == logarithms(objectives.grpo()) + 1


@pytest.mark.slow
def test_two_passes_are_two_updates_against_the_same_old_policy():
    policy, params = split_model(tiny_model(), dtype=jnp.float32, lora=None)
    objective, pool, start = objectives.grpo(), sampled(), params
    old = dense_batch(tiny_model(), pool).logprobs

    @jax.jit
    @jax.grad
    def gradient(params):
        return objective.loss(dense_batch(policy.model(params), pool).replace(old_logprobs=old))[0]

    for _ in range(2):
        params = optax.tree.sub(params, gradient(params))
    moved, _, metrics = learn(learner(num_iterations=2), pool)
    assert_close(moved, optax.tree.sub(start, params), atol=1e-5)
    assert metrics["updates"] == 2 and metrics["clip_ratio/region_mean"] > 0
    assert metrics["microbatches/tokens"] == 2 * metrics["microbatches/forward_tokens"]


def entropies(value):
    table = np.zeros((1, 2))
    return objectives.Batch(table, table, table, None, table, table == 0, table, np.ones(1), table + value)


def test_the_controller_rises_while_entropy_is_low_and_is_off_while_it_is_not():
    objective, state, applied = objectives.target_entropy(target=1, step=0.1, max_weight=0.25), None, []
    for entropy in (2, 0.5, 0.5, 0.5, 0.5, 2, 0.5, 0.5):
        batch = entropies(entropy)
        batch = batch.replace(values=objective.values_for(batch, state))
        applied.append(-float(objective.loss(batch)[0]) / entropy)
        state = objective.next_state(batch)
    assert applied == pytest.approx([0, 0, 0.1, 0.2, 0.25, 0.25, 0, 0.25])


def test_mistakes_in_an_objective_are_named():
    with pytest.raises(UserError, match="Give its numbers by name"):
        objectives.entropy_bonus(0.01)
    with pytest.raises(UserError, match="needs_advantage=False"):
        objectives.Objective(token_loss=print, regulariser=print, needs_advantage=True)
    forgetful = objectives.Objective(token_loss=print, update=lambda batch: {"count": 1})
    with pytest.raises(UserError, match=r"'count'.*state="):
        forgetful.next_state(entropies(0).replace(values={}))
