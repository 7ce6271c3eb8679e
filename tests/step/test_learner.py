import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gfcr_jax import UserError, objectives
from gfcr_jax.core import GroupStatus, Origin, map_rows
from gfcr_jax.step._collector import finish_groups
from gfcr_jax.step._learner import Learner
from gfcr_jax.step._policy import Lora, split_model
from tests.support import (
    Sampling,
    dense_logprobs,
    finished_pool,
    make_spec,
    numbers,
    packed_forward,
    table,
    tiny_model,
)

PROMPTS = [[3, 4, 5], [7], [1, 0, 0, 2, 9, 8, 0, 6, 5], [2, 2, 6, 1, 4]]
TABLE = table(PROMPTS)
ADVANTAGES = np.array([[1, -1, 0.5, 0], [0, 0, 0, 0], [-2, 0.3, 1, 1], [0.1, 0, -0.7, 2]], np.float32)


@functools.cache
def sampled():
    pool = finish_groups(Sampling(PROMPTS).decode().replace(decode_state=None))
    pool = pool.with_group_status(pool.finished, GroupStatus.READY)
    return pool.replace(advantage=ADVANTAGES[..., None] * pool.token_mask)


def learner(objective=None, *, size=32, optimizer=None, remat=False, **options):
    return Learner(
        objective=objective or objectives.grpo(),
        optimizer=optax.with_extra_args_support(optimizer or optax.sgd(1.0)),
        forward=packed_forward(size, remat=remat),
        **options,
    )


def learn(learner, batch, *, version=0, prompts=TABLE, dtype=jnp.float32, lora=None, reference=None):
    """How the weights moved, the optimiser's state and the metrics. Under SGD at 1, by the gradient."""
    policy, params = split_model(tiny_model(), dtype=dtype, lora=lora, keep_reference=True)
    policy = policy.replace(initial=reference) if reference else policy
    after, state, metrics, _ = jax.jit(learner.learn)(
        params, learner.optimizer.init(params), policy, batch, prompts, version
    )
    return optax.tree.sub(params, after), state, numbers(metrics)


def plain_gradient(objective, batch, *, params=None, reference=None, **options):
    """The same loss with no packing, chunks, skipping or accumulation."""
    policy, start = split_model(tiny_model(), dtype=jnp.float32, lora=None)

    def logprobs(params):
        return dense_logprobs(policy.model(params), PROMPTS, batch)

    def loss(params):
        mask = batch.token_mask & (batch.origin == Origin.SAMPLED) & (batch.weight > 0)[..., None]
        fields = (
            logprobs(params),
            logprobs(start),
            batch.behaviour_logprobs,
            reference and logprobs(reference),
        )
        whole = objectives.Batch(*fields, batch.advantage, mask, batch.origin, batch.weight)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), whole)
        return objective.loss(flat, correction="truncate", **options)[0]

    return jax.jit(jax.value_and_grad(loss))(params or start)


def assert_close(first, second, atol=2e-6):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol, rtol=1e-4), first, second)


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.slow
def test_invariant_5_the_gradient_does_not_depend_on_packing(name):
    batch = sampled().replace(
        behaviour_logprobs=sampled().behaviour_logprobs * 1.1
    )  # off-policy, so importance weights matter
    objective = getattr(objectives, name)()
    loss, expected = plain_gradient(objective, batch)
    counts = []
    for size in (24, 256):
        found, _, metrics = learn(learner(objective, size=size), batch)
        assert_close(found, expected)
        assert metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
        counts.append(metrics["microbatches"])
    assert counts[0] >= 4 > counts[1] == 1


@pytest.mark.slow
def test_skipping_and_remat_change_the_work_but_not_the_gradient():
    batch = sampled()
    skipped, _, few = learn(learner(), batch)
    whole, _, every = learn(learner(skip_zero_advantage=False, remat=True), batch)
    assert_close(skipped, whole)
    assert (few["tokens/trained"], every["tokens/trained"]) == (
        batch.length[ADVANTAGES != 0].sum(),
        batch.length.sum(),
    )
    assert few["tokens/trained"] + few["tokens/no_gradient"] == batch.length.sum()
    assert few["microbatches"] < every["microbatches"]


