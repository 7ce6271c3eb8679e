"""What the update logs about its KL term and its learning rate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import objectives
from gfcr_jax.core import GroupStatus, Origin
from gfcr_jax.step._learner import Learner
from gfcr_jax.step._policy import split_model
from gfcr_jax.training._learning_rate import applied_rate
from gfcr_jax.training._method import build_optimizer
from tests.support import (
    dense_logprobs,
    finished_pool,
    make_spec,
    numbers,
    packed_forward,
    table,
    tiny_model,
)

PROMPTS = [[3, 4], [7]]
RATE = 1e-9  # so that the second minibatch sees the weights of the first


@pytest.fixture(scope="module")
def learned():
    """The batch, and the metrics of a step over it and of one over no group."""
    batch = finished_pool(make_spec(size=2, tokens=3))
    batch = batch.with_group_status(batch.finished, GroupStatus.READY).replace(
        tokens=jnp.arange(12).reshape(2, 2, 3) % 11, origin=batch.origin.at[:, 1].set(Origin.REPLAYED)
    )
    settings = gfcr.default_config().optimizer
    settings.update(algorithm="sgd", learning_rate=RATE, warmup_updates=3)
    learner = Learner(
        objective=objectives.grpo(),
        optimizer=build_optimizer(settings),
        applied_rate=applied_rate(settings),
        forward=packed_forward(16),
        kl_weight=0.1,
        minibatches=2,
    )
    policy, params = split_model(tiny_model(num_layers=1), dtype=jnp.float32, lora=None)
    reference = split_model(tiny_model(seed=1, num_layers=1), dtype=jnp.float32, lora=None)[1]
    inputs = params, learner.optimizer.init(params), policy.replace(initial=reference)
    learn = jax.jit(lambda batch: learner.learn(*inputs, batch, table(PROMPTS), 0)[2])
    return batch, numbers(learn(batch)), numbers(learn(batch.replace(weight=0 * batch.weight)))


def test_kl_is_the_mean_over_the_tokens_of_the_kl_term(learned):
    batch, metrics, _ = learned
    current, reference = (dense_logprobs(tiny_model(seed=n, num_layers=1), PROMPTS, batch) for n in (0, 1))
    k3 = np.minimum(np.expm1(reference - current) - (reference - current), 10)
    assert metrics["kl"] == pytest.approx(k3[:, 0].mean(), rel=1e-3)
    assert metrics["kl"] != pytest.approx(k3.mean(), rel=1e-2)


def test_the_learning_rate_is_the_mean_over_the_updates_taken(learned):
    _, metrics, idle = learned
    assert metrics["learning_rate"] / RATE == pytest.approx((1 / 4 + 2 / 4) / 2)
    assert idle["updates"] == 0
    assert np.isnan(idle["learning_rate"])  # which the log leaves out
