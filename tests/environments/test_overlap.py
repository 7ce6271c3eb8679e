"""Decoding goes on while environments answer. Events prove it, with no clock."""

import collections
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import generate
from gfcr_jax.core import Status
from gfcr_jax.environments import Permits, Reply
from gfcr_jax.environments._background import Background
from gfcr_jax.generate._ranks import TURN_PAUSE
from gfcr_jax.testing import ScriptedRun, by_prompt

PATIENCE = 20  # seconds, after which a test fails in place of hanging


class World:
    """Environments with two turns. Prompt 0's first step waits until `released` is set."""

    def __init__(self):
        self.released, self.steps, self.fails = threading.Event(), collections.Counter(), False

    def __call__(self):
        return Episode(self)

    def releasing(self, length):
        """Pauses every two tokens, and sets `released` once some rollout is so long."""

        def release(rows):
            self.released.set()
            return 0

        def apply(state, pool, context):
            _, failed = context.host.call(release, jnp.int32(0), (pool.length >= length).any(axis=1))
            return state, pool.replace(failed=pool.failed | failed), {}

        needs = gfcr.Needs(pause_every=2)
        return gfcr.Transform(name="release", phase="generate", apply=apply, needs=lambda spec: needs)


class Episode:
    def __init__(self, world):
        self.world, self.turns = world, 0

    def reset(self, row):
        self.prompt = row["prompt"]

    def step(self, action):
        self.turns += 1
        self.world.steps[self.prompt, self.turns] += 1
        if self.prompt == "p0":
            gfcr.errors.require(self.world.released.wait(PATIENCE) and not self.world.fails, "No answer.")
        return Reply("more", reward=1, done=self.turns == 2 or self.prompt != "p0")

    def close(self):
        pass


@pytest.mark.slow
def test_a_round_outlasts_a_call_when_the_only_other_episode_ends_without_a_word():
    world = World()

    class Releasing(Episode):
        def close(self):
            if self.turns:  # prompt 1's episode is over, and its answer is about to be collected
                threading.Timer(0.5, world.released.set).start()

    interact = generate.interact(lambda: Releasing(world), collect="ready")
    run = ScriptedRun(interact, outcomes=[[1], [1]], lengths=[[1], [TURN_PAUSE + 2]], max_new_tokens=128)
    batch, metrics = run.step()
    assert (metrics["rounds"], batch.ready.sum(), world.steps["p0", 2]) == (1, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"collect": 6}, {}, {"collect": "ready"}, {"replayable": False}], ids=str
)
def test_others_decode_while_a_call_is_out_and_its_group_is_not_scored_meanwhile(options):
    world, seen = World(), []

    def reward(prompts, environment_rewards, **columns):
        seen.extend(zip(prompts, environment_rewards, strict=True))
        return environment_rewards

    parts = generate.interact(world, **options), world.releasing(6), generate.sync()
    run = ScriptedRun(
        *(*parts, gfcr.filter.reward(reward, early=True)),
        **{"outcomes": 1, "lengths": [[2], [12]], "max_new_tokens": 16, "own_reward": True},
    )
    batch, metrics = run.step()
    run.host.close()
    assert by_prompt(batch, batch.length) == {0: [4], 1: [12]}
    assert sorted(seen) == [("p0", 2), ("p1", 1)] and set(world.steps.values()) == {1}
    assert metrics["interact/overlapped_tokens"] >= 4


@pytest.mark.slow
def test_counts_say_when_an_answer_is_taken_however_soon_it_arrives():
    def note(state, pool, context):
        is_first = (pool.length[0, 0] > 2) & (state == 0)
        return jnp.where(is_first, pool.length[1, 0], state), pool, {}

    needs = gfcr.Needs(pause_every=2)
    noting = gfcr.Transform(
        name="note", phase="generate", init=lambda spec: jnp.int32(0), apply=note, needs=lambda spec: needs
    )
    world = World()
    world.released.set()
    run = ScriptedRun(
        generate.interact(world, collect=6), noting, outcomes=1, lengths=[[2], [12]], max_new_tokens=16
    )
    run.step()
    run.host.close()
    assert run.state.transforms["note"] == 2 + 6


def april_run(world, *tools):
    """With `collect=4`, prompt 1 fills the first batch while prompt 0 awaits its first answer."""
    parts = *tools, world.releasing(99), generate.april(3)
    return ScriptedRun(*parts, outcomes=1, lengths=[[4], [2], [16]], groups=1, max_new_tokens=16)


def prompts_of(steps):
    return [list(by_prompt(batch, batch.length)) for batch, _ in steps]


@pytest.mark.slow
def test_a_step_may_end_with_a_call_out_and_its_state_resumes_exactly():
    world = World()
    run = april_run(world, generate.interact(world, collect=4))
    assert prompts_of([run.step()]) == [[1]]
    saved = run.state
    assert not (saved.pool.status == Status.WAITING).any()

    def go_on():
        run.state, run.steps = saved, 1
        try:
            return [run.step() for _ in range(3)], jax.device_get(run.state)
        finally:
            run.host.close()  # as a new process would find it

    world.released.set()
    unbroken = go_on()
    assert [0] in prompts_of(unbroken[0])
    jax.tree.map(np.testing.assert_array_equal, go_on(), unbroken)
    world.fails = True
    with pytest.raises(gfcr.UserError, match="No answer"):
        go_on()
    assert not (run.state.pool.status == Status.WAITING).any()
    world.fails = False
    assert [0] in prompts_of([run.step() for _ in range(3)])
    run.host.close()


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_a_call_that_cannot_be_replayed_is_never_made_twice(resumes):
    world = World()
    run = april_run(world, generate.interact(world, collect=4, replayable=False))
    run.step()
    world.released.set()
    if resumes:
        run.host.close()
    _, metrics = run.step()
    run.host.close()
    assert metrics["groups/dropped/interact"] == resumes and world.steps["p0", 1] <= 1


@pytest.mark.slow
def test_a_tree_forks_only_when_every_episode_is_over():
    def outcome(collect):
        world = World()
        world.released.set()
        parts = generate.interact(world, collect=collect), generate.fork_surprising(1, branches=1)
        run = ScriptedRun(*parts, world.releasing(99), outcomes=1, lengths=[[2], [12]], max_new_tokens=16)
        batch, _ = run.step()
        run.host.close()
        return by_prompt(batch, batch.length), by_prompt(batch, batch.forked_at)

    assert outcome(6) == outcome(0)


def test_calls_share_their_permits_and_those_of_lost_episodes_do_not_start():
    permits, started, go_on, made = Permits(1), threading.Event(), threading.Event(), []
    training, evaluation = Background(permits), Background(permits)

    def hold(name):
        started.set()
        go_on.wait(PATIENCE)
        made.append(name)

    training.submit(0, hold, "held")
    training.submit(1, made.append, "lost")
    started.wait(PATIENCE)
    evaluation.submit(0, made.append, "evaluated")
    training.keep_only([])
    assert 0 in training and 1 not in training and evaluation.ended([0], at_least_one=False) == []
    go_on.set()
    assert evaluation.ended([0], at_least_one=True) == [0]
    training.close()
    evaluation.close()
    assert made == ["held", "evaluated"]


@pytest.mark.parametrize("collect", [-1, 1.5, True, None, "soon"])
def test_a_wrong_way_to_collect_is_refused(collect):
    with pytest.raises(gfcr.UserError, match="collect must be a number of tokens"):
        generate.interact(World(), collect=collect)