@pytest.mark.slow
def test_a_limit_that_no_rollout_reaches_changes_neither_the_gradient_nor_the_metrics():
    def token_loss(batch):
        widths.add(batch.logprobs.shape[1])
        return -batch.advantage * batch.logprobs, {"weight": batch.weight[:, None], "two": 2.0}

    def widened(column):
        return jnp.pad(column, [(0, 0), (0, 0), (0, 1024 - column.shape[2])]) if column.ndim == 3 else column

    batch, widths = sampled().replace(version=sampled().version.at[:, :, 1:].set(1)), set()
    subject = learner(objectives.Objective(token_loss=token_loss, needs_advantage=True))
    expected, _, metrics = learn(subject, batch, version=1)
    found, _, wide_metrics = learn(subject, map_rows(widened, batch), version=1)
    assert_close(found, expected)
    assert wide_metrics == pytest.approx(metrics, abs=1e-6, nan_ok=True)
    assert (metrics["weight"], metrics["two"], metrics["stale/mean_age"]) == (1, 2, 1)
    assert widths == {batch.tokens.shape[2], 1024}


def test_each_prompt_is_packed_once():
    batch = sampled()
    plan = learner(size=512).forward.plan(batch, TABLE, batch.token_mask)
    assert plan.end.max() == batch.length.sum() + sum(len(prompt) - 1 for prompt in PROMPTS)


@pytest.mark.slow
def test_kl_uses_the_reference_at_the_sampling_temperature_for_every_rollout():
    batch = sampled().replace(temperature=jnp.full(4, 0.5))
    reference = split_model(tiny_model(seed=1), dtype=jnp.float32, lora=None)[1]
    found, _, metrics = learn(learner(kl_weight=0.3), batch, reference=reference)
    assert_close(found, plain_gradient(objectives.grpo(), batch, reference=reference, kl_weight=0.3)[1], 1e-5)
    assert metrics["tokens/no_gradient"] == 0 < metrics["kl"]


@pytest.mark.slow
def test_minibatches_are_successive_updates_against_the_steps_starting_weights():
    batch, objective = sampled(), objectives.dapo()
    params = start = split_model(tiny_model(), dtype=jnp.float32, lora=None)[1]
    for rows in ([0, 3], [2]):  # of three minibatches, the second holds only the flat group
        part = batch.replace(weight=batch.weight * np.isin(range(4), rows)[:, None])
        params = optax.tree.add_scale(params, -0.1, plain_gradient(objective, part, params=params)[1])
    moved, _, metrics = learn(learner(objective, optimizer=optax.sgd(0.1), minibatches=3), batch)
    assert_close(moved, optax.tree.sub(start, params))
    assert metrics["updates"] == 2
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-5


def test_invariant_4_eos_is_trained_and_forced_and_environment_tokens_are_not():
    batch = sampled()
    origin = batch.origin.at[:, :, 0].set(Origin.FORCED).at[2, :, 2].set(Origin.ENVIRONMENT)
    batch = batch.replace(origin=origin)
    mask = learner().loss_mask(batch, 0)
    assert (mask & (batch.tokens == 0)).sum() > 8  # 0 is both EOS and what fills the padding
    np.testing.assert_array_equal(mask, batch.token_mask & (origin == Origin.SAMPLED))
    assert_close(learn(learner(), batch)[0], plain_gradient(objectives.grpo(), batch)[1])


def two_rollouts(lengths, losses):
    pool = finished_pool(make_spec(groups=1, size=2), lengths=[lengths])
    pool = pool.replace(advantage=-jnp.array(losses, jnp.float32)[:, None] * pool.token_mask)
    return pool.with_group_status(pool.finished, GroupStatus.READY)


@pytest.mark.slow
def test_the_denominator_counts_skipped_tokens_but_not_masked_ones():
    token_mean = learner(objectives.dapo(), size=10, correction="none", skip_zero_advantage=False)
    assert learn(token_mean, two_rollouts([2, 8], [1, 0]))[2]["loss"] == pytest.approx(0.2)
    skipping = dataclasses.replace(token_mean, skip_zero_advantage=True)
    assert learn(skipping, two_rollouts([2, 8], [1, 0]))[2]["loss"] == pytest.approx(0.2)
    masked = two_rollouts([6, 4], [1, 1]).replace(weight=jnp.array([[1.0, 0.0]]))
    assert learn(skipping, masked)[2]["loss"] == pytest.approx(1.0)


