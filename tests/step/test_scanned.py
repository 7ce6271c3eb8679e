"""The loop over layers gives the plain decoder's gradients, at a size that does not grow with depth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gfcr_jax import models, objectives
from gfcr_jax.step._learner import Learner
from gfcr_jax.step._policy import Lora, split_model
from tests.support import dense_logprobs, finished_pool, make_spec, packed_forward, table, tiny_model

PROMPTS = [[3, 4, 5], [1, 0, 0, 2, 9, 8, 0, 6, 5]]


class SumOfLogprobs:
    def values_for(self, batch, state):
        return {}

    def next_state(self, batch):
        return {}

    def loss(self, batch, **options):
        return (batch.mask * batch.logprobs).sum(), {}


def gradients(forward, policy, batch, prompts=PROMPTS):
    learner = Learner(objective=SumOfLogprobs(), optimizer=optax.sgd(1.0), forward=forward)
    mask = batch.token_mask
    return jax.jit(
        lambda params, policy: models.unstacked(
            learner.gradients(params, policy, batch, table(prompts), mask, mask)[0]
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "dtype", "form"),
    [
        ("gemma3", None, "float32", {"attention": "blockwise"}),
        pytest.param("qwen2", None, "bfloat16", {"remat": True}, marks=pytest.mark.full),
        pytest.param("qwen3_5", None, "float32", {}, marks=pytest.mark.full),
        pytest.param("qwen3_5", Lora(2, 4.0, ["v_proj"]), "float32", {}, marks=pytest.mark.full),
        pytest.param("qwen3_5_moe", None, "float32", {"remat": True}, marks=pytest.mark.full),
        pytest.param(
            "granitemoe", Lora(2, 4.0, ["experts", "q_proj"]), "float32", {}, marks=pytest.mark.full
        ),
        pytest.param("smollm3", None, "float32", {}, marks=pytest.mark.full),
        pytest.param("mistral", Lora(2, 4.0, None), "float32", {}, marks=pytest.mark.full),
        pytest.param("qwen3", Lora(2, 4.0, ["v_proj"]), "bfloat16", {}, marks=pytest.mark.full),
    ],
)
def test_gradients_summed_over_microbatches_of_two_sizes_are_the_plain_ones(
    family, lora, dtype, form, request
):
    model = models.load(request.config.rootpath / "tests" / "models" / "fixtures" / family)
    policy, params = split_model(model, dtype=dtype, lora=lora)
    params = jax.tree.map(lambda weight: weight + 0.1, params) if lora else params
    batch = finished_pool(make_spec(groups=2, size=3, tokens=30), lengths=[[30, 11, 9], [6, 28, 7]])
    batch = batch.replace(tokens=jax.random.randint(jax.random.key(0), batch.tokens.shape, 0, 10))
    forward, exact = (
        packed_forward(24, 40, usual=24, **form),
        split_model(model, dtype="float32", lora=lora)[0],
    )
    assert set(forward.plan(batch, table(PROMPTS), batch.token_mask).sizes.tolist()) == {40, 24, 0}

    def assert_close(found, expected):
        error = {"float32": 1e-4, "bfloat16": 0.15}[dtype] * np.linalg.norm(expected)
        assert np.linalg.norm(found - expected) < error

    expected = jax.jit(jax.grad(lambda params: dense_logprobs(exact.model(params), PROMPTS, batch).sum()))(
        params
    )
    jax.tree.map(assert_close, gradients(forward, policy, batch)(params, policy), expected)


@pytest.mark.slow
def test_a_common_tokens_bfloat16_gradient_counts_every_use():
    """One-token rollouts that are all alike. A running sum in bfloat16 would stop at 256 of them."""
    policy, params = split_model(tiny_model(), dtype="bfloat16", lora=None)
    batch = finished_pool(make_spec(groups=1, size=1024, tokens=1), lengths=1)
    batch = batch.replace(tokens=jnp.ones_like(batch.tokens))
    found = gradients(packed_forward(1024), policy, batch, [[3]])(params, policy)["embedding"][3]
    one = jax.grad(lambda params: jax.nn.log_softmax(policy.model(params)([[3]])[0, 0])[1])
    assert np.linalg.norm(found) == pytest.approx(
        1024 * np.linalg.norm(jax.jit(one)(params)["embedding"][3]), rel=0.05
    )


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_compiled_gradient_of_eight_layers_is_hardly_larger_than_that_of_two(dtype):
    def instructions(layers):
        split = functools.partial(split_model, dtype=dtype, lora=None)
        policy, params = jax.eval_shape(lambda: split(tiny_model(num_layers=layers)))
        batch, forward = finished_pool(make_spec(groups=2)), packed_forward(512, attention="blockwise")
        learner = Learner(objective=objectives.grpo(), optimizer=optax.sgd(1.0), forward=forward)
        mask = batch.token_mask
        lowered = jax.jit(learner.gradients).lower(params, policy, batch, table(PROMPTS), mask, mask)
        return lowered.compile().as_text().count(" = ")

    assert instructions(8) <= 1.1 * instructions(2)
