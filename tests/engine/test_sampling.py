import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax.engine._sampling import SamplingRule, draw, tempered_logits
from gfcr_jax.step._forward._head import Targets, head_logprobs


def sampled_as(tokens, temperatures):
    zeros = jnp.zeros_like(tokens)
    return Targets(tokens, temperatures, zeros > 0, zeros, zeros)


def both_sides(logits, temperature, rule, count=64):
    """Tokens with the sampler's and the learner's log-probs. The head is the identity."""
    hidden, head = jnp.tile(jnp.array(logits, jnp.float32), (count, 1)), jnp.eye(len(logits))
    temperatures, keys = jnp.full(count, temperature), jax.random.split(jax.random.key(0), count)
    tokens, sampled = draw(
        keys, rule.truncate(tempered_logits(hidden, head, temperatures)), temperatures == 0
    )
    learned, *_ = head_logprobs(
        hidden, head, sampled_as(tokens, temperatures), tokens >= 0, rule=rule, chunk=32
    )
    return np.asarray(tokens), np.asarray(sampled), np.asarray(learned)


def test_temperature_is_on_both_sides():
    tokens, sampled, learned = both_sides([2, 0], 0.5, SamplingRule())
    first = tokens.tolist().index(0)
    np.testing.assert_allclose([sampled[first], learned[first]], -0.01815, atol=1e-5)


@pytest.mark.parametrize("rule", [SamplingRule(top_k=2), SamplingRule(top_p=0.7)])
def test_truncation_renormalises_on_both_sides(rule):
    tokens, sampled, learned = both_sides(np.log([0.5, 0.3, 0.2]), 1.0, rule)
    assert set(tokens) == {0, 1}
    np.testing.assert_allclose(np.exp(sampled), np.array([0.625, 0.375])[tokens], rtol=1e-5)
    np.testing.assert_allclose(np.exp(learned - sampled), 1, rtol=1e-5)


def test_a_token_that_fell_out_of_the_kept_set_keeps_a_finite_logprob_and_gradient():
    def logprob(hidden):
        ones = jnp.ones(1)
        return head_logprobs(
            hidden, jnp.eye(4), sampled_as(jnp.array([3]), ones), ones > 0, rule=SamplingRule(2), chunk=1
        )[0][0]

    value, gradient = jax.value_and_grad(logprob)(jnp.log(jnp.array([[0.4, 0.3, 0.2, 0.1]])))
    assert np.exp(value) == pytest.approx(0.125)
    np.testing.assert_allclose(gradient[0], [-0.5, -0.375, 0, 0.875], atol=1e-6)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (0, 0.01), (7, 1.0), (20, 0.6), (500, 0.999)])
def test_truncation_keeps_what_sorting_would(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, (20, 100)).astype(np.float32)
    kept = np.isfinite(SamplingRule(top_k, top_p).truncate(jnp.array(logits)))
    for row, found in zip(logits, kept, strict=True):
        order = np.argsort(-row)[: top_k or None]
        shares = np.exp(row[order].astype(float)) / np.exp(row[order].astype(float)).sum()
        assert set(np.flatnonzero(found)) == set(order[np.cumsum(shares) - shares < top_p])


def test_draws_follow_the_distribution_across_blocks():
    probabilities, count = np.random.default_rng(0).dirichlet(np.full(37, 3.0)), 60_000
    tokens, sampled, _ = both_sides(np.log(probabilities), 1.0, SamplingRule(), count)
    expected = probabilities * count
    assert (
        (np.bincount(tokens, minlength=37) - expected) ** 2 / expected
    ).sum() < 68  # chi-square, p = 0.001
    np.testing.assert_allclose(sampled, np.log(probabilities)[tokens], atol=1e-5)


def test_temperature_zero_takes_the_best_token_not_the_heaviest_block():
    assert set(both_sides([1.0, 1.0, 1.0, 1.0, 1.1, -9, -9, -9, -9], 0.0, SamplingRule())[0]) == {4}