@pytest.mark.slow
def test_stale_masking_keeps_only_the_new_tokens():
    batch = two_rollouts([8, 8], [1, 1])
    batch = batch.replace(version=batch.version.at[0, 0, 5:].set(1))
    assert learner(correction="mask_stale").loss_mask(batch, 1)[0, 0].tolist() == [0, 0, 0, 0, 0, 1, 1, 1]
    metrics = learn(learner(correction="mask_stale"), batch, version=1)[2]
    assert (metrics["tokens/trained"], metrics["tokens/stale_fraction"]) == (3, 13 / 16)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flat", "masked", "nan"])
def test_a_batch_with_no_usable_gradient_leaves_the_optimiser_alone(fault):
    batch = sampled()
    batch = {
        "flat": batch.replace(advantage=batch.advantage * 0),
        "masked": batch.replace(weight=batch.weight * 0),
        "nan": batch.replace(advantage=batch.advantage.at[0, 0, 0].set(jnp.nan)),
    }[fault]
    moved, state, metrics = learn(learner(optimizer=optax.adamw(0.1, weight_decay=0.5)), batch)
    assert optax.tree.norm(moved) == optax.tree.get(state, "count") == metrics["updates"] == 0
    assert metrics["updates/non_finite"] == (fault == "nan")
    assert fault == "nan" or metrics["loss"] == 0


@pytest.mark.slow
def test_small_updates_survive_bfloat16():
    stored = jax.tree.map(lambda weight: jnp.ones_like(weight, jnp.bfloat16), tiny_model())
    policy, params = split_model(stored, dtype=jnp.bfloat16, lora=None)
    constant = optax.stateless(lambda gradients, params: optax.tree.full_like(gradients, -1e-6))
    subject = learner(optimizer=optax.chain(optax.scale_by_adam(), constant))
    batch = two_rollouts([2, 2], [1, -1])

    def update(_, carry):
        return subject.learn(*carry, policy, batch, TABLE, 0)[:2]

    params, state = jax.lax.fori_loop(0, 1000, update, (params, subject.optimizer.init(params)))
    assert policy.model(params).head().dtype == jnp.bfloat16
    np.testing.assert_allclose(params["embedding"], 0.999, atol=2e-5)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}


def test_lora_trains_only_the_adapter_and_its_reference_is_the_base_model():
    policy, params = split_model(
        tiny_model(), dtype=jnp.float32, lora=Lora(2, 4.0, ["q_proj"]), keep_reference=True
    )
    assert policy.initial is None
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 2 * 2 * (16 + 16)
    trained, tokens = jax.tree.map(lambda weight: weight + 0.3, params), [[1, 2, 3]]
    np.testing.assert_array_equal(policy.reference(trained)(tokens), tiny_model()(tokens))
    assert abs(policy.model(trained)(tokens) - tiny_model()(tokens)).max() > 1e-3


@pytest.mark.slow
def test_no_whole_logits_array_exists_even_in_the_backward_pass():
    vocab = 100_000  # so that the logits dwarf attention's temporaries
    policy, params = split_model(tiny_model(vocab_size=vocab), dtype=jnp.float32, lora=None)
    batch = finished_pool(make_spec(groups=4, tokens=128), lengths=128)
    subject = learner(size=512)
    lowered = jax.jit(subject.learn).lower(params, subject.optimizer.init(params), policy, batch, TABLE, 0)
    one_microbatchs_logits = 512 * vocab * 4
    assert lowered.compile().memory_analysis().temp_size_in_bytes < one_microbatchs_logits / 3


@pytest.mark.slow
def test_statistics_leave_out_skipped_rollouts():
    batch = sampled().replace(behaviour_logprobs=sampled().behaviour_logprobs - 0.5)
    assert learn(learner(), batch)[2]["sampling/importance_sampling_ratio/mean"] == pytest.approx(
        np.exp(0.5), abs=1e-4
    )


def test_a_line_search_is_refused():
    with pytest.raises(UserError, match="linesearch=None"):
        learn(learner(optimizer=optax.lbfgs(1.0)), sampled())
