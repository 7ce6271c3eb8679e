"""min-p and the repetition penalty: as transformers defines them, and the same for sampler and learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax.engine import SamplingRule
from gfcr_jax.replay import speculate
from tests.engine.test_speculation import with_earlier
from tests.support import Sampling, tiny_model

PROMPTS = [[3, 4, 5], [7], [1, 0, 0, 2, 9, 8, 0, 6, 5]]
RULE = SamplingRule(top_k=9, min_p=0.1, repetition_penalty=1.7)


def by_hand(logits, earlier, temperature):
    logits = np.array(logits, float)
    for token in set(earlier):
        logits[token] = logits[token] / 1.7 if logits[token] > 0 else logits[token] * 1.7
    chances = np.exp(logits / temperature)
    chances[(chances < np.sort(chances)[-9]) | (chances < 0.1 * chances.max())] = 0
    return chances / chances.sum()


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [False, True])
def test_sampler_and_learner_give_the_logprobs_worked_out_token_by_token(drafts):
    rig = Sampling(PROMPTS, tokens=7, rule=RULE)
    pool = rig.decode(rig.start(0.7))
    if drafts:
        truth, rig = pool, Sampling(PROMPTS, tokens=7, rule=RULE, draft=speculate(3).draft)
        pool = rig.decode(with_earlier(rig.start(0.7), jnp.where(truth.token_mask, truth.tokens, -1)))
        assert pool.decode_state.usage.accepted > 0
    pool = jax.device_get(pool.replace(decode_state=None))
    expected, forward = np.zeros(pool.tokens.shape), jax.jit(lambda tokens: tiny_model()(tokens[None])[0])
    for row, member in np.ndindex(pool.length.shape):
        tokens, start = [*PROMPTS[row], *pool.tokens[row, member]], len(PROMPTS[row])
        logits = np.asarray(forward(np.pad(tokens, (0, 16 - len(tokens)))))
        for at in range(start, start + pool.length[row, member]):
            expected[row, member, at - start] = np.log(by_hand(logits[at - 1], tokens[:at], 0.7)[tokens[at]])
    learned, _ = jax.jit(lambda pool: rig.forward(rig.model, pool, rig.table, pool.token_mask))(pool)
    np.testing.assert_allclose(pool.behaviour_logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(learned, expected, atol=1e-4)


def test_min_p_keeps_what_is_at_least_that_share_of_the_likeliest():
    kept = SamplingRule(min_p=0.3).truncate(jnp.log(jnp.array([[0.5, 0.26, 0.14, 0.1]])))
    assert np.isfinite(kept).tolist() == [[True, True, False, False]]


@pytest.mark.torch
def test_the_rule_is_that_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    logits, earlier = np.float32(3 * rng.normal(size=(20, 30))), rng.integers(30, size=(20, 8))
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.7),
            transformers.TopKLogitsWarper(9),
            transformers.MinPLogitsWarper(0.1),
        ]
    )(torch.tensor(earlier), torch.tensor(logits))
    ours = RULE.truncate(logits * RULE.penalty(jnp.array(logits), jnp.array(earlier)))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
