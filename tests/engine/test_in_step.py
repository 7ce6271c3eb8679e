import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax import models
from gfcr_jax.core import Origin, Status
from gfcr_jax.engine import NO_PAGE
from gfcr_jax.engine._sampling import SamplingRule
from tests.support import Sampling, dense_logprobs, tiny_model

# One has a single token, and one holds the EOS id, which is also what padding is filled with.
PROMPTS = [[3, 4, 5], [7], [1, 0, 0, 2, 9, 8, 0, 6, 5], [2, 2, 6, 1, 4]]


@pytest.fixture(scope="module")
def rig():
    return Sampling(PROMPTS, slots=6)


@pytest.fixture(scope="module")
def endless():
    return Sampling(PROMPTS[:2], size=8, slots=12, eos=(99,))


def assert_same_rollouts(first, second):
    np.testing.assert_array_equal(first.tokens, second.tokens)
    np.testing.assert_array_equal(first.length, second.length)
    np.testing.assert_allclose(first.behaviour_logprobs, second.behaviour_logprobs, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
def test_invariant_3_sampler_and_learner_agree_with_a_plain_forward_pass(rig, temperature):
    pool = rig.decode(rig.start(temperature))
    expected = dense_logprobs(rig.model, PROMPTS, pool)
    np.testing.assert_allclose(pool.behaviour_logprobs, expected, atol=1e-5)
    np.testing.assert_allclose(
        rig.forward(rig.model, pool, rig.table, pool.token_mask)[0], expected, atol=1e-5
    )


@pytest.mark.parametrize("family", ["mistral", "gemma3", "qwen3"])
@pytest.mark.slow
def test_cache_and_packing_honour_each_familys_options(family, request):
    model = models.load(request.config.rootpath / "tests" / "models" / "fixtures" / family)
    rig = Sampling(PROMPTS, model=model, tokens=24, eos=(-1,), size=2)
    pool = rig.decode()
    expected = dense_logprobs(model, PROMPTS, pool)
    np.testing.assert_allclose(pool.behaviour_logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(rig.forward(model, pool, rig.table, pool.token_mask)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_sampler_and_learner_agree_under_top_k_and_top_p():
    rig = Sampling(PROMPTS, rule=SamplingRule(top_k=6, top_p=0.8))
    pool = rig.decode(rig.start(0.7))
    np.testing.assert_allclose(
        rig.forward(rig.model, pool, rig.table, pool.token_mask)[0], pool.behaviour_logprobs, atol=1e-5
    )
    assert (pool.behaviour_logprobs > dense_logprobs(rig.model, PROMPTS, pool))[pool.token_mask].all()


def test_any_eos_id_ends_a_rollout_and_is_inside_the_mask():
    pool = Sampling(PROMPTS, size=16, tokens=6, eos=(0, 7)).decode()
    endings = set()
    for tokens, length, status, mask in zip(
        *(
            np.asarray(x).reshape(64, *x.shape[2:])
            for x in (pool.tokens, pool.length, pool.status, pool.token_mask)
        ),
        strict=True,
    ):
        assert not {0, 7} & set(tokens[: length - 1])
        assert status == (Status.STOPPED if tokens[length - 1] in (0, 7) else Status.TRUNCATED)
        assert status == Status.STOPPED or length == 6
        assert mask.tolist() == [True] * length + [False] * (6 - length)
        endings.add((tokens[length - 1], status))
    assert {(0, Status.STOPPED), (7, Status.STOPPED)} <= endings


def test_eos_on_the_last_allowed_token_is_not_truncation(rig):
    whole = rig.decode()
    again = rig.decode(rig.start().replace(budget=whole.length))
    assert (whole.status == Status.STOPPED).any()
    np.testing.assert_array_equal(again.status, whole.status)


def test_a_rollout_does_not_depend_on_slots_padding_or_neighbours(rig):
    other = Sampling([*PROMPTS, [5] * 26], slots=1).decode()
    first_rows = jax.tree.map(lambda x: x[:4] if x.ndim else x, other.replace(decode_state=None))
    assert_same_rollouts(rig.decode(), first_rows)


def paused(rig):
    pool = rig.decode(until=1)
    assert ((pool.status == Status.RUNNING) & (pool.length > 0)).sum() >= 2
    return pool


def test_a_paused_rollout_resumes_token_for_token_with_no_second_prefill(rig):
    whole, resumed = rig.decode(until=4), rig.decode(rig.decode(paused(rig), until=2), until=4)
    np.testing.assert_array_equal(resumed.tokens, whole.tokens)
    np.testing.assert_array_equal(resumed.behaviour_logprobs, whole.behaviour_logprobs)
    usage = resumed.decode_state.usage
    assert usage == whole.decode_state.usage
    assert (usage.prompt_tokens, usage.prefilled_tokens) == (sum(len(prompt) - 1 for prompt in PROMPTS), 0)


def test_lost_kv_is_rebuilt_by_prefill(rig):
    assert_same_rollouts(rig.decode(paused(rig).replace(decode_state=rig.engine.core.empty())), rig.decode())


def test_after_an_update_kept_kv_is_stale_and_refreshed_kv_is_not(rig):
    before, newer = paused(rig), tiny_model(seed=1)
    kept = rig.decode(before, model=newer, version=1)
    refreshed = rig.decode(before.replace(decode_state=rig.engine.core.empty()), model=newer, version=1)
    for pool in (kept, refreshed):
        np.testing.assert_array_equal(
            pool.behaviour_logprobs[before.token_mask], before.behaviour_logprobs[before.token_mask]
        )
        new = pool.token_mask & ~before.token_mask
        np.testing.assert_array_equal(pool.version == 1, new)
        gap = abs(pool.behaviour_logprobs - dense_logprobs(newer, PROMPTS, pool))
        assert gap[new & (pool.kv_version == 1)[..., None]].max() < 1e-5
        assert (gap[new].max() > 0.01) == (pool is kept)


@pytest.mark.slow
def test_a_second_prefill_does_not_hide_that_earlier_tokens_had_stale_kv():
    rig, newer = Sampling(PROMPTS[:3], size=2, slots=6, eos=(99,)), tiny_model(seed=1)
    pool = rig.start().replace(budget=jnp.broadcast_to(jnp.array([[4], [8], [16]]), (3, 2)))
    pool = rig.decode(rig.decode(pool, until=1), until=2, model=newer, version=1)
    assert ((pool.status == Status.RUNNING) & (pool.version == 1).any(axis=-1) & (pool.kv_version == 0)).any()
    pool = rig.decode(pool.replace(decode_state=rig.engine.core.empty()), model=newer, version=1)
    gap = abs(pool.behaviour_logprobs - dense_logprobs(newer, rig.prompts, pool))
    assert gap[2, :, 4:8].max() > 0.01 > gap[2, :, 8:].max()
    np.testing.assert_array_equal(pool.kv_version[2], 0)


def test_an_edited_rollout_loses_its_kv_and_continues_from_the_edit(rig):
    pool = paused(rig)
    first = *np.unravel_index(np.argmax((pool.status == Status.RUNNING) * pool.length), pool.length.shape), 0
    edited = pool.replace(tokens=pool.tokens.at[first].set(pool.tokens[first] % 10 + 1))
    done = rig.decode(edited)
    new = done.token_mask & ~pool.token_mask
    np.testing.assert_allclose(
        done.behaviour_logprobs[new], dense_logprobs(rig.model, PROMPTS, done)[new], atol=1e-5
    )


def test_a_dropped_group_gives_up_its_pages(rig):
    pool = paused(rig)
    done = rig.decode(pool.abandon(jnp.arange(4) == 1))
    np.testing.assert_array_equal(done.length[1], pool.length[1])
    np.testing.assert_array_equal(done.tokens[2:], rig.decode().tokens[2:])
    assert (done.decode_state.table[4:8] == NO_PAGE).all()


def test_a_continuation_gets_no_fresh_budget(endless):
    pool = endless.start()
    written = jnp.zeros_like(pool.length).at[0, :2].set(jnp.array([10, 16]))
    pool = pool.replace(length=written, tokens=pool.tokens + 5)
    done = endless.decode(pool.replace(origin=pool.origin + Origin.FORCED))
    assert (done.origin[0, :2] == Origin.SAMPLED).sum(axis=1).tolist() == [6, 0]
    assert (done.length == 16).all()
    assert (done.status == Status.TRUNCATED).all()


def test_members_steps_and_seeds_all_differ(endless):
    first = endless.decode()
    later = endless.decode(endless.start().replace(id=first.id + 16))
    pools = first, later, endless.decode(seed=1)
    assert len({tuple(tokens) for pool in pools for tokens in pool.tokens.reshape(-1, 16).tolist()}) == 48
    np.testing.assert_array_equal(endless.decode().tokens, first.tokens)


@pytest.mark.slow
def test_the_cache_is_updated_in_place():
    rig = Sampling(PROMPTS, size=8, slots=32, tokens=496)
    pool = rig.start()
    cache = sum(leaf.nbytes for leaf in jax.tree.leaves(pool.decode_state.pages))
    step = jax.jit(lambda model, pool: rig.decode(pool, model=model), donate_argnums=1)
    assert step.lower(rig.model, pool).compile().memory_analysis().temp_size_in_bytes < cache / 4
