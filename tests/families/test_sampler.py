"""Each family on the paged engine and in the packed learner, against its plain forward pass."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import models
from gfcr_jax.checkpoint import KvCopy
from gfcr_jax.core import Status, fork
from gfcr_jax.engine import Lookups, Routing, Tuning, whole_sequences
from gfcr_jax.models import Spread
from tests.support import Sampling, dense_logprobs, running_pool

FIXTURES = Path(__file__).parents[1] / "models" / "fixtures"
PROMPTS = [[3, 4, 5], [1, 7, 7, 2, 9, 8, 20, 6, 5, 30, 2], [9]]
load = functools.cache(lambda name: models.load(FIXTURES / name))


def assert_agree(rig, pool, model=None):
    model = model or rig.model
    expected = dense_logprobs(model, rig.prompts, pool)
    sampled = pool.token_mask & (pool.origin == gfcr.core.Origin.SAMPLED)
    np.testing.assert_allclose(pool.behaviour_logprobs * sampled, expected * sampled, atol=1e-4)
    return expected


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["granite", "granitemoe", "qwen3_moe", "qwen3_5", "smollm3", "olmo3", "phi3"]
)
def test_sampler_and_learner_agree_with_the_plain_model(name):
    rig = Sampling(PROMPTS, model=load(name), slots=5)
    pool = rig.decode()
    packed, _ = jax.jit(rig.forward)(rig.model, pool, rig.table, pool.token_mask)
    np.testing.assert_allclose(packed, assert_agree(rig, pool), atol=1e-4)


class Hybrid(Sampling):
    """Recurrent layers and experts at once, with the routing on record."""

    def __init__(self, prompts=PROMPTS, **options):
        options = {"slots": 7, "eos": (), "needs": gfcr.Needs(reuse_kv=True, members=5)} | options
        super().__init__(prompts, model=load("qwen3_5_moe"), **options)
        replaying = dataclasses.replace(self.forward, replays=True, prompt_width=self.spec.max_prompt_tokens)
        self.learner = jax.jit(lambda model, pool: replaying(model, pool, self.table, pool.token_mask)[0])

    def paused(self):
        """The first group has ended, and the second is under way."""
        pool = self.start()
        pool = self.decode(pool.replace(budget=pool.budget.at[0].set(12)), until=1)
        assert ((pool.length > 0) & (pool.status == Status.RUNNING)).any()
        return pool

    def start(self):
        columns = Routing.columns(self.model.config, self.spec)
        pool = running_pool(self.spec, range(len(self.prompts)), columns=columns)
        return pool.replace(decode_state=self.engine.core.empty())

    @functools.partial(jax.jit, static_argnums=0)
    def on_record(self, pool):
        """[R, G, L] Whether each position's experts would be replayed."""
        tokens = whole_sequences(pool, self.table, self.spec.max_prompt_tokens)
        lookups = Lookups.of(self.model.config, tokens, 0, None, Routing.of(pool))
        places = tuple(index.ravel() for index in np.indices(tokens.shape))
        inputs = lookups.inputs(self.model.config, None, tokens.ravel(), places, Spread())
        return (inputs.experts[:, 0, 0] >= 0).reshape(tokens.shape)


@pytest.fixture(scope="module")
def rig():
    return Hybrid()


@pytest.fixture(scope="module")
def whole(rig):
    return rig.decode(until=9)


@pytest.mark.slow
def test_a_prompts_state_is_computed_once_and_every_input_is_on_record(rig, whole):
    np.testing.assert_allclose(rig.learner(rig.model, whole), assert_agree(rig, whole), atol=1e-4)
    usage = whole.decode_state.usage
    assert usage.prompt_tokens == 2 + 10
    inputs = np.array([2, 10, 0])[:, None] + whole.length
    assert (rig.on_record(whole).sum(axis=-1) == inputs)[:, :4].all()
    assert usage.expert_load.sum(axis=1).tolist() == [2 * (12 + 3 * 4 * 16)] * 3


