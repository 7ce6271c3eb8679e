"""Who decodes when, and at what cost. Lengths are scripted: no token ends a rollout, so its budget does."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Status
from tests.support import SMALL_PAGES, Sampling, dense_logprobs, small_config

PROMPTS = [[3, 4, 5], [7, 2], [1, 0, 0, 2, 9, 8, 0, 6, 5], [2, 2, 6, 1, 4]]
PROMPT_TOKENS = sum(len(prompt) - 1 for prompt in PROMPTS)
PASS_BY_PASS = dataclasses.replace(SMALL_PAGES, burst=1, chunk_tokens=16, chunks=4)


def scripted(rig, lengths, **limits):
    pool = rig.start()
    return rig.decode(pool.replace(budget=jnp.broadcast_to(jnp.array(lengths), pool.budget.shape)), **limits)


@pytest.fixture(scope="module")
def rig():
    return Sampling(PROMPTS, slots=4, eos=(99,), tuning=PASS_BY_PASS)


def test_slots_are_refilled_and_each_prompt_is_prefilled_once(rig):
    lengths = np.random.default_rng(0).integers(1, 17, (4, 4))
    free_at = [0] * 4
    for length in lengths.ravel():  # the oldest waiting rollout takes the first slot to free up
        free_at[np.argmin(free_at)] += length
    pool = scripted(rig, lengths, until=4)
    usage = pool.decode_state.usage
    np.testing.assert_array_equal(pool.length, lengths)
    assert (usage.prefills, usage.prompt_tokens, usage.new_prompt_tokens) == (4, PROMPT_TOKENS, PROMPT_TOKENS)
    # Each later prompt keeps a slot from decoding for a pass or two.
    assert max(free_at) <= usage.steps <= max(free_at) + 3


def test_probing_each_group_and_then_taking_the_longest_gives_the_same_tokens_in_fewer_passes(rig):
    lengths = [[3] * 4, [3] * 4, [3] * 4, [16, 16, 1, 1]]
    oldest_first, longest_first = scripted(rig, lengths, until=4), scripted(rig, lengths)
    np.testing.assert_array_equal(longest_first.tokens, oldest_first.tokens)
    # The long group's probe starts at once. Its sibling follows when the other probes end, after 3 passes.
    assert longest_first.decode_state.usage.steps == 3 + 16
    assert oldest_first.decode_state.usage.steps == 9 + 16
    assert longest_first.decode_state.usage.prompt_tokens == PROMPT_TOKENS


def test_decoding_stops_for_new_groups_only_once_slots_stand_idle(rig):
    lengths = [[2] * 4, [2, 2, 2, 16], [2, 2, 2, 16], [2, 2, 2, 16]]
    pool = scripted(rig, lengths, until=4, refill_at=1)
    running = pool.status == Status.RUNNING
    assert running.sum(axis=1).tolist() == [0, 1, 1, 1]
    assert pool.length.max() < 16
    assert (scripted(rig, lengths, until=4, refill_at=2).length[1] == np.array(lengths[1])).all()


@pytest.mark.slow
def test_the_tail_of_a_round_runs_in_narrow_passes():
    rig = Sampling(PROMPTS, size=8, slots=32, eos=(99,), tuning=PASS_BY_PASS)
    pool = scripted(rig, [2] * 7 + [16])
    assert pool.decode_state.usage.places <= (1 + 2) * 32 + 14 * 8  # the prompts, all rollouts, and the tail
    np.testing.assert_allclose(pool.behaviour_logprobs, dense_logprobs(rig.model, PROMPTS, pool), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("needs", [gfcr.Needs(), gfcr.Needs(reuse_kv=True)], ids=["plain", "reuse_kv"])
def test_a_starved_pool_gives_a_roomy_pools_tokens(needs):
    roomy = Sampling(PROMPTS, slots=8, eos=(1,), needs=needs)
    starved = Sampling(
        PROMPTS, slots=8, eos=(1,), needs=needs, page_limit=roomy.engine.core.sizes.least_pages
    )
    expected, found = roomy.decode(), starved.decode()
    assert expected.decode_state.usage.preemptions == 0 < found.decode_state.usage.preemptions
    for name in ("tokens", "length", "status"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
    np.testing.assert_allclose(found.behaviour_logprobs, expected.behaviour_logprobs, atol=1e-5)


def test_the_positions_needed_are_those_that_each_drawn_token_sees(rig):
    lengths = np.random.default_rng(1).integers(1, 17, (4, 4))
    usage = scripted(rig, lengths).decode_state.usage
    starts = np.array([len(prompt) for prompt in PROMPTS])[:, None]
    seen = rig.model.config.num_layers * (lengths * starts + lengths * (lengths - 1) // 2).sum()
    assert usage.kv_needed == seen + 2  # the second prompt prefills one token, which counts as a draw does
    assert usage.kv_read >= usage.kv_needed


def test_held_and_live_positions_are_counted_as_worked_by_hand():
    # Two members share the prompt's one full page of 4. Each writes 4 positions of a page of its own, and in
    # the mean holds 2 of them.
    rig = Sampling([[1, 2, 3, 4, 5]], size=2, tokens=4, slots=2, eos=(99,))
    usage = rig.decode().decode_state.usage
    assert (usage.kv_held / usage.steps, usage.kv_live / usage.steps) == (12, 8)


def test_a_pool_too_small_for_one_sequence_is_refused_with_the_size_needed():
    with pytest.raises(
        gfcr.UserError, match=r"kv_bytes is 1,000, but one sequence .* needs ([\d,]+)\."
    ) as error:
        gfcr.build(small_config(sampling__kv_bytes=1000))
    needed = int(str(error.value).split("needs ")[1].split(".")[0].replace(",", ""))
    sizes = gfcr.build(small_config(sampling__kv_bytes=needed)).program.sampler.engine.core.sizes
    assert sizes.pages == sizes.least_pages
    with pytest.raises(gfcr.UserError, match="kv_bytes"):
        gfcr.build(small_config(sampling__kv_bytes=needed - 1))
