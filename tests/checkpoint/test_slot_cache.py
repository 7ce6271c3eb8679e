"""Format 1 kept KV in slots. The expected numbers are what the slot cache drew from these checkpoints."""

import jax
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.checkpoint import open_run, restore
from gfcr_jax.checkpoint._kv import restore_kv
from tests.checkpoint.examples import held_slots
from tests.checkpoint.make_fixture import FIXTURES, fixture_config

pytestmark = pytest.mark.slow
FIXTURE = FIXTURES / "format_1"

# By rollout id: the version of its KV, then its next tokens and their log-probs. The weights are at
# version 2, so a prefill would move the log-probs by up to 0.03, and draw 14 for rollout 16.
PAUSED = {
    15: (1, [12], [-2.591119]),
    16: (1, [13], [-2.831502]),
    17: (1, [18, 12, 18, 9, 6], [-2.48805, -3.482078, -2.930781, -3.745615, -3.096089]),
}
HELD = {
    0: (0, [9, 11], [-2.839805, -2.51928]),
    1: (0, [2, 21], [-2.762532, -1.536827]),
    2: (0, [2, 21], [-3.140113, -1.707013]),
    15: (1, [15, 16], [-3.749698, -2.257525]),
    16: (1, [5, 21], [-3.199343, -1.749854]),
    17: (1, [20, 14], [-4.294926, -2.670713]),
}
PROBE = {
    12: (0, [14, 1], [-3.496099, -1.576108]),
    13: (0, [19, 13], [-1.717956, -3.778797]),
    14: (0, [3, 12], [-1.97148, -2.533591]),
}


class Resumed:
    def __init__(self, name, config):
        self.algorithm, self.checkpoint = gfcr.build(config), open_run(FIXTURE / name, "kv")[2]
        sampler, fresh = self.algorithm.program.sampler, self.algorithm.init()
        self.core, self.prompts = sampler.engine.core, self.algorithm.prompts
        self.state, let_go = restore(self.checkpoint, fresh, sampler.spec, self.core, self.prompts)
        self.pool = self.state.rollouts.pool
        assert let_go == []

    def decoded(self, pool):
        def decode(state, pool):
            context = self.algorithm.program.context(state, self.algorithm.policy, self.prompts)
            return context.decode(pool.replace(decode_state=state.kv))

        return jax.device_get(jax.jit(decode)(self.state, pool))


def assert_drawn(before, after, expected):
    for rollout, (version, tokens, logprobs) in expected.items():
        ((row, member),) = np.argwhere((after.id == rollout) & after.fresh)
        new = row, member, slice(before.length[row, member], after.length[row, member])
        assert (after.kv_version[row, member], after.tokens[new].tolist()) == (version, tokens)
        np.testing.assert_allclose(after.behaviour_logprobs[new], logprobs, atol=1e-5)


@pytest.fixture(scope="module")
def run():
    return Resumed("run", fixture_config(FIXTURE / "model"))


def test_paused_rollouts_go_on_over_their_stored_kv(run):
    # The pool's other group has yet to start.
    after = run.decoded(run.pool.abandon(run.pool.serial == 6))
    usage = after.decode_state.usage
    assert (usage.prefills, usage.prompt_tokens, usage.prefilled_tokens) == (0, 0, 0)
    assert_drawn(run.pool, after, PAUSED)


def test_a_rollout_that_was_edited_or_replaced_gets_only_its_prompt(run):
    def computed(pool):
        kv, _ = restore_kv(run.checkpoint, jax.jit(run.core.empty)(), run.core, pool, run.prompts, None)
        return kv.computed.reshape(pool.id.shape)[1].tolist()

    pool = run.pool
    assert computed(pool) == [13, 13, 9, 0]
    assert computed(pool.replace(tokens=pool.tokens.at[1, 0, 4].add(1), id=pool.id.at[1, 2].set(99))) == [
        2,
        13,
        2,
        0,
    ]
    assert computed(pool.abandon(pool.running)) == [0, 0, 0, 0]


def test_ended_rollouts_and_probes_go_on_over_what_the_slots_held():
    run = Resumed("held_slots", held_slots.get_config())
    # The pool has gained a row, ahead of the probe's.
    assert run.state.rollouts.transforms["prober"].tolist() == [0, 4, 2, 5, -1, -14]
    before = held_slots.carried_on(run.pool)
    after = run.decoded(before)
    assert_drawn(before, after, HELD | PROBE)
    assert (after.decode_state.usage.prompt_tokens, after.decode_state.usage.prefilled_tokens) == (0, 0)