@pytest.mark.slow
def test_paused_states_go_on_exactly_from_a_stored_copy(rig, whole):
    paused = rig.paused()
    kv = KvCopy(rig.engine.core, paused.decode_state).put_back(rig.engine.core.empty())
    resumed, unbroken = (rig.decode(pool, until=9) for pool in (paused.replace(decode_state=kv), paused))
    np.testing.assert_array_equal(resumed.behaviour_logprobs, unbroken.behaviour_logprobs)
    np.testing.assert_array_equal(resumed.tokens[1:], whole.tokens[1:])
    assert resumed.decode_state.usage.prefilled_tokens == 0


@pytest.mark.slow
def test_forks_and_edits_recompute_their_state_and_keep_only_the_records_that_still_hold(rig, whole):
    edited = whole.replace(
        tokens=whole.tokens.at[1, 0, 5].add(1) % 32,
        length=whole.length.at[1, 0].set(8),
        status=whole.status.at[1, 0].set(Status.RUNNING),
    )
    edited, _ = fork(edited, np.array([[True], [False], [False]]), np.full((3, 1), 2), np.full((3, 1), 7))
    on_record = rig.on_record(edited)
    assert on_record[1, 0].tolist() == [True] * (11 + 5) + [False] * 11
    assert on_record[0, 4, : 3 + 7].all()
    pool = rig.decode(edited, until=9)
    assert pool.length[0, 4] == pool.length[1, 0] == 16
    expected = dense_logprobs(rig.model, rig.prompts, pool)
    for new in (0, 4, slice(7, None)), (1, 0, slice(8, None)):
        np.testing.assert_allclose(pool.behaviour_logprobs[new], expected[new], atol=1e-4)


@pytest.mark.slow
def test_a_prefill_under_new_weights_replays_the_old_choices_and_the_learner_follows(rig):
    paused = rig.paused().replace(decode_state=rig.engine.core.empty())
    moved = jax.tree.map_with_path(lambda path, w: -w if "router" in str(path) else w, rig.model)
    pool = rig.decode(paused, until=9, version=1, model=moved)
    before, after = Routing.of(paused), Routing.of(pool)
    np.testing.assert_array_equal(after.experts[before.hashes > 0], before.experts[before.hashes > 0])

    fresh = pool.token_mask & (pool.version == 1)
    assert np.abs(rig.learner(moved, pool) - pool.behaviour_logprobs)[fresh].max() < 1e-4
    assert np.abs(dense_logprobs(moved, rig.prompts, pool) - pool.behaviour_logprobs)[fresh].max() > 0.01


@pytest.mark.full
@pytest.mark.parametrize(("holders", "pages"), [(2, None), (4, None), (None, 9)])
def test_a_small_pool_costs_time_and_changes_no_token(holders, pages, whole):
    small = Hybrid(page_limit=pages)
    core = small.engine.core
    small.engine.core = dataclasses.replace(core, sizes=dataclasses.replace(core.sizes, holder_limit=holders))
    pool = small.decode()
    np.testing.assert_array_equal(pool.tokens, whole.tokens)
    np.testing.assert_allclose(small.learner(small.model, pool), assert_agree(small, pool), atol=1e-4)
    assert pool.decode_state.usage.steps > whole.decode_state.usage.steps


@pytest.mark.full
def test_a_prefill_of_several_chunks_in_one_pass():
    prompts = np.random.default_rng(0).integers(32, size=(3, 150)).tolist()
    tuning = Tuning(page_size=16, burst=2, chunk_tokens=200, chunks=2, free_tokens=16)
    rig = Sampling(
        [prompts[0], prompts[1][:66], prompts[2][:2]], model=load("qwen3_5"), tuning=tuning, slots=12
    )
    assert_agree(rig, rig.decode())


@pytest.mark.full
def test_wrong_drafts_leave_no_record():
    def draft(pool, row, member):
        return jax.numpy.full((len(row), 3), 7)

    rig = Hybrid(slots=2)
    Sampling.__init__(rig, PROMPTS, model=load("granitemoe"), slots=2, eos=(), draft=draft)
    pool = rig.decode()
    assert pool.decode_state.usage.drafted > 100
    assert pool.decode_state.usage.expert_load[0].sum() == 3 * (12 + 3 * 4 * 16)
    np.testing.assert_allclose(rig.learner(rig.model, pool), assert_agree(rig, pool), atol=1e-4)
